"""Make ``p.data = new`` count where FSDP1 would point the parameter back at its old memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.fsdp._common_utils import HandleTrainingState
from torch.distributed.fsdp._flat_param import FlatParamHandle

from ..core.tensors import get_data, is_dtensor, set_data, shares_memory
from ..core.units import weight_of
from ..patching.patcher import Function, Patcher
from .unit import Fsdp1Unit


def install(patcher: Patcher) -> None:
    patcher.wrap(FlatParamHandle, "pre_unshard", _use_the_assigned_shard)
    takes = ["self", "src_tensor", "dst_tensor", "tensor_index"]
    patcher.wrap(FlatParamHandle, "_writeback_tensor", _spare_the_backups, takes=takes)


def _is_other_memory_alike(tensor: torch.Tensor, own: torch.Tensor) -> bool:
    """Return whether ``tensor`` has ``own``'s shape, dtype and device, but other memory."""
    if tensor.data_ptr() == own.data_ptr():
        return False
    return (tensor.shape, tensor.dtype, tensor.device) == (own.shape, own.dtype, own.device)


def _use_the_assigned_shard(original: Function) -> Function:
    """Stock torch all-gathers an assigned flat parameter once, then returns to the old shard."""

    def pre_unshard(self: FlatParamHandle) -> bool:
        flat_param = self.flat_param
        if not self._use_orig_params and _is_other_memory_alike(
            flat_param, flat_param._local_shard
        ):
            flat_param._local_shard = flat_param.data
        return original(self)

    return pre_unshard


def _spare_the_backups(original: Function) -> Function:
    """After ``backup = p.data; p.data = new``, stock torch copies ``new`` over the backup."""

    def _writeback_tensor(
        self: FlatParamHandle,
        src_tensor: torch.Tensor | None,
        dst_tensor: torch.Tensor,
        tensor_index: int,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        weight = weight_of(self.flat_param._params[tensor_index])  # type: ignore[index]
        if weight and weight.data_aliases:
            for alias in list(weight.data_aliases.values()):
                if shares_memory(alias, dst_tensor):
                    set_data(alias, alias.clone())
        original(self, src_tensor, dst_tensor, tensor_index, *args, **kwargs)

    return _writeback_tensor


@contextlib.contextmanager
def keeping_assignments(unit: Fsdp1Unit) -> Iterator[None]:
    """Within a summon, write each ``p.data = new`` into the view that torch will write back.

    A weight that is cast or moved in a summon is usually meant for export only, so it is skipped.
    """
    params = [getattr(info.module, info.name, None) for info in unit.param_infos()]
    views = [
        (param, get_data(param))
        for param in params
        if isinstance(param, torch.Tensor) and not is_dtensor(param)
    ]
    yield
    # If a forward with gradients ran in the summon, it has resharded the unit.
    if views and unit.fsdp._handle._training_state is HandleTrainingState.SUMMON_FULL_PARAMS:
        for param, view in views:
            if _is_other_memory_alike(param, view):
                view.copy_(get_data(param))
