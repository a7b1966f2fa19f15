"""The sharded parameters of an FSDP2 unit."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from ...core.registry import UNITS
from ...core.tensors import is_dtensor
from ...core.unit.params import DataParallel, ParamInfo, Params
from ..param_groups import UNIT, param_groups_of
from ..weights import Fsdp2Weight

if TYPE_CHECKING:
    from . import Fsdp2Unit


class Fsdp2Params(Params):
    are_dtensors = True
    weights: list[Fsdp2Weight]  # type: ignore[assignment]

    def __init__(self, unit: Fsdp2Unit) -> None:
        super().__init__()
        self._unit, self._state = unit, unit.state
        self.is_being_built = False

    def are_flat(self) -> bool:
        return False

    def add_weights_of(self, param_group: FSDPParamGroup) -> None:
        param_group.__dict__[UNIT] = self._unit
        for param in param_group.fsdp_params:
            self.weights.append(Fsdp2Weight(self._unit, param))
            self.weights[-1].register()

    def fsdp_params(self) -> list[FSDPParam]:
        return [
            param
            for param_group in param_groups_of(self._state)
            for param in param_group.fsdp_params
        ]

    def infos(self) -> list[ParamInfo]:
        if self.is_being_built:
            return self._predict_infos()
        module_infos = (param._module_info for param in self.fsdp_params())
        return [
            ParamInfo(module, name, position)
            for position, info in enumerate(module_infos)
            for module, name in zip(
                (info.module, *info.shared_modules), (info.param_name, *info.shared_param_names)
            )
        ]

    def _predict_infos(self) -> list[ParamInfo]:
        """Predict ``infos()``: a unit is registered before fully_shard takes its parameters."""
        if self._unit.nesting.is_stand_in:
            return []
        slots = [
            (module, name)
            for top in self._unit.modules
            for module in UNITS.plain(top)
            for name, param in module._parameters.items()
            if param is not None
            and not any(param is ignored for ignored in UNITS.ignored.get(module, ()))
        ]
        return [ParamInfo(module, name, position) for position, (module, name) in enumerate(slots)]

    def sharded(self) -> list[torch.Tensor]:
        return [param.sharded_param for param in self.fsdp_params()]

    def data_parallel(self) -> list[DataParallel]:
        names = ("shard_process_group", "replicate_process_group")
        return [
            DataParallel(
                tuple(filter(None, (getattr(param_group.mesh_info, name, None) for name in names))),
                param_group.device,
            )
            for param_group in param_groups_of(self._state)
        ]

    def still_owns(self, info: ParamInfo) -> bool:
        current = info.module._parameters.get(info.name)
        if self.is_being_built or is_dtensor(current):
            return True
        return current is self.fsdp_params()[info.position].__dict__.get("_unsharded_param")
