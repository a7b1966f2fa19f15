"""The adapter for fully_shard: the only code that writes its private state."""
