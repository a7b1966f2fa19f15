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
from typing import Any, NamedTuple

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


class Outcome(NamedTuple):
    missing: list[int]
    """The ranks that did not come in time; empty if the meeting is complete."""
    notes: dict[int, str]
    """What each rank that came had to say."""


def meet(
    groups: Iterable[Any],
    device: torch.device,
    unit: str,
    caller: str,
    override: str,
    advice: str = "",
) -> None:
    """Return once every rank of ``groups`` is about to gather ``unit``, or raise RuntimeError."""
    for group in dict.fromkeys(groups):
        timeout = timeout_for(group, device)
        if missing := attend(group, unit, timeout, _need(caller)).missing:
            raise RuntimeError(_explain_absence(caller, missing, timeout, override) + advice)


def _need(caller: str) -> str:
    return f"{caller} on rank {dist.get_rank()} needs weights that FSDP has sharded"


def _explain_absence(caller: str, missing: list[int], timeout: float, override: str) -> str:
    # Our own functions name no override, since stock torch has no such call.
    as_stock = override and f"; or set {DISABLE}={override} to run it as stock torch does"
    return (
        f"{_need(caller)}, but {name_ranks(missing)} did not make the same call within "
        f"{timeout:g} s. Nothing was gathered, and the model and its process group are still "
        "usable. Make this call on every rank; or gather on every rank first (summon_full_params, "
        f"unshard) and then call on one; or, if a rank is only slow, raise {TIMEOUT}{as_stock}."
    )


def attend(
    group: Any,
    topic: str,
    timeout: float,
    need: str,
    note: str | None = None,
) -> Outcome:
    """Wait for the group's other ranks. A long wait warns, and gives ``need`` as the reason."""
    if group.size() == 1 or dist.get_backend(group) == "fake":
        return Outcome([], {} if note is None else {dist.get_rank(): note})
    history = _histories.setdefault(group, _History())
    key = f"torch_overrides/{history.complete}/{topic}"
    meeting = history.abandoned[key] = _Meeting(group, key, note)
    outcome = meeting.attend(timeout, need)
    if not outcome.missing:
        history.complete += 1
        del history.abandoned[key]
        while history.abandoned:  # every rank has moved on, so none will come to these
            history.abandoned.popitem()[1].delete()
    return outcome


def timeout_for(group: Any, device: torch.device) -> float:
    if (seconds := timeout_seconds()) is not None:
        return seconds
    backend = None if dist.get_backend(group) == "fake" else group._get_backend(device)
    options = getattr(backend, "options", None)  # a third-party backend has none
    return getattr(options, "_timeout", dist.default_pg_timeout).total_seconds() / 2


def name_ranks(ranks: list[int]) -> str:
    listed = ", ".join(map(str, ranks[:16])) + (f" and {len(ranks) - 16} more" * (len(ranks) > 16))
    return f"rank{'s' * (len(ranks) > 1)} {listed}"


class _Meeting:
    def __init__(self, group: Any, key: str, note: str | None) -> None:
        self._store: Any = dist.distributed_c10d._get_process_group_store(group)
        self._ranks, self._me = dist.get_process_group_ranks(group), group.rank()
        self._counter, self._note = key, note
        self._presence = [f"{key}/{at}" for at in range(0, len(self._ranks), _RANKS_PER_KEY)]
        self._notes = [] if note is None else [f"{key}/note/{rank}" for rank in self._ranks]
        self._seen = 1 << self._me

    def attend(self, timeout: float, need: str | None) -> Outcome:
        word, bit = divmod(self._me, _RANKS_PER_KEY)
        if self._notes:
            self._store.set(self._notes[self._me], self._note)
        self._store.add(self._presence[word], 1 << bit)
        complete = self._store.add(self._counter, 1) >= len(self._ranks)
        try:
            complete = complete or self._wait(timeout, need)
        finally:
            complete = complete or not self._withdraw()
            missing = [] if complete else self._missing()
            notes = self._read_notes(missing)
            if complete:
                if self._store.add(self._counter, 1) == 2 * len(self._ranks):
                    self.delete()
            else:
                self._store.add(self._presence[word], -(1 << bit))
        return Outcome(missing, notes)

    def delete(self) -> None:
        for key in (self._counter, *self._presence, *self._notes):
            self._store.delete_key(key)

    def _wait(self, timeout: float, need: str | None) -> bool:
        start, look_every = time.monotonic(), min(timeout, WARN_AFTER_SECONDS) / 2
        next_look = look_every
        while self._arrived() < len(self._ranks):
            waited = time.monotonic() - start
            warns = need is not None and waited >= WARN_AFTER_SECONDS
            if waited >= min(next_look, timeout) or warns:
                self._see_who_is_present()
                next_look = waited + look_every
            if waited >= timeout:
                return False
            if warns:
                warnings.warn(
                    f"torch_overrides: {need}, but {name_ranks(self._missing())} did not come "
                    f"within {WARN_AFTER_SECONDS:g} s. Waiting up to {timeout:g} s ({TIMEOUT}).",
                    stacklevel=1,
                )
                need = None
            # Polled, because a store's own wait logs errors when it times out.
            time.sleep(min(waited / 8, _LONGEST_SLEEP_SECONDS))
        return True

    def _missing(self) -> list[int]:
        unseen = [rank for at, rank in enumerate(self._ranks) if not self._seen >> at & 1]
        # If all were seen, but never at once, there is no telling which left too soon.
        return unseen or [rank for at, rank in enumerate(self._ranks) if at != self._me]

    def _read_notes(self, missing: list[int]) -> dict[int, str]:
        keys = {rank: key for rank, key in zip(self._ranks, self._notes) if rank not in missing}
        values = self._store.multi_get(list(keys.values())) if keys else []
        return {rank: value.decode() for rank, value in zip(keys, values)}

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
