"""Sharding, on FSDP2."""
