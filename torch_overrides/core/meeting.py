"""Wait for a unit's other ranks before a collective that stock torch would not issue.

A rank that starts a collective alone hangs, and leaves the process group unusable. So it first
waits on the process group's store, where it can give up without harm. The ranks meet:

- each time, for an inner call that must all-gather; our summon, part state dicts and
  ``get_full_parameter``; ``save_pretrained``; the next use of an edited kept unit, or of whole
  tensors that FSDP2 has loaded; and an FSDP2 reduction after an inner call that follows no forward;
- the first time, for a backward through an inner call that needed no all-gather, and for torch's
  ``clip_grad_norm_`` where it is collective.
"""

from __future__ import annotations

import collections
import json
import logging
import sys
import sysconfig
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..patching.activation import ACTIVATION
from ..patching.settings import CHECK_RANKS, DISABLE, TIMEOUT, timeout_seconds
from .registry import UNITS
from .rendezvous import Attendance, Note, Rendezvous
from .tracing import log_once, recorded
from .units import DataParallel, Unit

WARN_AFTER_SECONDS = 10.0
_REDUCED = (
    "a backward through a layer that was called on its own averages the gradients over the ranks, "
    "as any other does. For each rank's own gradient, use torch.autograd.grad."
)

_rendezvous: weakref.WeakKeyDictionary[dist.ProcessGroup, Rendezvous] = weakref.WeakKeyDictionary()
_units_built: weakref.WeakKeyDictionary[object, collections.Counter[str]] = (
    weakref.WeakKeyDictionary()
)


Excuse = Callable[[], bool]
"""Returns whether some rank has a good reason not to come to a meeting."""
_TORCH_AND_OUR_FOLDERS = tuple(
    f"{Path(path).parent}/" for path in (torch.__file__, Path(__file__).parent)
)
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))


class CalledOff(Exception):
    """The meeting is not needed after all."""


def number_unit(module: torch.nn.Module, process_group: object) -> str:
    """Return a number for a new unit, counted by its module's class and its process group.

    Its path is not enough for a meeting key, because two models may share every name.
    """
    counts = _units_built.setdefault(process_group, collections.Counter())
    counts[type(module).__name__] += 1
    return str(counts[type(module).__name__])


def meet(
    ranks: DataParallel,
    key: str,
    caller: str,
    override: str,
    advice: str = "",
    unless: Excuse | None = None,
) -> None:
    """Return once all the ``ranks`` have called this with the same ``key``.

    Raise RuntimeError on a timeout. Its message names the operation ``caller`` and the ``override``
    that the user could disable, and ends with ``advice``.

    Raise ``CalledOff`` as soon as ``unless()`` says that a rank has a good reason not to come.
    """
    for process_group in dict.fromkeys(ranks.process_groups):
        timeout = _timeout_for(process_group, ranks.device)
        if missing := attend(process_group, key, timeout, _need(caller), unless=unless).missing:
            _call_off_if(unless)  # another rank may have noticed first, and left
            raise RuntimeError(_explain_absence(caller, missing, timeout, override) + advice)


def meet_to_reduce(unit: Unit) -> None:
    """Hold a meeting before the first backward that reduces only because of an inner call."""
    if not unit.calls.has_met_to_reduce:
        caller = f"A backward through a layer of {unit.path}"
        advice = " For an input's gradient on one rank, use torch.autograd.grad."
        meet(unit.data_parallel()[0], f"reduce/{unit.meeting_key}", caller, "calls", advice)
        unit.calls.has_met_to_reduce = True
        log_once(_REDUCED)


def compare_notes(unit: Unit, caller: str, names: list[str]) -> str | None:
    """Meet the unit's ranks, and return one of ``names``, from any rank, that some rank lacks."""
    process_groups, device = unit.data_parallel()[0]
    for process_group in process_groups:
        timeout, note = _timeout_for(process_group, device), Note(json.dumps(names), "")
        key = f"compare/{unit.meeting_key}"
        missing, notes = attend(process_group, key, timeout, _need(caller), note)
        if missing:
            raise RuntimeError(_explain_absence(caller, missing, timeout, "calls"))
        if ranks := [set(json.loads(note.compared)) for note in notes.values()]:
            return min(set.union(*ranks) - set.intersection(*ranks))
    return None


def _call_off_if(excuse: Excuse | None) -> None:
    if excuse is not None and excuse():
        raise CalledOff


def _need(caller: str) -> str:
    return f"{caller} on rank {dist.get_rank()} needs weights that FSDP has sharded"


def _explain_absence(caller: str, missing: list[int], timeout: float, override: str) -> str:
    # Our own functions name no override, since stock torch has no such call.
    as_stock = override and f"; or set {DISABLE}={override} to run it as stock torch does"
    return (
        f"{_need(caller)}, but {_name_ranks(missing)} did not make the same call within "
        f"{timeout:g} s. Nothing was sent. If a missing rank has died, its log says why. "
        "Otherwise make this call on every rank; or enter torch_overrides.summon_full_params on "
        f"every rank and then call on one; or, if a rank is only slow, raise {TIMEOUT}{as_stock}."
    )


