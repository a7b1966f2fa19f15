"""Accumulate gradients without communication, on any sharded model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from .._groups import require_for
from .._hierarchy import FSDP1_UNITS
from ..fsdp2.units import groups_of, states_in
from .root import roots_in
from .stand_in import Fsdp1StandIn


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Keep gradients local in this context; the first backward after it reduces them all.

    ``model`` is an FSDP1 or FSDP2 model, with a real root or one from ``make_root``.
    """
    require_for(model, "no_sync", "fsdp1_root", "fsdp2_entry")
    roots = roots_in(model)
    stand_ins = [root.stand_in.unit for root in roots if isinstance(root.stand_in, Fsdp1StandIn)]
    with contextlib.ExitStack() as stack:
        for unit in (*stand_ins, *FSDP1_UNITS.outermost(model)):
            stack.enter_context(unit.no_sync())
        for group in groups_of(*states_in(model)):
            _switch_off(stack, group, "reduce_grads")
            _switch_off(stack, group, "all_reduce_grads")
        for root in roots:
            root.stand_in.initialise()  # the next backward finds what accumulated through it
            if root.reducer is not None:
                _switch_off(stack, root.reducer, "enabled")
        yield


def _switch_off(stack: contextlib.ExitStack, holder: Any, flag: str) -> None:
    stack.callback(setattr, holder, flag, getattr(holder, flag))
    setattr(holder, flag, False)
