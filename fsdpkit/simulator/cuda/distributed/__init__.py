"""Process groups and collectives between virtual GPUs."""
