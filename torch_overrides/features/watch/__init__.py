"""Make every edit of a weight count, even while a forward has left the weight unsharded.

[Note: Watching a kept unit]
A kept unit holds each weight twice: as a local shard and as an unsharded parameter. Between passes,
both are watched. After an edit of a shard, the unit is all-gathered again before its next use. An
edit of an unsharded parameter is written back to the local shard at once. All ranks run the same
statements, so all see the same edits without communicating, even a rank whose shard is empty. The
watch is paused during a pass, which therefore sees ordinary unsharded parameters.

For example, a validation leaves an FSDP2 teacher's root kept, so ``teacher.parameters()`` yields
unsharded parameters. This is how ``average.lerp_(current, 0.1)`` then reaches the teacher's shard:

1. As each forward ends, ``StaleWeights.resume`` (passes.py) resumes the unit's ``Watch``
   (unit_watch.py). That gives each unsharded parameter a ``__torch_function__`` (observers.py,
   subclass.py) and an observer, ``UnshardedParam`` (unsharded.py).
2. Torch hands ``lerp_`` to that function. ``dispatch`` (operation.py) describes the call as an
   ``Operation`` and passes it to the observer's ``run`` (unsharded.py), which takes one of two
paths:
   a. If ``current`` is a shard, ``_run_on_shards`` runs ``lerp_`` on the teacher's shard instead.
      The unsharded parameter is now out of date, so ``Watch.mark_outdated`` makes the unit stale.
   b. If ``current`` is a full tensor too, ``run_writing`` runs ``lerp_`` on the unsharded
      parameter, and ``WriteBack`` (write_back.py) copies this rank's elements to the local shard.
      Both are now up to date. But under mixed precision, an update from another watched weight
      makes the unit stale too, because rounding would lose its small steps.

3. Before the next forward, ``StaleWeights.refresh`` finds out whether a unit is stale. If so, it
   holds a meeting and reshards, and FSDP then all-gathers the edited shards as usual.

An edit of the shard itself makes the unit stale directly, for step 3 to find. shards.py notices
in-place operations, optimizers.py optimizer steps, and data_attribute.py uses of ``.data``.
hooks.py installs all of this.
"""
