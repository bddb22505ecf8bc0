"""Have the kernel refuse every change outside the scratch folder, where there can be no overlay."""
