"""Keep optimizers and the weights that a forward left gathered from missing each other.

A root stays gathered after its forward and skips the next gather. If no
backward freed the copy, as when validating between ``backward()`` and
``step()``, the next forward would run on the weights from before the step.
FSDP2 also shows that copy in ``parameters()``, and it never gets a gradient.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch.distributed.fsdp._common_utils import TrainingState
from torch.optim.optimizer import register_optimizer_step_post_hook

from ._activation import is_working
from ._compile import is_compiling
from ._hierarchy import FSDP1_UNITS, FSDP2_UNITS
from ._patching import Function, Patcher
from ._torch_helpers import in_backward
from .fsdp1.storage import is_gathered, make_idle
from .fsdp2.units import groups_of, is_in, release, state_of

# By the id of a parameter, so that an optimizer pays for its own parameters and no others.
_fsdp1_units: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_fsdp2_params: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_known_ids: set[int] = set()


def install(patcher: Patcher) -> None:
    patcher.on_revert(register_optimizer_step_post_hook(_after_step).remove)
    patcher.wrap(
        torch.optim.Optimizer, "add_param_group", _taking_shards, takes=["self", "param_group"]
    )
    patcher.on_revert(FSDP1_UNITS.subscribe(_index_fsdp1))
    if is_working("fsdp2_structure"):
        from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

        for name in ("reset_sharded_param", "to_sharded_post_forward"):
            patcher.wrap(FSDPParam, name, _indexing, takes=["self"])
        for group in groups_of(*map(state_of, FSDP2_UNITS.units())):
            for param in group.fsdp_params:
                _index_fsdp2(param)


def _index_fsdp1(unit: Any) -> None:
    if unit._handle is not None:
        for param in unit._handle.flat_param._params or [unit._handle.flat_param]:
            _fsdp1_units[id(param)] = unit
            _known_ids.add(id(param))


def _versions_of(param: Any) -> list[torch.Tensor]:
    names = ("sharded_param", "_unsharded_param", "_sharded_post_forward_param")
    return [tensor for name in names if (tensor := param.__dict__.get(name)) is not None]


def _index_fsdp2(param: Any) -> None:
    _fsdp2_params.update((id(tensor), param) for tensor in _versions_of(param))
    _known_ids.add(id(param.sharded_param))
    if "_unsharded_param" not in param.__dict__ or param.orig_dtype != param.sharded_param.dtype:
        param.init_unsharded_param = functools.partial(_index_at_first_gather, param)


def _index_at_first_gather(param: Any) -> None:
    del param.init_unsharded_param
    param.init_unsharded_param()
    _fsdp2_params[id(param._unsharded_param)] = param


def _indexing(original: Function) -> Function:
    def method(self: Any) -> None:
        original(self)
        _index_fsdp2(self)

    return method


def _shard_of(tensor: torch.Tensor) -> torch.Tensor:
    param: Any = _fsdp2_params.get(id(tensor))
    is_version = param is not None and any(each is tensor for each in _versions_of(param))
    return param.sharded_param if is_version else tensor


def _taking_shards(original: Function) -> Function:
    def add_param_group(self: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
        original(self, param_group)
        if is_compiling():
            return
        *others, added = self.param_groups
        shards = [_shard_of(param) for param in added["params"]]
        if any(shard is not param for shard, param in zip(shards, added["params"])):
            held = {id(param) for each in others for param in each["params"]}
            is_new = [id(shard) not in held for shard in shards]
            added["params"][:] = shards
            for key in {"params", "param_names"} & added.keys():
                added[key][:] = [each for each, keep in zip(added[key], is_new) if keep]

    return add_param_group


def _after_step(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
    if is_compiling() or in_backward():
        return
    for each in optimizer.param_groups:
        for param in each["params"]:
            # By requires_grad, not by who has a gradient: that differs by rank.
            if id(param) in _known_ids and param.requires_grad:
                _drop_copy_of(param)


def _drop_copy_of(tensor: torch.Tensor) -> None:
    if (unit := _fsdp1_units.get(id(tensor))) is not None:
        if is_gathered(unit._handle) and unit.training_state is TrainingState.IDLE:
            make_idle(unit)
    elif (param := _fsdp2_params.get(id(tensor))) is not None and param.sharded_param is tensor:
        module = param._module_info.module
        for unit in [module] if module in FSDP2_UNITS else FSDP2_UNITS.parents(module):
            for group in groups_of(state_of(unit)):
                if (not group.is_sharded or group._all_gather_result) and is_in(group, "IDLE"):
                    release(group)
