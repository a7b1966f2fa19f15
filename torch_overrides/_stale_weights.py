"""Keep optimizers and the weights that a forward left gathered from missing each other.

A root stays gathered after its forward and skips the next gather. If no
backward freed the copy, as when validating between ``backward()`` and
``step()``, the next forward would run on the weights from before the step.
FSDP2 also shows that copy in ``parameters()``, and it never gets a gradient.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.fsdp._common_utils import TrainingState
from torch.optim.optimizer import register_optimizer_step_post_hook

from ._compile import is_compiling
from ._hierarchy import FSDP1_UNITS, FSDP2_UNITS
from ._patching import Function, Patcher
from ._torch_helpers import in_backward
from .fsdp1.storage import is_gathered, make_idle
from .fsdp2.units import groups_of, is_in, release, state_of


def install(patcher: Patcher) -> None:
    patcher.on_revert(register_optimizer_step_post_hook(_after_step).remove)
    patcher.wrap(
        torch.optim.Optimizer, "add_param_group", _taking_shards, takes=["self", "param_group"]
    )


def _taking_shards(original: Function) -> Function:
    def add_param_group(self: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
        original(self, param_group)
        if is_compiling():
            return
        shard_of = {
            id(param._unsharded_param): param.sharded_param
            for group in groups_of(*map(state_of, FSDP2_UNITS.units()))
            for param in group.fsdp_params
            if "_unsharded_param" in param.__dict__
        }
        params = self.param_groups[-1]["params"]
        params[:] = [shard_of.get(id(param), param) for param in params]

    return add_param_group


def _after_step(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
    if is_compiling() or in_backward():
        return
    units = [
        unit
        for unit in FSDP1_UNITS.units()
        if unit._handle is not None
        and is_gathered(unit._handle)
        and unit.training_state is TrainingState.IDLE
    ]
    groups = [
        group
        for group in groups_of(*map(state_of, FSDP2_UNITS.units()))
        if (not group.is_sharded or group._all_gather_result is not None) and is_in(group, "IDLE")
    ]
    if not units and not groups:
        return
    # By requires_grad, not by who has a gradient: that differs by rank, and all must gather alike.
    stepped = {
        id(param)
        for each in optimizer.param_groups
        for param in each["params"]
        if param.requires_grad
    }
    for unit in units:
        flat_param = unit._handle.flat_param
        if any(id(param) in stepped for param in flat_param._params or [flat_param]):
            make_idle(unit)
    for group in groups:
        if any(id(param.sharded_param) in stepped for param in group.fsdp_params):
            release(group)
