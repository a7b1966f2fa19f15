"""Support for hand-wrapped models that have no FSDP unit on top."""
