"""Overrides for FullyShardedDataParallel."""
