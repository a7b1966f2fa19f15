"""TORCH_OVERRIDES_CHECK_RANKS: compare what the ranks are about to do, before each collective."""

from __future__ import annotations

import collections
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..patching.activation import ACTIVATION
from ..patching.settings import CHECK_RANKS
from .meeting import attend, name_ranks, timeout_for
from .rendezvous import Note
from .unit import Unit

_NOT_THE_USERS = tuple(f"{Path(each).parent}/" for each in (torch.__file__, Path(__file__).parent))
_LIBRARIES = tuple(sysconfig.get_path(each) for each in ("stdlib", "purelib"))


def is_on() -> bool:
    return ACTIVATION.is_working("fsdp1_rank_check") or ACTIVATION.is_working("fsdp2_rank_check")


def compare(unit: Unit, doing: str, groups: Iterable[Any]) -> None:
    """Raise RuntimeError unless every rank of ``groups`` is ``doing`` the same to ``unit``.

    ``doing`` has ``{}`` for the unit's name.
    """
    mine = doing.format(unit.path)
    for group in groups:
        timeout = timeout_for(group, unit.params.data_parallel()[0].device)
        note = Note(f"{mine}#{unit.number}", _users_line())
        need = f"rank {dist.get_rank()} is {mine}"
        missing, notes = attend(group, "check", timeout, need, note)
        if missing or notes:
            doings = {
                rank: (*each.compared.rsplit("#", 1), each.remark) for rank, each in notes.items()
            }
            raise RuntimeError(_report(doings, missing, timeout))


def _report(doings: dict[int, Any], missing: list[int], timeout: float) -> str:
    ranks = collections.defaultdict(list)
    for rank, doing in doings.items():
        ranks[doing].append(rank)
    needs_numbers = len({each[:2] for each in ranks}) > len({each[0] for each in ranks})
    lines = [
        f"  {name_ranks(alike)}: {what}{f' (unit number {count})' * needs_numbers}, from {line}"
        for (what, count, line), alike in ranks.items()
    ]
    if missing:
        lines.append(f"  {name_ranks(missing)}: reached no FSDP collective within {timeout:g} s")
    return "\n".join(
        [
            f"The ranks disagree about their next FSDP collective ({CHECK_RANKS}):",
            *lines,
            "Nothing was sent. Every rank must run, save and train the same units in one order.",
        ]
    )


def _users_line() -> str:
    # On a GPU, backward runs on a thread that has none of the user's frames.
    main = sys._current_frames()[threading.main_thread().ident or 0]
    places = [
        (frame.f_code.co_filename, line)
        for start in (sys._getframe(), main)
        for frame, line in traceback.walk_stack(start)
        if not frame.f_code.co_filename.startswith((*_NOT_THE_USERS, "<frozen"))
    ]
    own = [place for place in places if not place[0].startswith(_LIBRARIES)]
    return "{}:{}".format(*(own or places or [("?", 0)])[0])
