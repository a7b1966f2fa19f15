"""Overrides for fully_shard."""
