"""Who holds each virtual GPU's memory, and what the caching allocator reserves for it."""
