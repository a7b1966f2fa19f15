"""Overrides for libraries that drive or trace FSDP."""
