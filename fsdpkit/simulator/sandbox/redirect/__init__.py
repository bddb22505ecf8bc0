"""Send the writes that Python can see to the scratch folder, where the kernel gives no overlay."""