def attend(
    process_group: dist.ProcessGroup,
    key: str,
    timeout: float,
    need: str,
    note: Note | None = None,
    unless: Excuse | None = None,
) -> Attendance:
    """Wait for the other ranks. A long wait is logged, and gives ``need`` as the reason."""
    if process_group.size() == 1 or dist.get_backend(process_group) == "fake":
        return Attendance([], {})
    store = dist.distributed_c10d._get_process_group_store(process_group)
    if process_group not in _rendezvous:
        _rendezvous[process_group] = Rendezvous(
            store, dist.get_process_group_ranks(process_group), dist.get_rank()
        )
    has_warned = False

    def warn_once(waited: float, missing: Callable[[], list[int]]) -> None:
        nonlocal has_warned
        _call_off_if(unless)
        if waited >= WARN_AFTER_SECONDS and not has_warned:
            has_warned = True
            logging.getLogger("torch_overrides").warning(
                "torch_overrides: %s, but %s did not come within %g s. Waiting up to %g s (%s).",
                need,
                _name_ranks(missing()),
                WARN_AFTER_SECONDS,
                timeout,
                TIMEOUT,
            )

    with recorded("meeting", key):
        return _rendezvous[process_group].attend(key, timeout, note, warn_once)


def _timeout_for(process_group: dist.ProcessGroup, device: torch.device) -> float:
    """Return the user's timeout in seconds or, by default, half that of the process group."""
    if (seconds := timeout_seconds()) is not None:
        return seconds
    backend = (
        None if dist.get_backend(process_group) == "fake" else process_group._get_backend(device)
    )
    options = getattr(backend, "options", None)  # a third-party backend has none
    return getattr(options, "_timeout", dist.default_pg_timeout).total_seconds() / 2


def _name_ranks(ranks: list[int]) -> str:
    listed = ", ".join(map(str, ranks[:16]))
    if len(ranks) > 16:
        listed += f" and {len(ranks) - 16} more"
    return f"ranks {listed}" if len(ranks) > 1 else f"rank {listed}"


def data_parallel_around(part: nn.Module) -> list[DataParallel]:
    """Return the data-parallel ranks of the units in ``part`` or, if none, of those around it."""
    units = UNITS.within(part) or UNITS.ancestors(part)
    found = (data_parallel for unit in units for data_parallel in unit.data_parallel())
    return list(dict.fromkeys(found))


def meeting_key_around(part: nn.Module) -> str:
    """Return a meeting key that tells the model of ``part`` from others of its class."""
    return (UNITS.within(part) or UNITS.ancestors(part))[0].meeting_key


def meet_to_look_up(
    function: str, model: nn.Module, name: str, problem: str | None
) -> DataParallel | None:
    """Begin a public ``function`` that takes a ``name`` in ``model``, and return the model's ranks.

    ``problem`` says why this rank cannot find the name. If any rank has one, all raise it.
    """
    ranks = next(iter(data_parallel_around(model)), None)
    if ranks is not None:
        caller = f"{function}({UNITS.path(model)}, {name!r})"
        meet(ranks, f"{function}/{meeting_key_around(model)}", caller, override="")
    raise_together(problem, ranks)
    return ranks


def all_gather_objects(values: list[Any], process_groups: Sequence[dist.ProcessGroup]) -> list[Any]:
    """Concatenate every rank's ``values``."""
    for process_group in process_groups:
        gathered: list[Any] = [None] * process_group.size()
        dist.all_gather_object(gathered, values, group=process_group)
        values = [value for of_one_rank in gathered for value in of_one_rank]
    return values


def raise_together(problem: str | None, data_parallel: DataParallel | None) -> None:
    """Raise ``ValueError`` on every rank if any has a problem, so that none is left waiting."""
    if data_parallel is not None:
        anyone = torch.tensor([int(problem is not None)], device=data_parallel.device)
        for process_group in data_parallel.process_groups:
            dist.all_reduce(anyone, dist.ReduceOp.MAX, group=process_group)
        if anyone.item():
            mine = [] if problem is None else [f"{problem} (seen on rank {dist.get_rank()})"]
            problem = all_gather_objects(mine, data_parallel.process_groups)[0]
    if problem is not None:
        raise ValueError(problem)


# TORCH_OVERRIDES_CHECK_RANKS: a meeting before every collective, which compares what the ranks do


def checks_ranks() -> bool:
    return ACTIVATION.is_active("fsdp1_rank_check") or ACTIVATION.is_active("fsdp2_rank_check")


def compare_ranks(unit: Unit, doing: str, process_groups: Iterable[dist.ProcessGroup]) -> None:
    """Raise RuntimeError unless all ranks of ``process_groups`` are ``doing`` this to ``unit``.

    ``doing`` describes the action, with ``{}`` in place of the unit's name.
    """
    mine = doing.format(unit.path)
    for process_group in process_groups:
        timeout = _timeout_for(process_group, unit.data_parallel()[0].device)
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
        lines.append(f"  {_name_ranks(alike)}: {what}{which}, from {line}")
    if missing:
        lines.append(f"  {_name_ranks(missing)}: reached no FSDP collective within {timeout:g} s")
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
