"""A unit's side of a forward."""

from __future__ import annotations

import abc
from collections.abc import Callable

from ..module_hooks import do_nothing


class Forward(abc.ABC):
    def __init__(self) -> None:
        self.stays_unsharded = False
        """Whether it does not reshard after forward, although it is no root."""
        self.checks_left = {False: 0, True: 0}
        """By grad mode, how many more forwards are to be passed to ``check_arguments``."""
        self.check_arguments: Callable[..., None] = do_nothing
        """Takes the unit, the caller's ``(args, kwargs)``, FSDP's copies, and the output."""

    @abc.abstractmethod
    def is_running(self) -> bool:
        """Return whether its weights are in place for a forward that has not returned."""

    @abc.abstractmethod
    def stay_unsharded_as_a_root(self) -> None:
        """Have a unit under a stand-in skip resharding after forward, as it did without one."""

    @abc.abstractmethod
    def count_finished(self) -> int:
        """Return the length of torch's post-forward order, by which a backward prefetches."""

    @abc.abstractmethod
    def forget_finished(self, keep: int) -> None:
        """Cut that order back to its first ``keep`` entries."""

    @abc.abstractmethod
    def has_resharded_since(self, finished: int) -> bool:
        """Return whether any unit after the first ``finished`` of that order has resharded."""
