"""Overrides for libraries that drive FSDP."""
