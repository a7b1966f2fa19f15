"""Units, trees, passes and meetings, defined without reference to FSDP1 or FSDP2."""
