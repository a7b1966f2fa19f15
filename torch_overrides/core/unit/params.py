"""A unit's sharded parameters."""

from __future__ import annotations

import abc
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from .weights import ShardedWeight


class DataParallel(NamedTuple):
    """A unit's data-parallel ranks. Reducing over each process group in turn reaches them all."""

    process_groups: tuple[dist.ProcessGroup, ...]
    """The process group for sharding and then, under hybrid sharding, that for replication."""
    device: torch.device
    """The device on which the unit computes."""


class ParamInfo(NamedTuple):
    """One attribute of one module that is a parameter of the unit."""

    module: nn.Module
    name: str
    position: int
    """The weight's index in ``Params.weights``. Tied weights have the same index."""


class Params(abc.ABC):
    """Access to a unit's sharded parameters, as ``unit.params``."""

    are_dtensors: ClassVar[bool]
    """Whether the sharded parameters are DTensors: True for FSDP2, False for FSDP1."""

    def __init__(self) -> None:
        self.weights: list[ShardedWeight] = []
        """The weights that the unit owns. A tied weight is listed once."""

    @abc.abstractmethod
    def infos(self) -> list[ParamInfo]:
        """Return every attribute through which a module uses one of ``weights``."""

    @abc.abstractmethod
    def sharded(self) -> list[torch.Tensor]:
        """Return the sharded parameters, as an optimizer holds them."""

    @abc.abstractmethod
    def data_parallel(self) -> list[DataParallel]:
        """Return the unit's data-parallel ranks; an empty list if FSDP2 found no parameter."""

    @abc.abstractmethod
    def are_flat(self) -> bool:
        """Return whether the shards are plain 1-D tensors with only this rank's elements."""

    @abc.abstractmethod
    def still_owns(self, info: ParamInfo) -> bool:
        """Return False once the user has set that attribute to a parameter of their own."""

    def on_modules(self) -> list[Any]:
        """Return the present value of each of ``infos()``; None where the user has removed it."""
        return [
            info.module.__dict__.get(info.name, info.module._parameters.get(info.name))
            for info in self.infos()
        ]
