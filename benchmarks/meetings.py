"""Meetings of many simulated ranks: a thread each, on one connection to a real TCPStore."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, cast

import torch.distributed as dist

from torch_overrides.core.rendezvous import Attendance, Note, Rendezvous


def start_store() -> dist.TCPStore:
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


class Operations(NamedTuple):
    """One rank's calls of the store."""

    polls: int
    """Those that only ask for the verdict or the token. They grow with the wait."""
    others: int


class CountingClient:
    def __init__(self, server: dist.TCPStore) -> None:
        self._store = server
        self.polls = self.others = 0

    def __getattr__(self, name: str) -> Any:
        def counted(key: str, *args: Any) -> Any:
            is_poll = name == "compare_set" and args[0] == "" and key.endswith(("verdict", "token"))
            self.polls += is_poll
            self.others += not is_poll
            return getattr(self._store, name)(key, *args)

        return counted


def start_job(server: dist.TCPStore, ranks: list[int]) -> list[Rendezvous]:
    return [Rendezvous(cast("dist.Store", CountingClient(server)), ranks, rank) for rank in ranks]


def attend_together(
    present: list[Rendezvous], timeout: float, note: str = "alike"
) -> list[Attendance]:
    """``note`` may hold ``{}`` for the rank."""

    def attend(each: Rendezvous) -> Attendance:
        return each.attend("topic", timeout, Note(note.format(each.rank), ""))

    with ThreadPoolExecutor(len(present)) as pool:
        return list(pool.map(attend, present))


def store_operations(ranks: int, absent: int) -> list[Operations]:
    """Return each rank's count for one meeting of a job that has met before."""
    server = start_store()
    job = start_job(server, list(range(ranks)))
    assert not any(each.missing for each in attend_together(job, timeout=60))
    clients = [cast("CountingClient", each.store) for each in job]
    for client in clients:
        client.polls = client.others = 0
    outcomes = attend_together(job[absent:], timeout=3 if absent else 60)
    assert all(each.missing == list(range(absent)) for each in outcomes)
    return [Operations(client.polls, client.others) for client in clients[absent:]]
