"""Run one call in a unit: meet if it needs an all-gather, and pause the watch around it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn

from ..core import rank_check
from ..core.meeting import meet
from ..core.passes import INNER_CALL, pause_watching, resume_watching
from ..core.registry import UNITS
from ..core.tensors import in_backward
from ..core.tracing import recorded
from ..core.unit import Unit
from ..core.unit.calls import Body

MEET_ONCE: dict[Unit, Callable[[list[dist.ProcessGroup]], None]] = {}
"""What takes the meeting's place for a unit whose ``generate()`` is running."""


class Caller(NamedTuple):
    """What to tell a user whose ranks do not all make a call."""

    name: str
    """With ``{}`` for the module."""
    override: str
    """Which to disable, so that the call runs as on stock torch."""


def run_call(
    unit: Unit,
    how: Callable[[Body, list[Any]], Any],
    module: nn.Module,
    work: Body,
    tensors: list[Any],
    caller: Caller | None,
) -> Any:
    """Run ``work``, a call or method of ``module``. ``how`` is one of ``unit.calls.run_...``.

    With ``caller``, first wait for the unit's other ranks if anything must be all-gathered.
    """
    if unit.full_params.are_plain:
        return work(tensors)
    with contextlib.ExitStack() as stack:
        if caller is not None:
            unit.backward.recover()
            if groups := unit.calls.groups_to_unshard_on(module):
                if unit in MEET_ONCE:
                    MEET_ONCE[unit](groups)
                else:
                    meet_for(unit, caller, module, groups)
                stack.enter_context(recorded("all_gather_and_call", UNITS.path(module)))
        if unit.is_idle() and not in_backward():
            stack.enter_context(_pausing_the_watch(unit, module))
        output = how(work, tensors)
    for hook in unit.calls.output_hooks:
        hook(output)
    return output


def meet_for(
    unit: Unit, caller: Caller, module: nn.Module, groups: list[dist.ProcessGroup]
) -> None:
    name = caller.name.format(UNITS.path(module))
    if rank_check.is_on():
        rank_check.compare(unit, f"in {name}".replace("in Calling", "calling"), groups)
    else:
        device = unit.params.data_parallel()[0].device
        meet(groups, device, unit.meeting_key, name, caller.override)


@contextlib.contextmanager
def _pausing_the_watch(unit: Unit, module: nn.Module) -> Iterator[None]:
    """Calls may overlap on several threads. The first pauses the watch, and the last resumes it."""
    calls = unit.calls
    try:
        with calls.lock:
            calls.running += 1
            units = dict.fromkeys([unit, *UNITS.within(module)])
            new = [each for each in units if each not in calls.paused_units]
            calls.paused_units.update(units)
            pause_watching(new, refresh_for=INNER_CALL)
        yield
    finally:
        with calls.lock:
            calls.running -= 1
            if calls.running == 0:
                paused, calls.paused_units = calls.paused_units, {}
                resume_watching([each for each in paused if each.is_idle()])
