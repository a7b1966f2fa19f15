"""How one weight's shard and its gathered copy correspond, whichever API sharded it."""

from __future__ import annotations

import abc
import weakref
from collections.abc import Sized
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from . import Unit

CAN_COUNT_SHARING = hasattr(torch._C, "_storage_Use_Count")
"""Older releases have this in their CUDA builds only."""

_by_parameter: weakref.WeakValueDictionary[int, ShardedWeight] = weakref.WeakValueDictionary()


class ShardedWeight(abc.ABC):
    """One weight of a unit. Its *piece* is the part of it that this rank's shard holds."""

    shards_can_look_whole = False
    """Whether one rank's shard may have the whole weight's type and shape, and another's not."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.data_aliases: list[weakref.ref[torch.Tensor]] = []
        """What ``parameter.data`` has returned. Each has a version counter of its own."""
        self.hooks_from_before_sharding: list[Sized] = []

    def register(self) -> None:
        """Have ``weight_of`` find this weight. Call it again if the parameter is replaced."""
        _by_parameter[id(self.parameter)] = self

    @property
    @abc.abstractmethod
    def parameter(self) -> torch.Tensor:
        """What an optimizer holds: the shard, or a flat parameter that includes it."""

    @property
    def shard(self) -> torch.Tensor | None:
        """The parameter, if it holds no other weight."""
        return self.parameter

    @property
    @abc.abstractmethod
    def shape(self) -> torch.Size:
        """Of the whole weight."""

    @property
    @abc.abstractmethod
    def span(self) -> tuple[object, ...]:
        """Equal for two weights if this rank holds the same elements of both."""

    @abc.abstractmethod
    def local_shard(self) -> torch.Tensor:
        """Return the piece in full precision. Writing to it changes no version counter."""

    @abc.abstractmethod
    def local_shard_in_unsharded(self) -> torch.Tensor | None:
        """Return the same elements of the copy; None if it is freed, or laid out otherwise."""

    @abc.abstractmethod
    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """Return the same elements of any tensor that has the weight's shape."""

    @abc.abstractmethod
    def load(self, whole: torch.Tensor) -> None:
        """Copy this rank's part of a plain tensor into the shard. Never communicates."""

    @abc.abstractmethod
    def is_resharded(self) -> bool: ...

    @abc.abstractmethod
    def unsharded_version(self) -> int:
        """Return a count that starts at 0, and rises when a forward edits the copy in place."""

    @abc.abstractmethod
    def is_sharded_alike(self, tensor: torch.Tensor) -> bool:
        """Whether ``tensor`` is a shard like this weight's, which torch would not mix with it."""

    @abc.abstractmethod
    def as_shard(self, piece: torch.Tensor) -> torch.Tensor:
        """Give ``piece`` the shard's type, without copying it."""

    @abc.abstractmethod
    def assign_shard(self, value: torch.Tensor) -> None:
        """Make ``shard.data = value`` count."""

    @abc.abstractmethod
    def assign_unsharded(self, copy: torch.Tensor, value: torch.Tensor) -> None:
        """Do ``copy.data = value``, so that the next forward uses it."""

    def reattach_unsharded(self) -> None:  # noqa: B027
        """Point a copy that was assigned to at the memory that the next gather fills."""


def weight_of(parameter: torch.Tensor) -> ShardedWeight | None:
    weight = _by_parameter.get(id(parameter))
    return weight if weight is not None and weight.parameter is parameter else None


def count_tensors_sharing(tensor: torch.Tensor) -> int:
    """Return how many tensors share the memory of ``tensor``, itself included.

    Without ``CAN_COUNT_SHARING``, return 1.
    """
    if not CAN_COUNT_SHARING:
        return 1
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1  # less this Python object
