"""Accumulate gradients without communication, on any sharded model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..core.registry import UNITS
from ..patching.patcher import temporarily
from .make_root.root import roots_in
from .requirements import require_for


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Keep gradients local in this context; the first backward after it reduces them all.

    ``model`` is an FSDP1 or FSDP2 model, with a real root or one from ``make_root``.
    """
    require_for(model, "no_sync", "fsdp1_root", "fsdp2_entry")
    roots = roots_in(model)
    units: list[Any] = [
        *(root.stand_in.unit for root in roots if root.stand_in),
        *map(UNITS.of, UNITS.outermost(model)),
    ]
    with contextlib.ExitStack() as stack:
        for unit in dict.fromkeys(units):
            stack.enter_context(unit.gradients.no_sync())
        for root in roots:
            if root.stand_in is not None:
                # The next backward finds the accumulated gradients through the stand-in.
                root.stand_in.initialise()
            if root.reducer is not None:
                stack.enter_context(temporarily(root.reducer, why="no_sync", enabled=False))
        yield
