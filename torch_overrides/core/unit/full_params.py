"""A unit's weights in full precision, for summons, checkpoints and deep copies."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .weights import ShardedWeight

if TYPE_CHECKING:
    from . import Unit


class SavedValue(NamedTuple):
    key: str
    value: torch.Tensor
    source: ShardedWeight | torch.Tensor
    """The weight or the buffer that it was copied from."""
    is_whole_on_every_rank: bool


Memo = dict[Any, Any]
"""``copy.deepcopy``'s table of what it has copied, by id."""


class UnitCopy(abc.ABC):
    """Making one tells the memo what stands for the unit's weights and for FSDP's objects."""

    attributes_to_leave_out: tuple[str, ...] = ()
    """Of the unit's modules."""

    @abc.abstractmethod
    def finish(self, number: str) -> Unit:
        """Make a unit of the copied modules, which have their attributes by now."""

    def link_to_other_copies(self) -> None:  # noqa: B027
        """Call whenever more units have been copied."""


class FullParams(abc.ABC):
    def __init__(self) -> None:
        self.are_plain = False
        """True inside our ``summon_full_params``, where the unit's modules run as plain ones."""
        self.on_state_dict: Callable[[SavedValue], None] | None = None
        """Called for each value of a state dict that is a clone, not the model's own tensor."""

    @abc.abstractmethod
    def all_gather(self) -> list[torch.Tensor]:
        """Return each of ``Params.weights`` as a new plain tensor. Every rank must call this."""

    @abc.abstractmethod
    def bypassing_fsdp(self) -> contextlib.AbstractContextManager[None]:
        """Keep FSDP from casting, unsharding or resharding, and from replacing the weights."""

    @abc.abstractmethod
    def editing(self, caller: str, override: str) -> contextlib.AbstractContextManager[Any]:
        """Show the weights in full precision and in their own shapes, and keep what is written."""

    @abc.abstractmethod
    def saving_on_every_rank(self, whole_on_each: bool) -> contextlib.AbstractContextManager[Any]:
        """Promise that all ranks are in the same state-dict call, so the unit may all-gather."""

    @abc.abstractmethod
    def start_copy(self, memo: Memo) -> UnitCopy:
        """Begin a deep copy of the unit."""
