"""The sharded parameters of an FSDP2 unit."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ...core.registry import UNITS
from ...core.tensors import (
    is_dtensor,
)
from ...core.unit.params import DataParallel, ParamInfo, Params
from ..param_groups import (
    UNIT,
    Group,
    param_groups_of,
)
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
        for group in param_groups_of(unit.state):
            self.add_weights_of(group)

    def are_flat(self) -> bool:
        return False

    def point_at_shards(self) -> bool:
        return True

    def add_weights_of(self, group: Group) -> None:
        group.__dict__[UNIT] = self._unit
        for param in group.fsdp_params:
            self.weights.append(Fsdp2Weight(self._unit, param))
            self.weights[-1].register()

    def fsdp_params(self) -> list[Any]:
        return [param for group in param_groups_of(self._state) for param in group.fsdp_params]

    def infos(self) -> list[ParamInfo]:
        if self.is_being_built:
            return self._infos_to_come()
        infos = (param._module_info for param in self.fsdp_params())
        return [
            ParamInfo(holder, name, at)
            for at, info in enumerate(infos)
            for holder, name in zip(
                (info.module, *info.shared_modules), (info.param_name, *info.shared_param_names)
            )
        ]

    def _infos_to_come(self) -> list[ParamInfo]:
        """fully_shard announces a unit just before it takes the parameters."""
        slots = [
            (holder, name)
            for top in (() if self._unit.nesting.is_stand_in else self._unit.modules)
            for holder in UNITS.plain(top)
            for name, param in holder._parameters.items()
            if param is not None
            and not any(param is each for each in UNITS.ignored.get(holder, ()))
        ]
        return [ParamInfo(holder, name, at) for at, (holder, name) in enumerate(slots)]

    def sharded(self) -> list[torch.Tensor]:
        return [param.sharded_param for param in self.fsdp_params()]

    def data_parallel(self) -> list[DataParallel]:
        names = ("shard_process_group", "replicate_process_group")
        return [
            DataParallel(
                tuple(filter(None, (getattr(each.mesh_info, name, None) for name in names))),
                each.device,
            )
            for each in param_groups_of(self._state)
        ]

    def still_owns(self, weight: ParamInfo) -> bool:
        current = weight.module._parameters.get(weight.name)
        if self.is_being_built or is_dtensor(current):
            return True
        return current is self.fsdp_params()[weight.position].__dict__.get("_unsharded_param")

    def are_aliased(self) -> bool:
        return any(weight.is_aliased() for weight in self.weights)
