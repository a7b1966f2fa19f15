"""How one weight's local shard and its unsharded parameter correspond, for either API."""

from __future__ import annotations

import abc
import weakref
from collections.abc import Sized
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from . import Unit

_by_parameter: weakref.WeakValueDictionary[int, ShardedWeight] = weakref.WeakValueDictionary()


class ShardedWeight(abc.ABC):
    """One weight of a unit. Its local shard is the elements of it that this rank holds."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        with torch.inference_mode(False):
            self.shard_edits, self.unsharded_edits = torch.empty(0), torch.empty(0)
        """Empty tensors whose version counters count the edits that the parameters' own miss."""
        self.data_aliases: weakref.WeakValueDictionary[int, torch.Tensor] | None = None
        """What ``parameter.data`` has returned, where FSDP1 would write over such a backup."""
        self.hooks_from_before_sharding: list[Sized] = []
        """The tables of gradient hooks that the parameter had before FSDP replaced it."""

    def register(self) -> None:
        """Have ``weight_of`` find this weight. Call it again if the parameter is replaced."""
        _by_parameter[id(self.parameter)] = self

    def register_flat_parameter(self, flat_param: torch.Tensor) -> None:
        _by_parameter[id(flat_param)] = self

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

    @property
    def unsharded(self) -> torch.Tensor | None:
        """The unsharded parameter, if the unit has one that outlives its passes."""
        return None

    def register_unsharded(self) -> None:
        """Have ``weight_behind`` find this weight."""
        _by_parameter[id(self.unsharded)] = self

    def was_converted(self) -> bool:
        """Return whether the user has given the unsharded parameter another shape or dtype."""
        return False

    @abc.abstractmethod
    def take_assignment(self) -> bool:
        """After ``unsharded.data = value``, move the value to what the next all-gather fills.

        Return False if torch has dropped the value. The parameter then has its old one again.
        """


def weight_behind(unsharded: torch.Tensor) -> ShardedWeight | None:
    """Return the weight whose unsharded parameter this is, or None for any other tensor."""
    if (weight := _by_parameter.get(id(unsharded))) is not None:
        return weight if weight.unsharded is unsharded else None
    # FSDP1's are views of the flat parameter.
    weight = None if unsharded._base is None else _by_parameter.get(id(unsharded._base))
    views = (
        [] if weight is None else zip(weight.unit.params.weights, weight.unit.unsharded.params())
    )
    return next((weight for weight, view in views if view is unsharded), None)


def weight_of(parameter: torch.Tensor) -> ShardedWeight | None:
    """Return the weight whose sharded parameter this is, or None for any other tensor."""
    weight = _by_parameter.get(id(parameter))
    return weight if weight is not None and weight.parameter is parameter else None


def weights_among(params: list[torch.Tensor]) -> dict[Unit, list[ShardedWeight]]:
    """Return the weights whose sharded parameters are in ``params``, by unit."""
    found: dict[Unit, list[ShardedWeight]] = {}
    for weight in map(weight_of, params):
        if weight is not None:
            found.setdefault(weight.unit, []).append(weight)
    return found
