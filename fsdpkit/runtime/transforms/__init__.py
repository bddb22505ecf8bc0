"""Changes to how single modules compute, which hold in every layout."""
