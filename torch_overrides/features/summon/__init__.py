"""``summon_full_params``: a sharded model as a plain one, for a while."""
