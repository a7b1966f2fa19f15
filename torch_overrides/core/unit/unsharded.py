"""The unsharded parameters that a unit may keep from one pass to the next.

[Note: How long weights stay gathered]
That is the user's setting, and a unit that is not adopted yet keeps them as a root does. All ranks
must hold the same units unsharded, or their next all-gathers pair up wrongly. So nothing that can
differ by rank may reshard a unit: not an exception, a garbage collection or the presence of a
gradient. A forward that raises ends as it does on the other ranks. But if it has resharded nothing
yet, it reshards nothing now, because stock torch lets that rank repeat it alone. Unsharded
parameters that are kept may go stale; that is detected before their next use (features/watch/), and
never prevented by resharding.
"""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

import torch


class Unsharded(abc.ABC):
    def __init__(self) -> None:
        self.is_on_request = False
        """Whether the user asked for them, by a summon or ``unshard()``. Torch's rules for edits
        then apply."""
        self.watch: Any = None
        """The ``Watch`` of features/watch/, which must live exactly as long as the unit."""

    @abc.abstractmethod
    def filter_kept(self, units: list[Any]) -> list[Any]:
        """Return those of ``units``, which are of this API, that hold unsharded parameters."""

    @abc.abstractmethod
    def needs_unshard(self) -> bool:
        """Return whether the next forward will all-gather."""

    @abc.abstractmethod
    def params(self) -> list[torch.Tensor | None]:
        """Return the unsharded parameter for each of ``Params.weights``, if it has one."""

    @abc.abstractmethod
    def reshard(self) -> None:
        """Free them, unless a pass is using them. This never communicates."""

    @abc.abstractmethod
    def call_before_reshard(self, callback: Callable[[], None]) -> None:
        """Have ``callback`` run once if the user reshards the unit between passes."""
