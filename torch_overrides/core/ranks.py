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
    """Return the data-parallel ranks of the units in ``part`` or, if none, of those around it."""
    units = UNITS.within(part) or UNITS.ancestors(part)
    found = (data_parallel for unit in units for data_parallel in unit.params.data_parallel())
    return list(dict.fromkeys(found))


def meeting_key_around(part: nn.Module) -> str:
    """Return a meeting key that tells the model of ``part`` from others of its class."""
    return (UNITS.within(part) or UNITS.ancestors(part))[0].meeting_key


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
