"""Warn of the mistakes that make FSDP train to wrong values without an error.

Each is one function in checks.py; schedule.py says when they run. They change nothing, because a
correct program may look the same.
"""
