"""Saving, resuming and exporting, under any layout."""
