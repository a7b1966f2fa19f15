"""Take one whole weight of a sharded model as a plain tensor."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from ..core.meeting import meet
from ..core.ranks import data_parallel_around, meeting_key_around, raise_together
from ..core.registry import UNITS, unwrapped
from ..core.tensors import full_tensor
from .requirements import require_for
from .running import Caller, run_call


def get_full_parameter(model: nn.Module, name: str) -> torch.Tensor:
    """Return the whole parameter ``name`` of ``model``, as the model's forward would use it.

    Every rank must call this. Its gradient reaches the shards, averaged as FSDP's
    others are. ``name`` is as in the unwrapped model; an unknown one raises
    ``ValueError`` on all ranks.
    """
    require_for(model, "get_full_parameter", "fsdp1_entry", "fsdp2_entry")
    *steps, attribute = name.split(".")
    holder: Any = model
    for step in steps:
        holder = getattr(holder, step, None)
    owner, is_known = None, False
    if isinstance(holder, nn.Module):
        holder = unwrapped(holder)
        owner = _owner_of(holder, attribute)
        is_known = owner is not None or holder._parameters.get(attribute) is not None
    layout = next(iter(data_parallel_around(model)), None)
    if layout is not None:
        caller = f"get_full_parameter({UNITS.path(model)}, {name!r})"
        meet(
            layout.process_groups,
            layout.device,
            f"parameter/{meeting_key_around(model)}",
            caller,
            "",
        )
    raise_together(None if is_known else f"{UNITS.path(model)} has no parameter {name!r}", layout)
    if owner is None:
        return full_tensor(holder._parameters[attribute])

    def copy(_: list[Any]) -> torch.Tensor:
        # FSDP will free the original. Under tensor parallelism, that is still a DTensor.
        return full_tensor(getattr(holder, attribute)).clone()

    if owner.forward.is_running():
        return copy([])
    how = functools.partial(owner.calls.run_inner, holder)
    return run_call(owner, how, holder, copy, [], Caller("get_full_parameter of {}", "calls"))


def _owner_of(holder: nn.Module, attribute: str) -> Any:
    for unit, weights in UNITS.owners(holder):
        if any(each.module is holder and each.name == attribute for each in weights):
            return unit
    return None
