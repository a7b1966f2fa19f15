"""Run one call in a unit, with the steps that are the same for FSDP1 and FSDP2.

Inner calls, registered methods, ``generate()`` and ``get_full_parameter`` all come here. If the
call needs an all-gather, the ranks first hold a meeting, so that a rank that calls alone raises
instead of hanging. The watch is paused while FSDP uses the unit. The unsharding itself is left to
``unit.calls``, in fsdp1/unit/calls.py and fsdp2/unit/calls.py.
"""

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

MEETING_OF_GENERATE: dict[Unit, Callable[[list[dist.ProcessGroup]], None]] = {}
"""For each unit whose ``generate()`` is running, the function to call instead of ``meet_for``."""


class Caller(NamedTuple):
    """What to tell a user whose ranks do not all make a call."""

    name: str
    """How the error names the call, with ``{}`` for the module's path."""
    override: str
    """The override to disable, so that the call runs as on stock torch."""


def run_call(
    unit: Unit,
    run_in_unit: Callable[[Body, list[Any]], Any],
    module: nn.Module,
    body: Body,
    tensors: list[Any],
    caller: Caller | None,
) -> Any:
    """Run ``body(tensors)``, which is a call or a method of ``module``, with ``unit`` unsharded.

    ``run_in_unit`` does the unsharding, and is one of the ``unit.calls.run_*`` methods. If anything
    must be all-gathered, first wait for the unit's other ranks. ``caller`` describes the call in
    case they do not come; pass None to hold no meeting.
    """
    if unit.full_params.are_summoned_as_plain:  # inside summon_full_params
        return body(tensors)
    with contextlib.ExitStack() as stack:
        if caller is not None:
            unit.backward.recover()
            if process_groups := unit.calls.process_groups_to_unshard_on(module):
                if unit in MEETING_OF_GENERATE:
                    MEETING_OF_GENERATE[unit](process_groups)
                else:
                    meet_for(unit, caller, module, process_groups)
                stack.enter_context(recorded("all_gather_and_call", UNITS.path(module)))
        if unit.is_idle() and not in_backward():
            stack.enter_context(_pausing_the_watch(unit, module))
        output = run_in_unit(body, tensors)
    for hook in unit.calls.output_hooks:
        hook(output)
    return output


def meet_for(
    unit: Unit, caller: Caller, module: nn.Module, process_groups: list[dist.ProcessGroup]
) -> None:
    """Wait until all ranks of ``process_groups`` make this call, or raise."""
    name = caller.name.format(UNITS.path(module))
    if rank_check.is_on():
        rank_check.compare(unit, f"in {name}".replace("in Calling", "calling"), process_groups)
    else:
        device = unit.params.data_parallel()[0].device
        meet(process_groups, device, unit.meeting_key, name, caller.override)


@contextlib.contextmanager
def _pausing_the_watch(unit: Unit, module: nn.Module) -> Iterator[None]:
    """Pause the watch of ``unit`` and of the units inside ``module``.

    Calls may overlap on several threads. The first pauses the watch, and the last resumes it.
    """
    calls = unit.calls
    try:
        with calls.lock:
            calls.running += 1
            units = dict.fromkeys([unit, *UNITS.within(module)])
            not_yet_paused = [used for used in units if used not in calls.paused_units]
            calls.paused_units.update(units)
            pause_watching(not_yet_paused, refresh_for=INNER_CALL)
        yield
    finally:
        with calls.lock:
            calls.running -= 1
            if calls.running == 0:
                paused, calls.paused_units = calls.paused_units, {}
                resume_watching([used for used in paused if used.is_idle()])
