"""Make ``p.data = new`` count where FSDP1 would point the parameter back at its old memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.fsdp._common_utils import HandleTrainingState
from torch.distributed.fsdp._flat_param import FlatParamHandle

from ..core.tensors import get_data, is_dtensor, set_data, shares_memory
from ..core.unit.weights import weight_of
from ..patching.patcher import Function, Patcher
from .handles import Handle


def install(patcher: Patcher) -> None:
    patcher.wrap(FlatParamHandle, "pre_unshard", _adopt_the_assigned_shard)
    takes = ["self", "src_tensor", "dst_tensor", "tensor_index"]
    patcher.wrap(FlatParamHandle, "_writeback_tensor", _spare_the_backups, takes=takes)


def _is_other_memory_alike(tensor: torch.Tensor, own: torch.Tensor) -> bool:
    return tensor.data_ptr() != own.data_ptr() and (tensor.shape, tensor.dtype, tensor.device) == (
        own.shape,
        own.dtype,
        own.device,
    )


def _adopt_the_assigned_shard(original: Function) -> Function:
    """Stock torch gathers an assigned flat parameter once, and then returns to the old shard."""

    def pre_unshard(self: Handle) -> bool:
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
        self: Handle, src_tensor: Any, dst_tensor: Any, tensor_index: int, *args: Any, **kwargs: Any
    ) -> None:
        weight = weight_of(self.flat_param._params[tensor_index])
        for alias in [each() for each in weight.data_aliases] if weight else ():
            if alias is not None and shares_memory(alias, dst_tensor):
                set_data(alias, alias.clone())
        original(self, src_tensor, dst_tensor, tensor_index, *args, **kwargs)

    return _writeback_tensor


@contextlib.contextmanager
def keeping_assignments(unit: Any, even_if_converted: bool = False) -> Iterator[None]:
    """Within a summon. A weight that is cast or moved there is usually meant for export only."""
    params = [getattr(weight.module, weight.name, None) for weight in unit.params.infos()]
    views = [
        (param, get_data(param))
        for param in params
        if isinstance(param, torch.Tensor) and not is_dtensor(param)
    ]
    yield
    # A forward with gradients in between has resharded the unit.
    if views and unit.fsdp._handle._training_state is HandleTrainingState.SUMMON_FULL_PARAMS:
        for param, view in views:
            is_converted = (param.dtype, param.device) != (view.dtype, view.device)
            if _is_other_memory_alike(param, view) or (even_if_converted and is_converted):
                view.copy_(get_data(param))
