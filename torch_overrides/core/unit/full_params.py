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
    """An entry of a state dict that is a clone, not the model's own tensor."""

    key: str
    value: torch.Tensor
    source: ShardedWeight | torch.Tensor
    """The weight or the buffer that it was cloned from."""
    is_full_on_every_rank: bool
    """Whether each rank's state dict has the full value."""


Memo = dict[Any, Any]
"""``copy.deepcopy``'s table of what it has copied, by id."""


class UnitCopy(abc.ABC):
    """A deep copy of one unit that is in progress.

    Its constructor enters replacements for the unit's weights and FSDP's objects in the memo.
    """

    attributes_to_leave_out: tuple[str, ...] = ()
    """The attributes of the unit's modules that must not be copied."""

    @abc.abstractmethod
    def finish(self, number: str) -> Unit:
        """Make a unit of the copied modules, and give it ``number`` as its ``Unit.number``.

        Call this once the modules' attributes have been copied.
        """

    def link_to_other_copies(self) -> bool:
        """Point references to other units, such as FSDP2's prefetch lists, at their copies.

        Return whether all have been copied. If not, call this again when more units have been.
        """
        return True


class FullParams(abc.ABC):
    """Access to a unit's full weights, as ``unit.full_params``."""

    def __init__(self) -> None:
        self.are_summoned_as_plain = False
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
    def saving_on_every_rank(self, full_on_each: bool) -> contextlib.AbstractContextManager[Any]:
        """Promise that all ranks are in the same state-dict call, so the unit may all-gather.

        With ``full_on_each``, every rank gets the full state even if ``rank0_only`` is set.
        """

    @abc.abstractmethod
    def start_copy(self, memo: Memo) -> UnitCopy:
        """Begin a deep copy of the unit, which ``UnitCopy.finish`` completes."""
