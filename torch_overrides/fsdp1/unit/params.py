"""The sharded parameters of an FSDP1 unit."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn

from ...core.tensors import is_dtensor, shares_memory
from ...core.unit.params import DataParallel, ParamInfo, Params
from ..handles import handles_of
from ..weights import sharded_weights

if TYPE_CHECKING:
    from . import Fsdp1Unit


class Fsdp1Params(Params):
    are_dtensors = False

    def __init__(self, unit: Fsdp1Unit) -> None:
        super().__init__()
        self._unit, self._fsdp = unit, unit.fsdp
        self.weights = sharded_weights(unit, unit.fsdp._handle)

    def infos(self) -> list[ParamInfo]:
        if self._fsdp._handle is None:
            return []
        flat_param = self._fsdp._handle.flat_param
        infos = [
            ParamInfo(info.module, info.param_name, position)
            for position, info in enumerate(flat_param._param_infos)
        ]
        positions = {(id(info.module), info.name): info.position for info in infos}
        tied_infos = [
            ParamInfo(
                tied.module, tied.param_name, positions[id(tied.prim_module), tied.prim_param_name]
            )
            for tied in flat_param._shared_param_infos
        ]
        return infos + tied_infos

    def sharded(self) -> list[torch.Tensor]:
        return [
            param
            for handle in handles_of([self._unit])
            for param in handle.flat_param._params or [handle.flat_param]
        ]

    def data_parallel(self) -> list[DataParallel]:
        process_groups = (self._fsdp.process_group, self._fsdp.__dict__.get("_inter_node_pg"))
        return [DataParallel(tuple(filter(None, process_groups)), self._fsdp.compute_device)]

    def still_owns(self, info: ParamInfo) -> bool:
        module, name = info.module, info.name
        current = module.__dict__.get(name, module._parameters.get(name))
        if current is None or self._unit.full_params.are_summoned() or is_dtensor(current):
            return True
        if isinstance(current, nn.Parameter):
            return hasattr(current, "_fsdp_flattened")
        is_resharded = torch._C._has_storage(current) and not current.untyped_storage().size()
        flat_param = self._fsdp._handle.flat_param
        unsharded = getattr(flat_param, "_full_param_padded", flat_param)
        return is_resharded or current._base is flat_param or shares_memory(current, unsharded)

    def are_flat(self) -> bool:
        return any(handle.uses_sharded_strategy for handle in handles_of([self._unit]))
