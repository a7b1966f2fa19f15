"""The state of a unit's forward, and its entries in torch's post-forward order."""

from __future__ import annotations

import abc


class Forward(abc.ABC):
    """A unit's forward state, as ``unit.forward``."""

    @abc.abstractmethod
    def is_running(self) -> bool:
        """Return whether the unit's weights are in place for a forward that has not returned."""

    @abc.abstractmethod
    def count_finished(self) -> int:
        """Return the length of torch's post-forward order, by which a backward prefetches."""

    @abc.abstractmethod
    def forget_finished(self, keep: int) -> None:
        """Cut torch's post-forward order back to its first ``keep`` entries."""

    @abc.abstractmethod
    def has_resharded_since(self, finished: int) -> bool:
        """Return whether any unit from index ``finished`` of the post-forward order is sharded."""
