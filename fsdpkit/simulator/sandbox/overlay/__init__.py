"""The copy-on-write view that Linux gives a rehearsal. `view` explains how it is put together."""
