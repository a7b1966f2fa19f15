"""A unit's sharded parameters."""

from __future__ import annotations

import abc
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from .weights import ShardedWeight


class DataParallel(NamedTuple):
    """Reducing over each of the process groups in turn reaches every data-parallel rank."""

    process_groups: tuple[dist.ProcessGroup, ...]
    """The one for sharding, then the one for replication under hybrid sharding."""
    device: torch.device


class ParamInfo(NamedTuple):
    """One attribute of one module that is a parameter of the unit."""

    module: nn.Module
    name: str
    position: int
    """In ``Params.weights``. Tied weights share one."""


class Params(abc.ABC):
    are_dtensors: ClassVar[bool]

    def __init__(self) -> None:
        self.weights: list[ShardedWeight] = []

    @abc.abstractmethod
    def infos(self) -> list[ParamInfo]:
        """Return every attribute through which a module uses one of ``weights``."""

    @abc.abstractmethod
    def sharded(self) -> list[torch.Tensor]:
        """Return the sharded parameters, as an optimizer holds them."""

    @abc.abstractmethod
    def data_parallel(self) -> list[DataParallel]:
        """Return the ranks that they are sharded over; nothing if FSDP2 found no parameter."""

    @abc.abstractmethod
    def are_flat(self) -> bool:
        """Return whether they are plain 1-D tensors that hold only this rank's elements."""

    @abc.abstractmethod
    def point_at_shards(self) -> bool:
        """Return False while ``sharded()`` points at unsharded memory, as FSDP1's do in a pass."""

    @abc.abstractmethod
    def are_aliased(self) -> bool:
        """Return whether a tensor other than FSDP's own shares a shard's memory."""

    @abc.abstractmethod
    def still_owns(self, weight: ParamInfo) -> bool:
        """Return False once the user has put a parameter of their own in its place."""

    def on_modules(self) -> list[Any]:
        """Return the present value of each of ``infos()``; None where the user has removed it."""
        return [
            each.module.__dict__.get(each.name, each.module._parameters.get(each.name))
            for each in self.infos()
        ]
