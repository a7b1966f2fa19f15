"""TORCH_OVERRIDES_CHECK_RANKS: compare what the ranks are about to do, before each collective."""

from __future__ import annotations

import collections
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.distributed as dist

from ..patching.activation import ACTIVATION
from ..patching.settings import CHECK_RANKS
from .meeting import attend, name_ranks, timeout_for
from .rendezvous import Note
from .units import Unit

_TORCH_AND_OUR_FOLDERS = tuple(
    f"{Path(path).parent}/" for path in (torch.__file__, Path(__file__).parent)
)
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))


def is_on() -> bool:
    return ACTIVATION.is_active("fsdp1_rank_check") or ACTIVATION.is_active("fsdp2_rank_check")


def compare(unit: Unit, doing: str, process_groups: Iterable[dist.ProcessGroup]) -> None:
    """Raise RuntimeError unless all ranks of ``process_groups`` are ``doing`` this to ``unit``.

    ``doing`` describes the action, with ``{}`` in place of the unit's name.
    """
    mine = doing.format(unit.path)
    for process_group in process_groups:
        timeout = timeout_for(process_group, unit.data_parallel()[0].device)
        note = Note(f"{mine}#{unit.number}", _users_line())
        need = f"rank {dist.get_rank()} is {mine}"
        missing, notes = attend(process_group, "check", timeout, need, note)
        if missing or notes:
            doings = {
                rank: (*theirs.compared.rsplit("#", 1), theirs.remark)
                for rank, theirs in notes.items()
            }
            raise RuntimeError(_report(doings, missing, timeout))


def _report(doings: dict[int, tuple[str, ...]], missing: list[int], timeout: float) -> str:
    """Write the error. ``doings`` has each rank's action, unit number and source line."""
    ranks = collections.defaultdict(list)
    for rank, doing in doings.items():
        ranks[doing].append(rank)
    # Show the unit numbers only if they tell apart two actions that read the same.
    needs_numbers = len({doing[:2] for doing in ranks}) > len({doing[0] for doing in ranks})
    lines = []
    for (what, number, line), alike in ranks.items():
        which = f" (unit number {number})" if needs_numbers else ""
        lines.append(f"  {name_ranks(alike)}: {what}{which}, from {line}")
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
    """Return ``file:line`` of the innermost frame in the user's code, or else in a library."""
    # On a GPU, backward runs on a thread that has none of the user's frames.
    main = sys._current_frames()[threading.main_thread().ident or 0]
    locations = [
        (frame.f_code.co_filename, line)
        for start in (sys._getframe(), main)
        for frame, line in traceback.walk_stack(start)
        if not frame.f_code.co_filename.startswith((*_TORCH_AND_OUR_FOLDERS, "<frozen"))
    ]
    own = [location for location in locations if not location[0].startswith(_LIBRARY_FOLDERS)]
    return "{}:{}".format(*(own or locations or [("?", 0)])[0])
