"""The unsharded parameters that a unit may keep from one pass to the next.

[Note: How long a unit stays unsharded]
The user's settings decide how long a unit stays unsharded. A unit that has not been adopted yet
stays unsharded after its forward, as a root does.

All ranks must hold the same units unsharded, or their next all-gathers pair up wrongly. So nothing
that can differ by rank may reshard a unit: not an exception, a garbage collection or the presence
of a gradient. A forward that raises leaves its units as the forward on the other ranks does. The
exception is a forward that has resharded nothing yet: it reshards nothing when it raises either,
because stock torch lets that rank repeat it alone.

The unsharded parameters of a kept unit may go stale. features/kept/ detects that before their next
use; we never reshard just to prevent it, except in a deep copy, which stock torch does not have.
"""

from __future__ import annotations

import abc
from typing import Any

import torch


class Unsharded(abc.ABC):
    """Access to a unit's unsharded parameters, as ``unit.unsharded``."""

    def __init__(self) -> None:
        self.user_asked_for_them = False
        """Whether the user unsharded the unit, by a summon or ``unshard()``. Torch's rules for
        edits then apply."""
        self.versions: Any = None
        """The ``Versions`` of features/kept/, while the unit is kept."""
        self.is_of_a_copy = False

    def write_back(self) -> None:
        """Carry edits of the unsharded parameters to the shards, which are about to be read."""
        if self.versions is not None:
            self.versions.write_back()

    def before_reshard(self) -> None:
        versions, self.versions = self.versions, None
        if versions is not None:
            versions.end()

    def reshard_a_copy(self) -> None:  # noqa: B027
        """After inference, have a deep copy's ``parameters()`` yield shards again, for an EMA."""

    def is_prefetched(self) -> bool:
        """Return whether another unit's prefetch has pointed the shards at unsharded memory."""
        return False

    @abc.abstractmethod
    def filter_kept(self, units: list[Any]) -> list[Any]:
        """Return the ``units`` that hold unsharded parameters. All must be of this unit's API."""

    @abc.abstractmethod
    def needs_unshard(self) -> bool:
        """Return whether the next forward will all-gather."""

    @abc.abstractmethod
    def params(self) -> list[torch.Tensor | None]:
        """Return the unsharded parameter for each of ``Params.weights``, if it has one."""

    @abc.abstractmethod
    def reshard(self) -> None:
        """Reshard the unit, unless a pass is using it. This never communicates."""

    @abc.abstractmethod
    def announce_reshard(self) -> None:
        """Have ``before_reshard`` called just before the unsharded memory is next freed."""

    @abc.abstractmethod
    def count_shard_edits(self) -> list[tuple[object, object]]:
        """Return two values for each of ``Params.weights``, which change as its shard is edited.

        The first also holds across a pass. The second is changed by FSDP itself.
        """

    @abc.abstractmethod
    def count_edits(self) -> list[object]:
        """Return, for each of ``Params.weights``, what changes with its unsharded parameter."""
