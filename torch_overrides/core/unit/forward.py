"""The state of a unit's forward, and its entries in torch's post-forward order."""

from __future__ import annotations

import abc
from collections.abc import Callable

from ..module_hooks import do_nothing


class Forward(abc.ABC):
    """A unit's forward state, as ``unit.forward``."""

    def __init__(self) -> None:
        self.stays_unsharded = False
        """Whether the unit skips resharding after forward, although it is not a root."""
        self.checks_left = {False: 0, True: 0}
        """How many more forwards ``check_arguments`` is to see, by ``torch.is_grad_enabled()``."""
        self.check_arguments: Callable[..., None] = do_nothing
        """Checks one forward for mistakes. It takes the unit, the caller's ``(args, kwargs)``,
        the ``(args, kwargs)`` that FSDP passed on to the module, and the output."""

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
