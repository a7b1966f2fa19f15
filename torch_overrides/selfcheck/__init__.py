"""``python -m torch_overrides check``."""
