"""What both layouts share: entry points, autocast, initialisation from the meta device, statistics."""
