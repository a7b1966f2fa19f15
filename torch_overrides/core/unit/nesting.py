"""Where a unit stands among the others.

[Note: Root and entry unit]
Stock FSDP gives the first unit that is touched two jobs. Here the *root*, the outermost unit in
the module tree, shares its streams and prefetch order with the units below. The *entry unit*, the
outermost unit of one forward, prepares that pass: it waits for the optimizer's writes and casts
the inputs.

[Note: Adoption]
A nested unit that is touched first initialises the units below it, without becoming a root. When
an enclosing unit initialises, it *adopts* them all: they keep their storage, and take its streams
and its ``Tree``.
"""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

if TYPE_CHECKING:
    from . import Unit


class Nesting(abc.ABC):
    def __init__(self) -> None:
        self.is_nested = False
        """Whether another unit encloses it now."""
        self.is_adopted = False
        """Whether an enclosing unit has initialised it. Until then it stays unsharded after its
        own forward, as a root does."""
        self.has_always_been_root = True
        """A unit whose enclosing unit was dropped is a root to torch, but goes on issuing the same
        collectives as before, because each rank's garbage collector drops it at its own time."""
        self.is_stand_in = False
        """Whether this is the hidden root that make_root puts above ``module.model``."""

    def set_nested(self, is_nested: bool) -> None:
        self.is_nested = is_nested
        self.has_always_been_root &= not is_nested

    def mark_initialised(self, *, is_nested: bool, is_adopted: bool) -> None:
        self.is_adopted = is_adopted
        self.set_nested(is_nested)
        self.set_is_root()

    @abc.abstractmethod
    def set_is_root(self, is_initialised: bool = True) -> None:
        """Bring torch's ``_is_root`` in line. It is None for a unit that has yet to initialise."""

    @abc.abstractmethod
    def shared_settings(self) -> dict[str, Any]:
        """Return the settings in which all units under one root must agree."""

    @abc.abstractmethod
    def make_stand_in(self, model: nn.Module, top_units: list[Any]) -> StandIn:
        """Make a root of this unit's API for ``model``, whose outermost units are ``top_units``."""


class StandIn(abc.ABC):
    """The hidden unit, with no weights of its own, that is the root of a plain module's units."""

    unit: Unit

    @abc.abstractmethod
    def run(self, forward: Callable[[], Any]) -> Any: ...

    @abc.abstractmethod
    def initialise(self) -> None: ...

    @abc.abstractmethod
    def before_top_unit(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Prepare a top unit's inputs as it did for itself while it was a root."""

    @abc.abstractmethod
    def join_backward(self) -> None:
        """Have the running backward reduce what the units accumulated, even if it reaches none."""


class StandInModule(nn.Module):
    """What a stand-in wraps. It gets ``model`` only afterwards, so that nothing is sharded."""
