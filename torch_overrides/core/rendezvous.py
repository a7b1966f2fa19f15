"""Have ranks wait for each other on a store, and agree on whether all came in time.

Each rank adds 1 to a counter. One key holds the verdict, and the first to change it decides: the
last rank to come, or the first to give up. After a failure, the next rank to come starts another
attempt, so it never counts one that has left. Apart from polling, a rank's store operations do not
depend on how many ranks there are.

[Note: A store that outlives its job]
torchrun's store survives a restart, with whatever keys the dead job left. So all keys hold a token
that the first rank draws. Until a meeting under it is complete, the other ranks cannot tell it from
a dead job's. They follow the token as it changes, and only the first rank may declare that meeting
complete, which a dead one cannot do.
"""

from __future__ import annotations

import hashlib
import json
import time
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch.distributed import Store

_SHORTEST_SLEEP_SECONDS, _LONGEST_SLEEP_SECONDS = 0.0005, 0.1
_DISAGREEMENT = 2**32
"""A rank whose note differs adds this to the counter too. The lower bits count the ranks."""
_OPEN, _ALL_HERE, _COMPLETE, _FAILED = "open", "all here", "complete", "failed"


class Note(NamedTuple):
    """What a rank is about to do."""

    compared: str
    """The text that must be the same on all ranks."""
    remark: str
    """More for the error message, which may differ by rank."""


class Attendance(NamedTuple):
    missing: list[int]
    """The ranks that did not come in time; empty if the meeting is complete."""
    notes: dict[int, Note]
    """The notes of the ranks that came; empty unless the notes differ or a rank is missing."""


class Rendezvous:
    """One rank's side of all the meetings of one process group."""

    def __init__(self, store: Store, ranks: list[int], rank: int) -> None:
        self.store, self.ranks, self.rank = store, ranks, rank
        # Sibling process groups from split_group share a store prefix on torch 2.6 to 2.9.
        self._prefix = f"torch_overrides/{hashlib.sha256(str(ranks).encode()).hexdigest()[:16]}"
        self._own_token = uuid.uuid4().hex if rank == ranks[0] else None
        self._agreed_token: str | None = None
        self._completed = 0
        """How many meetings were complete. This is the same on all ranks."""
        self._abandoned: list[_Attempt] = []
        """The attempts that this rank has left, whose keys are deleted after the next success."""

    def attend(
        self,
        key: str,
        timeout: float,
        note: Note | None = None,
        while_waiting: Callable[[float, Callable[[], list[int]]], None] = lambda *_: None,
    ) -> Attendance:
        """Wait up to ``timeout`` seconds for all ranks to come with the same ``key``.

        At each poll, ``while_waiting`` gets the seconds so far, and a function that lists the
        missing ranks.
        """
        start, token = time.monotonic(), self._token()
        attempt = self._arrive(token, key, note)
        try:
            while (verdict := attempt.verdict()) in (_OPEN, _ALL_HERE):
                waited = time.monotonic() - start
                if verdict == _ALL_HERE and self._own_token is not None:
                    attempt.decide(_ALL_HERE, _COMPLETE)
                elif (latest := self._token()) != token:
                    self._abandoned.append(attempt)
                    token, attempt = latest, self._arrive(latest, key, note)
                elif waited >= timeout:
                    break
                else:
                    while_waiting(waited, attempt.missing)
                    # Polled, because a store's own wait logs errors when it times out.
                    time.sleep(min(_SHORTEST_SLEEP_SECONDS + waited / 2, _LONGEST_SLEEP_SECONDS))
        finally:
            attendance = self._conclude(attempt, token, has_note=note is not None)
        return attendance

    def _token(self) -> str:
        """Return the current token. See [Note: A store that outlives its job]."""
        if self._agreed_token is not None:
            return self._agreed_token
        key = f"{self._prefix}/token"
        found = self.store.compare_set(key, "", self._own_token or "none").decode()
        if self._own_token not in (None, found):
            self.store.set(key, self._own_token)
        return self._own_token or found

    def _arrive(self, token: str, key: str, note: Note | None) -> _Attempt:
        """Join the first attempt at this meeting that is still open, and is new to this rank."""
        meeting = f"{self._prefix}/{token}/{self._completed}/{key}"
        tried = (earlier.number for earlier in self._abandoned if earlier.meeting == meeting)
        attempt = _Attempt(self, meeting, max(tried, default=-1) + 1)
        while attempt.verdict() != _OPEN:
            attempt = _Attempt(self, meeting, attempt.number + 1)
        if attempt.arrive(note) == len(self.ranks):
            attempt.decide(_OPEN, _ALL_HERE if self._agreed_token is None else _COMPLETE)
        return attempt

    def _conclude(self, attempt: _Attempt, token: str, has_note: bool) -> Attendance:
        """Fail the attempt unless it is complete, in which case the last to leave deletes it."""
        verdict = _OPEN
        while verdict in (_OPEN, _ALL_HERE):
            verdict = attempt.decide(verdict, _FAILED)
        if verdict == _FAILED:
            self._abandoned.append(attempt)
            return Attendance(attempt.missing(), attempt.notes() if has_note else {})
        notes = attempt.notes() if has_note and attempt.has_disagreement() else {}
        if attempt.leave() == 2 * len(self.ranks):
            attempt.delete()
            if self._agreed_token is None:
                self.store.delete_key(f"{self._prefix}/token")
        self._agreed_token, self._completed = token, self._completed + 1
        while self._abandoned:  # every rank has moved on, so none will come to these
            self._abandoned.pop().delete()
        return Attendance([], notes)


class _Attempt:
    """One try at a meeting, and its keys on the store."""

    def __init__(self, rendezvous: Rendezvous, meeting: str, number: int) -> None:
        self._store, self._ranks, self._rank = rendezvous.store, rendezvous.ranks, rendezvous.rank
        self.meeting, self.number = meeting, number
        self._keys = [f"{meeting}/{number}/{name}" for name in ("verdict", "count", "log", "first")]
        self._verdict, self._counter, self._log, self._first_note = self._keys

    def verdict(self) -> str:
        return self.decide("", _OPEN)

    def decide(self, current: str, verdict: str) -> str:
        """Change the verdict if it is still ``current``, and return the one that holds now."""
        return self._store.compare_set(self._verdict, current, verdict).decode()

    def arrive(self, note: Note | None) -> int:
        """Count this rank in, and return how many ranks are here."""
        self._store.append(self._log, json.dumps([self._rank, note]) + "\n")  # type: ignore[attr-defined]
        disagrees = note is not None and (
            self._store.compare_set(self._first_note, "", note.compared) != note.compared.encode()
        )
        return self._store.add(self._counter, 1 + _DISAGREEMENT * disagrees) % _DISAGREEMENT

    def leave(self) -> int:
        """Count this rank out, and return the sum of the arrivals and departures so far."""
        return self._store.add(self._counter, 1) % _DISAGREEMENT

    def has_disagreement(self) -> bool:
        return self._store.add(self._counter, 0) >= _DISAGREEMENT

    def _read_log(self) -> dict[int, Any]:
        return dict(map(json.loads, self._store.get(self._log).splitlines()))

    def notes(self) -> dict[int, Note]:
        return {rank: Note(*note) for rank, note in sorted(self._read_log().items()) if note}

    def missing(self) -> list[int]:
        came = self._read_log()
        # If the last rank came just too late, all are in the log, so name all the others.
        others = [rank for rank in self._ranks if rank != self._rank]
        return [rank for rank in others if rank not in came] or others

    def delete(self) -> None:
        for key in self._keys:
            self._store.delete_key(key)
