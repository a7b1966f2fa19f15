"""Take one whole weight of a sharded model as a plain tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ..core.meeting import meet
from ..core.ranks import data_parallel_around, meeting_key_around, raise_together
from ..core.registry import UNITS, unwrapped
from ..core.tensors import full_tensor
from ..core.unit import Unit
from ..patching.activation import require_active
from .calls import run_call
from .requirements import require_for


def get_full_parameter(model: nn.Module, name: str) -> torch.Tensor:
    """Return the whole parameter ``name`` of ``model``, as the model's forward would use it.

    Every rank must call this. Its gradient reaches the shards, averaged as FSDP's
    others are. ``name`` is as in the unwrapped model; an unknown one raises
    ``ValueError`` on all ranks.
    """
    require_for(model, "get_full_parameter", "fsdp1_summon", "fsdp2_entry")
    if UNITS.within(model) or UNITS.ancestors(model):
        require_active("stale_weights", "get_full_parameter")  # it may leave a unit kept
    *steps, attribute = name.split(".")
    module: Any = model
    for step in steps:
        module = getattr(module, step, None)
    owner, is_known = None, False
    if isinstance(module, nn.Module):
        module = unwrapped(module)
        owner = _owner_of(module, attribute)
        is_known = owner is not None or module._parameters.get(attribute) is not None
    data_parallel = next(iter(data_parallel_around(model)), None)
    if data_parallel is not None:
        caller = f"get_full_parameter({UNITS.path(model)}, {name!r})"
        meet(
            data_parallel.process_groups,
            data_parallel.device,
            f"parameter/{meeting_key_around(model)}",
            caller,
            "",
        )
    raise_together(
        None if is_known else f"{UNITS.path(model)} has no parameter {name!r}", data_parallel
    )
    if owner is None:
        return full_tensor(module._parameters[attribute])

    def clone_parameter(_: list[Any]) -> torch.Tensor:
        # A reshard will free the unsharded parameter, so clone it. Under tensor parallelism it is
        # still a DTensor, so make it a full tensor first.
        return full_tensor(getattr(module, attribute)).clone()

    if owner.calls.can_run_directly():
        return clone_parameter([])
    return run_call(
        owner, module, clone_parameter, [], f"get_full_parameter of {UNITS.path(module)}"
    )


def _owner_of(module: nn.Module, attribute: str) -> Unit | None:
    for unit, infos in UNITS.owners(module):
        if any(info.module is module and info.name == attribute for info in infos):
            return unit
    return None
