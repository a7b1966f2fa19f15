"""Shard copied modules as ``fully_shard`` sharded the originals, and give them copied shards.

This repeats fully_shard's own steps, on weights that are on the meta device. Calling fully_shard
would make new process groups for some settings, and would miss settings that were changed later.
"""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.tensor import DTensor

from ..core.registry import UNITS
from ..core.units import Memo, Role, Unit, UnitCopy
from ..patching.patcher import Patcher
from .weights import Fsdp2Weight, init_state, param_groups_of

_PREFETCH_LISTS = ("_states_to_forward_prefetch", "_states_to_backward_prefetch")
# A parameter group's public attributes are its settings, apart from these. A copy starts with
# gradient synchronisation on, since that is switched for one micro-batch at a time.
_NOT_SETTINGS = ("modules", "fsdp_params", "comm_ctx", "reduce_grads", "all_reduce_grads")
_PRIVATE_SETTING_SUFFIXES = (
    "_comm",
    "_hook",
    "_hook_stream",
    "_fn",
    "_prepare_reduce_scatter_inputs",
)
"""The suffixes of the private attributes of a parameter group that are settings too."""


def install(patcher: Patcher) -> None:
    """Take away the ``__deepcopy__`` that raises, which wrappers such as PEFT's would find too."""

    def allow_copies(cls: type) -> None:
        if (refusal := vars(cls).get("__deepcopy__")) is not None:
            cls.__deepcopy__ = None  # type: ignore[attr-defined]
            patcher.on_revert(lambda: setattr(cls, "__deepcopy__", refusal))

    patcher.on_revert(UNITS.subscribe_to_fsdp2_classes(allow_copies))


class Fsdp2Copy(UnitCopy):
    def __init__(self, unit: Any, memo: Memo) -> None:
        """``unit`` is an ``Fsdp2Unit``, whose file imports this one."""
        self._unit, self._memo = unit, memo
        new_state: FSDPState = type(unit.state)()
        self._state = memo.setdefault(id(unit.state), new_state)
        for weight, unsharded in zip(unit.weights, unit.unsharded_params()):
            shard = weight.parameter
            if id(shard) not in memo:  # it is there already if an optimizer was copied first
                local_shard = shard._local_tensor.detach().clone()
                memo[id(shard)] = nn.Parameter(weight.distribute(local_shard), shard.requires_grad)
            if unsharded is not None:
                memo[id(unsharded)] = memo[id(shard)]
            memo[id(shard.device_mesh)] = shard.device_mesh

    def finish(self, number: str) -> Unit:
        old, new = self._unit.state, self._state
        modules = tuple(self._memo[id(module)] for module in self._unit.modules)
        if (ignored := UNITS.ignored.get(self._unit.module)) is not None:
            ignored = copy.deepcopy(ignored, self._memo)
            UNITS.ignored.update((module, ignored) for module in modules)
        init_state(new, modules, old, old._mp_policy)
        if "_auto_reshard_after_forward" in vars(old):
            new._auto_reshard_after_forward = old._auto_reshard_after_forward
        unit: Any = UNITS.of(modules[0])
        unit.number = number
        for param_group in param_groups_of(old):
            if "_fsdp_param_groups" in vars(new):
                new._fsdp_param_groups.append(self._copy_param_group(param_group, unit))
            else:
                new._fsdp_param_group = self._copy_param_group(param_group, unit)
        return unit

    def _copy_param_group(self, old: FSDPParamGroup, unit: Any) -> FSDPParamGroup:
        old_unit = self._unit
        weights = [weight for weight in old_unit.weights if weight.param in old.fsdp_params]
        placeholders = [self._put_placeholder(weight) for weight in weights]
        placements = {
            id(placeholder): weight.param.fsdp_placement
            for placeholder, weight in zip(placeholders, weights)
        }
        post_forward_mesh_info = old.fsdp_params[0].post_forward_mesh_info
        new = type(old)(
            placeholders,
            unit.modules,
            old.mesh_info,
            post_forward_mesh_info,
            old.device,
            lambda placeholder: placements[id(placeholder)],
            unit.state._mp_policy,
            old.offload_policy,
        )
        for weight, copied in zip(weights, unit.weights[-len(weights) :]):
            copied.param.mp_policy = weight.param.mp_policy
            copied.replace_shard(self._memo[id(weight.parameter)])
        vars(new).update((name, vars(old)[name]) for name in vars(new) if _is_setting(name))
        is_automatic = getattr(old_unit.state, "_auto_reshard_after_forward", True)
        acts_as_root = old_unit.role is not Role.ADOPTED and old_unit.state._is_root is not None
        if is_automatic and acts_as_root:
            # The original stays unsharded after forward only because that is a root's default.
            new.post_forward_mesh_info = post_forward_mesh_info
        return new

    def _put_placeholder(self, weight: Fsdp2Weight) -> nn.Parameter:
        """Give the copied modules a weight like the one that fully_shard found, but on meta."""
        shard, info = weight.parameter, weight.param._module_info
        data = torch.empty(weight.param._orig_size, dtype=shard.dtype, device="meta")
        if (spec := weight.tensor_parallel_spec) is not None:
            meta = spec.tensor_meta._replace(dtype=shard.dtype)  # type: ignore[union-attr]
            data = DTensor(data, dataclasses.replace(spec, tensor_meta=meta), requires_grad=False)
        placeholder = nn.Parameter(data, shard.requires_grad)
        modules = (info.module, *info.shared_modules)
        for module, name in zip(modules, (info.param_name, *info.shared_param_names)):
            if id(module) not in self._memo or name not in module._parameters:
                raise RuntimeError(
                    f"torch_overrides: cannot copy {self._unit.path}, because the weight {name!r} "
                    f"of a {type(module).__name__} was taken out of it after fully_shard. Change "
                    "the model before sharding it."
                )
            self._memo[id(module)]._parameters[name] = placeholder
        return placeholder

    def link_to_other_copies(self) -> bool:
        is_complete = True
        for name in _PREFETCH_LISTS:
            targets = list(map(id, getattr(self._unit.state, name)))
            setattr(self._state, name, [self._memo[key] for key in targets if key in self._memo])
            is_complete &= all(key in self._memo for key in targets)
        return is_complete


def _is_setting(name: str) -> bool:
    return name.endswith(_PRIVATE_SETTING_SUFFIXES) if name[0] == "_" else name not in _NOT_SETTINGS
