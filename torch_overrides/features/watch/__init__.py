"""Make every edit of a weight count, although a forward has left a gathered copy of it.

[Note: Watching a kept unit]
While a unit stays gathered between passes, its shards and its copies are watched. An edit of a
shard has the unit gathered again before its next use. An edit of a copy is written back to the
shard at once. All ranks run the same statements, so all see the same edits, also a rank whose shard
is empty, and they need not agree on anything. A pass sees unwatched copies.
"""
