"""The process groups over which a model's units are data parallel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from ._activation import is_working, require_working, status
from ._hierarchy import FSDP1_UNITS, FSDP2_UNITS, walk
from .fsdp2.units import groups_of, states_in


class Layout(NamedTuple):
    """Reducing over each of ``groups`` in turn reaches every data-parallel rank."""

    groups: tuple[Any, ...]
    """The sharding group, then the replicating one of hybrid sharding."""
    device: torch.device


def fsdp1_layout(unit: Any) -> Layout:
    replicas = unit.__dict__.get("_inter_node_pg")
    return Layout(
        (unit.process_group, replicas) if replicas else (unit.process_group,), unit.compute_device
    )


def fsdp2_layout(group: Any) -> Layout:
    found = (
        getattr(group.mesh_info, f"{kind}_process_group", None) for kind in ("shard", "replicate")
    )
    return Layout(tuple(each for each in found if each is not None), group.device)


def require_for(model: nn.Module, caller: str, fsdp1: str, fsdp2: str) -> None:
    """Refuse a public call unless the override for the API that sharded ``model`` is working."""
    if is_working(fsdp1) and is_working(fsdp2):
        return
    modules = walk(model) if isinstance(model, nn.Module) else []
    has_fsdp2 = status()[fsdp2].state != "absent"
    is_fsdp1 = any(isinstance(each, FSDP) or FSDP1_UNITS.parents(each) for each in modules)
    is_fsdp2 = any(hasattr(type(each), "reshard") or FSDP2_UNITS.parents(each) for each in modules)
    if not is_fsdp1 and not is_fsdp2:  # a part of a model that no override knows has this mark
        is_marked = any("_is_fsdp_managed_module" in vars(each) for each in modules)
        is_fsdp1 = is_marked or not is_working(fsdp2)
        is_fsdp2 = is_marked and has_fsdp2
    for is_used, name in ((is_fsdp1, fsdp1), (is_fsdp2, fsdp2)):
        if is_used:
            require_working(name, caller)


def layouts_in(model: nn.Module) -> list[Layout]:
    layouts = [fsdp1_layout(module) for module in walk(model) if module in FSDP1_UNITS]
    layouts += [fsdp2_layout(group) for group in groups_of(*states_in(model))]
    return list(dict.fromkeys(layouts))


def layouts_around(part: nn.Module) -> list[Layout]:
    """Return the layouts of the units in ``part`` or, if it has none, of those around it."""
    owners = (*FSDP1_UNITS.owners_outside(part), *FSDP2_UNITS.owners_outside(part))
    return layouts_in(part) or [layout for owner in owners for layout in layouts_in(owner)]


def gather_objects(values: list[Any], groups: Sequence[Any]) -> list[Any]:
    """Concatenate every rank's ``values``."""
    for group in groups:
        gathered: list[Any] = [None] * group.size()
        dist.all_gather_object(gathered, values, group=group)
        values = [value for each in gathered for value in each]
    return values


def raise_together(problem: str | None, layout: Layout | None) -> None:
    """Raise ``ValueError`` on every rank if any has a problem, so that none is left waiting."""
    if layout is not None:
        anyone = torch.tensor([int(problem is not None)], device=layout.device)
        for group in layout.groups:
            dist.all_reduce(anyone, dist.ReduceOp.MAX, group=group)
        if anyone.item():
            mine = [] if problem is None else [f"{problem} (seen on rank {dist.get_rank()})"]
            problem = gather_objects(mine, layout.groups)[0]
    if problem is not None:
        raise ValueError(problem)
