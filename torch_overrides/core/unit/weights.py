"""How one weight's local shard and its unsharded parameter correspond, for either API."""

from __future__ import annotations

import abc
import weakref
from collections.abc import Sized
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from . import Unit

CAN_COUNT_SHARING = hasattr(torch._C, "_storage_Use_Count")
"""Whether torch counts a storage's users. Older releases do so in their CUDA builds only."""

_by_parameter: weakref.WeakValueDictionary[int, ShardedWeight] = weakref.WeakValueDictionary()


class ShardedWeight(abc.ABC):
    """One weight of a unit. Its local shard is the elements of it that this rank holds."""

    shards_can_look_full = False
    """Whether the shard may have the full weight's type and shape on some ranks only."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.data_aliases: list[weakref.ref[torch.Tensor]] = []
        """The tensors that ``parameter.data`` has returned. Each has its own version counter."""
        self.hooks_from_before_sharding: list[Sized] = []
        """The tables of gradient hooks that the parameter had before FSDP replaced it."""

    def register(self) -> None:
        """Have ``weight_of`` find this weight. Call it again if the parameter is replaced."""
        _by_parameter[id(self.parameter)] = self

    @property
    @abc.abstractmethod
    def parameter(self) -> torch.Tensor:
        """What an optimizer holds: the shard, or a flat parameter that includes it."""

    @property
    def shard(self) -> torch.Tensor | None:
        """``parameter``, or None if that is a flat parameter, which may hold other weights too."""
        return self.parameter

    @property
    @abc.abstractmethod
    def shape(self) -> torch.Size:
        """The shape of the full weight."""

    @property
    @abc.abstractmethod
    def span(self) -> tuple[object, ...]:
        """A key that is equal for two weights if this rank holds the same elements of both."""

    @abc.abstractmethod
    def local_shard(self) -> torch.Tensor:
        """Return the local shard in full precision. Writing to it changes no version counter."""

    @abc.abstractmethod
    def local_shard_in_unsharded(self) -> torch.Tensor | None:
        """Return a view of the local shard's elements within the unsharded parameter.

        Return None if the weight is resharded, or its unsharded parameter is laid out otherwise.
        """

    @abc.abstractmethod
    def cut(self, full: torch.Tensor) -> torch.Tensor:
        """Return the local shard's elements of ``full``, a tensor of the full weight's shape."""

    @abc.abstractmethod
    def load(self, full: torch.Tensor) -> None:
        """Write this rank's elements of the plain tensor ``full`` to the local shard.

        This never communicates.
        """

    @abc.abstractmethod
    def is_resharded(self) -> bool:
        """Return whether the weight is in its sharded state now."""

    @abc.abstractmethod
    def unsharded_version(self) -> int:
        """Return a count, from 0, that rises with in-place edits of the unsharded parameter."""

    @abc.abstractmethod
    def is_sharded_alike(self, tensor: torch.Tensor) -> bool:
        """Return whether ``tensor`` is a shard like this weight's own.

        Torch would refuse an operation that mixes such a tensor with the unsharded parameter.
        """

    @abc.abstractmethod
    def as_shard(self, local_shard: torch.Tensor) -> torch.Tensor:
        """Give ``local_shard`` the shard's type, a DTensor on FSDP2, without copying its data."""

    @abc.abstractmethod
    def assign_shard(self, value: torch.Tensor) -> None:
        """Do ``shard.data = value``, so that the next all-gather sends the new values."""

    @abc.abstractmethod
    def assign_unsharded(self, unsharded: torch.Tensor, value: torch.Tensor) -> None:
        """Do ``unsharded.data = value``, so that the next forward uses the new values."""

    def reattach_unsharded(self) -> None:  # noqa: B027
        """Undo ``assign_unsharded``: point the parameter at what the next all-gather fills."""


def weight_of(parameter: torch.Tensor) -> ShardedWeight | None:
    """Return the weight whose sharded parameter this is, or None for any other tensor."""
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
