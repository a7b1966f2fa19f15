"""The adapter for FullyShardedDataParallel: the only code that writes its private state."""
