"""This rank's gradients of a unit."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch


class LocalGradient(NamedTuple):
    """This rank's piece of one gradient."""

    parameter: torch.Tensor
    gradient: torch.Tensor | None
    sharded_over: tuple[Any, ...] | None
    """The groups whose ranks hold the other pieces; None if the parameter is not sharded."""


class NotReduced(Exception):
    """A gradient is still whole, and this rank's own, because of no_sync."""


class Gradients(abc.ABC):
    def __init__(self) -> None:
        self.are_unclipped = False
        """Whether the last backward gave the unit gradients that have not been clipped since."""

    @abc.abstractmethod
    def local_shards(self, positions: list[int]) -> Iterator[LocalGradient]:
        """Yield those of the weights at ``positions``, or raise ``NotReduced``."""

    @abc.abstractmethod
    def local_shards_are_empty(self) -> bool:
        """Return whether there are gradients to clip, and none of their elements on this rank."""

    @abc.abstractmethod
    def may_be_on_other_ranks(self) -> bool:
        """Return whether a step may change only other ranks' shards. All ranks answer alike."""

    @abc.abstractmethod
    def are_unreduced(self) -> bool:
        """Return whether a backward that FSDP did not notice left any on unsharded parameters."""

    @abc.abstractmethod
    def reduce(self) -> None:
        """Reduce such gradients. Every rank must call this."""

    @abc.abstractmethod
    def no_sync(self) -> contextlib.AbstractContextManager[Any]:
        """Keep the gradients of this unit, and of those below it, local."""
