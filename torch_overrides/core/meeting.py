"""Wait for a unit's other ranks before a gather that stock torch would not issue.

A rank that starts a collective alone hangs, and leaves the process group unusable. So it first
waits on the group's store, where it can give up without harm.

Each rank adds 1 to a counter, and the meeting is complete when that reaches the group's size. A
rank gives up by taking its 1 back, which works only while the meeting is incomplete. So all ranks
agree on the outcome, and a late rank never counts one that has left. Each complete meeting has
keys of its own, which the last rank to leave deletes.
"""

from __future__ import annotations

import time
import warnings
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from ..patching.settings import DISABLE, TIMEOUT, timeout_seconds

WARN_AFTER_SECONDS = 10.0
_LONGEST_SLEEP_SECONDS = 0.1
_RANKS_PER_KEY = 62  # who is present is kept as bits of the store's 64-bit counters


@dataclass
class _History:
    complete: int = 0
    """How many meetings the group has completed. This is the same on all of its ranks."""
    abandoned: dict[str, _Meeting] = field(default_factory=dict)


_histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()


def meet(
    groups: Iterable[Any], device: torch.device, unit: str, caller: str, override: str
) -> None:
    """Return once every rank of ``groups`` is about to gather ``unit``, or raise RuntimeError."""
    for group in dict.fromkeys(groups):
        if group.size() == 1 or dist.get_backend(group) == "fake":
            continue
        history = _histories.setdefault(group, _History())
        key = f"torch_overrides/{history.complete}/{unit}"
        meeting = history.abandoned[key] = _Meeting(group, key)
        timeout = timeout_seconds() or _timeout_of(group, device) / 2
        if not meeting.attend(timeout, caller):
            raise RuntimeError(
                f"{meeting.absence(caller)} within {timeout:g} s. Nothing was gathered, and the "
                "model and its process group are still usable. Make this call on every rank; or "
                "gather on every rank first (summon_full_params, unshard) and then call on one; "
                f"or, if a rank is only slow, raise {TIMEOUT}; or set {DISABLE}={override} to "
                "run this call as stock torch does."
            )
        history.complete += 1
        del history.abandoned[key]
        while history.abandoned:  # every rank has moved on, so none will come to these
            history.abandoned.popitem()[1].delete()


def _timeout_of(group: Any, device: torch.device) -> float:
    options = getattr(group._get_backend(device), "options", None)  # a third-party one has none
    return getattr(options, "_timeout", dist.default_pg_timeout).total_seconds()


class _Meeting:
    def __init__(self, group: Any, key: str) -> None:
        self._store: Any = dist.distributed_c10d._get_process_group_store(group)
        self._ranks, self._me = dist.get_process_group_ranks(group), group.rank()
        self._counter = key
        self._presence = [f"{key}/{at}" for at in range(0, len(self._ranks), _RANKS_PER_KEY)]
        self._seen = 1 << self._me

    def attend(self, timeout: float, caller: str) -> bool:
        """Return whether every rank came in time."""
        word, bit = divmod(self._me, _RANKS_PER_KEY)
        self._store.add(self._presence[word], 1 << bit)
        complete = self._store.add(self._counter, 1) >= len(self._ranks)
        try:
            complete = complete or self._wait(timeout, caller)
        finally:
            complete = complete or not self._withdraw()
            if not complete:
                self._store.add(self._presence[word], -(1 << bit))
            elif self._store.add(self._counter, 1) == 2 * len(self._ranks):
                self.delete()
        return complete

    def absence(self, caller: str) -> str:
        missing = [rank for at, rank in enumerate(self._ranks) if not self._seen >> at & 1]
        listed = ", ".join(map(str, missing[:16])) + (", ..." if len(missing) > 16 else "")
        who = (
            f"rank{'s' * (len(missing) > 1)} {listed}"
            if missing
            else "not all came at once and some"
        )
        return (
            f"{caller} on rank {self._ranks[self._me]} needs weights that FSDP has sharded, but "
            f"{who} did not make the same call"
        )

    def delete(self) -> None:
        for key in (self._counter, *self._presence):
            self._store.delete_key(key)

    def _wait(self, timeout: float, caller: str) -> bool:
        start, warned, next_look = time.monotonic(), False, min(timeout, WARN_AFTER_SECONDS) / 2
        while self._arrived() < len(self._ranks):
            waited = time.monotonic() - start
            overdue = waited >= WARN_AFTER_SECONDS and not warned
            if waited >= min(next_look, timeout) or overdue:
                self._see_who_is_present()
                next_look = waited + min(timeout, WARN_AFTER_SECONDS) / 2
            if waited >= timeout:
                return False
            if overdue:
                warned = True
                warnings.warn(
                    f"torch_overrides: {self.absence(caller)} within {WARN_AFTER_SECONDS:g} s. "
                    f"Waiting up to {timeout:g} s ({TIMEOUT}).",
                    stacklevel=1,
                )
            # Polled, because a store's own wait logs errors when it times out.
            time.sleep(min(waited / 8, _LONGEST_SLEEP_SECONDS))
        return True

    def _arrived(self) -> int:
        return int(self._store.get(self._counter))

    def _see_who_is_present(self) -> None:
        # Added to what was seen before, so that a rank that has just given up is not blamed.
        for word, key in enumerate(self._presence):
            self._seen |= self._store.add(key, 0) << word * _RANKS_PER_KEY

    def _withdraw(self) -> bool:
        """Take this rank's arrival back. Returns False if the last rank came in the meantime."""
        while int(current := self._store.get(self._counter)) < len(self._ranks):
            # Leading zeros make the value this rank's own, since others may be withdrawing too.
            fewer = "0" * (self._me + 1) + str(int(current) - 1)
            if self._store.compare_set(self._counter, current, fewer) == fewer.encode():
                return True
        return False
