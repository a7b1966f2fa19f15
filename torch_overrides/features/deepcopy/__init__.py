"""``copy.deepcopy`` of a sharded model gives an independent one that is sharded alike."""
