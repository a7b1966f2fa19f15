"""This rank's gradients of a unit."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist


class LocalGradient(NamedTuple):
    """This rank's local shard of one gradient."""

    parameter: torch.Tensor
    gradient: torch.Tensor | None
    sharded_over: tuple[dist.ProcessGroup, ...] | None
    """The process groups whose ranks hold the other shards; None if it is not sharded."""


class NotReduced(Exception):
    """A gradient is still unsharded and unreduced, because of no_sync."""


class Gradients(abc.ABC):
    """Access to a unit's gradients, as ``unit.gradients``."""

    @abc.abstractmethod
    def local_shards(self, positions: list[int]) -> Iterator[LocalGradient]:
        """Yield the local gradient shards of the weights at ``positions`` in ``Params.weights``.

        Raise ``NotReduced`` if no_sync has left them unreduced.
        """

    @abc.abstractmethod
    def may_be_on_other_ranks(self) -> bool:
        """Return whether an optimizer step may change other ranks' shards but not this rank's.

        All ranks give the same answer.
        """

    @abc.abstractmethod
    def are_unreduced(self) -> bool:
        """Return whether a backward that FSDP missed left gradients on unsharded parameters."""

    @abc.abstractmethod
    def no_sync(self) -> contextlib.AbstractContextManager[Any]:
        """Keep the gradients of this unit, and of those below it, local."""
