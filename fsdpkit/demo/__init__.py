"""What `fsdpkit demo` trains."""
