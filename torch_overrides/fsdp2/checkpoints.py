"""Let ``load_state_dict`` take full tensors. Each rank keeps its local shard without communicating.

A load on only some ranks would mix two models, so the ranks meet before they next use the weights.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..core.entry import Watcher, reshard_if_kept
from ..core.interception import intercept
from ..core.meeting import meet
from ..core.registry import UNITS
from ..core.tensors import is_dtensor, parameters_of
from ..core.units import Body, ShardedWeight, Unit, weight_of, weights_among
from ..patching.patcher import Function, Patcher
from .root import drop_buffers_of_old_dtype
from .unit import Fsdp2Unit
from .weights import Fsdp2Weight, param_groups_of

_just_loaded: weakref.WeakSet[ShardedWeight] = weakref.WeakSet()


def install(patcher: Patcher) -> None:
    _AllRanksLoaded().start(patcher)
    patcher.on_revert(UNITS.subscribe(_intercept_loading, Fsdp2Unit))


class _AllRanksLoaded(Watcher):
    """Has the ranks meet before they first use weights that were loaded from full tensors."""

    def refresh(self, units: Sequence[Unit], purpose: str) -> None:
        if not _just_loaded:
            return
        loaded = [weight for unit in units for weight in unit.weights if weight in _just_loaded]
        if loaded:
            first = loaded[0].unit
            data_parallel = first.data_parallel()[0]
            meeting_key = f"loaded/{first.meeting_key}/{len(loaded)}"
            caller = f"After loading whole tensors, {purpose.format(units[0].path)}"
            advice = " If every rank did make the call, call load_state_dict on every rank too."
            meet(data_parallel, meeting_key, caller, "fsdp2_whole_checkpoints", advice)
            _just_loaded.difference_update(loaded)


def _intercept_loading(unit: Fsdp2Unit) -> None:
    for module in {id(info.module): info.module for info in unit.param_infos()}.values():
        intercept(module, "_load_from_state_dict", _accept_full_tensors)


def _accept_full_tensors(module: nn.Module, load: Body, tensors: list[object]) -> None:
    """Stock torch refuses to copy a plain tensor into a DTensor."""
    # The hook is added only now, so that it runs last: the user's hooks may rename keys, and
    # FSDP's puts the shards in place.
    with module._register_load_state_dict_pre_hook(_shard_full_tensors, with_module=True):
        load(tensors)


@torch.no_grad()
def _shard_full_tensors(
    module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    for name, param in list(module._parameters.items()):
        weight = None if param is None else weight_of(param)
        full = state_dict.get(prefix + name)
        is_plain = isinstance(full, torch.Tensor) and not is_dtensor(full)
        if weight is not None and is_dtensor(full):
            _just_loaded.discard(weight)
        if not (isinstance(weight, Fsdp2Weight) and is_plain and full.shape == weight.shape):  # type: ignore[union-attr]
            continue  # torch loads this value itself, or reports what is wrong with it
        _just_loaded.add(weight)
        local_shard = weight.cut_plain(full.detach())  # type: ignore[union-attr]
        if not metadata.get("assign_to_params_buffers"):
            state_dict[prefix + name] = weight.distribute(local_shard)
        else:
            state_dict[prefix + name] = _assign(weight, local_shard)


def _assign(weight: Fsdp2Weight, local_shard: torch.Tensor) -> torch.Tensor:
    """Return what torch is to assign. Tied modules must all end up with the same parameter."""
    param, shard = weight.param, weight.parameter
    device = "meta" if local_shard.is_meta else "cpu" if param.offload_to_cpu else param.device
    new = weight.distribute(
        local_shard.to(device, copy=True, memory_format=torch.contiguous_format)
    )
    if torch.__future__.get_swap_module_params_on_conversion():
        return new  # torch swaps the contents, and keeps the parameter
    if (shard.device, shard.dtype) == (new.device, new.dtype):
        shard.copy_(new)
        return shard
    weight.replace_shard(nn.Parameter(new, shard.requires_grad))
    for param_group in param_groups_of(weight.unit.state):  # type: ignore[attr-defined]
        if len({fsdp_param.sharded_param.dtype for fsdp_param in param_group.fsdp_params}) == 1:
            drop_buffers_of_old_dtype(param_group)
    return weight.parameter


# torch.distributed.checkpoint's functions for an optimizer's state, after a validation


def install_dcp(patcher: Patcher) -> None:
    dcp_state_dict = sys.modules["torch.distributed.checkpoint.state_dict"]
    patcher.wrap(dcp_state_dict, "_verify_options", _reshard_first, takes=["model", "optims"])


def _reshard_first(original: Function) -> Function:
    """DCP names an optimizer's shards by finding them in the model, which a kept unit hides."""

    def _verify_options(
        model: nn.Module, optims: tuple[Optimizer, ...], *args: object, **kwargs: object
    ) -> object:
        for unit in weights_among([param for optim in optims for param in parameters_of(optim)]):
            if unit.has_dtensors:
                reshard_if_kept(unit)
        return original(model, optims, *args, **kwargs)

    return _verify_options
