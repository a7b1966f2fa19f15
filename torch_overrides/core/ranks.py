"""Find a model's ranks, and have them agree."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .registry import UNITS
from .unit.params import DataParallel


def data_parallel_around(part: nn.Module) -> list[DataParallel]:
    """Return the layouts of the units in ``part`` or, if it has none, of those around it."""
    units = UNITS.within(part) or UNITS.ancestors(part)
    return list(dict.fromkeys(layout for unit in units for layout in unit.params.data_parallel()))


def meeting_key_around(part: nn.Module) -> str:
    """Tell the model of ``part`` from others of its class, for a meeting."""
    return (UNITS.within(part) or UNITS.ancestors(part))[0].meeting_key


def gather_objects(values: list[Any], groups: Sequence[Any]) -> list[Any]:
    """Concatenate every rank's ``values``."""
    for group in groups:
        gathered: list[Any] = [None] * group.size()
        dist.all_gather_object(gathered, values, group=group)
        values = [value for each in gathered for value in each]
    return values


def raise_together(problem: str | None, layout: DataParallel | None) -> None:
    """Raise ``ValueError`` on every rank if any has a problem, so that none is left waiting."""
    if layout is not None:
        anyone = torch.tensor([int(problem is not None)], device=layout.device)
        for group in layout.process_groups:
            dist.all_reduce(anyone, dist.ReduceOp.MAX, group=group)
        if anyone.item():
            mine = [] if problem is None else [f"{problem} (seen on rank {dist.get_rank()})"]
            problem = gather_objects(mine, layout.process_groups)[0]
    if problem is not None:
        raise ValueError(problem)
