"""Whether a unit is a root, is nested in another unit, or has been adopted by one.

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
    """A unit's relation to the units that enclose it, as ``unit.nesting``."""

    def __init__(self) -> None:
        self.is_nested = False
        """Whether another unit encloses it now."""
        self.is_adopted = False
        """Whether an enclosing unit has initialised it. Until then it stays unsharded after its
        own forward, as a root does."""
        self.has_always_been_root = True
        """False for good once the unit has been nested. If its enclosing unit is dropped, torch
        takes it for a root, but it must go on issuing the same collectives as before, because each
        rank's garbage collector drops the enclosing unit at a different time."""
        self.is_stand_in = False
        """Whether this is the stand-in that make_root puts above ``module.model``."""

    def set_nested(self, is_nested: bool) -> None:
        """Record whether another unit encloses this one now."""
        self.is_nested = is_nested
        self.has_always_been_root &= not is_nested

    def mark_initialised(self, *, is_nested: bool, is_adopted: bool) -> None:
        """Record how the unit was initialised, and set torch's ``_is_root`` to match."""
        self.is_adopted = is_adopted
        self.set_nested(is_nested)
        self.set_is_root()

    @abc.abstractmethod
    def set_is_root(self, is_initialised: bool = True) -> None:
        """Set torch's ``_is_root`` from ``is_nested``, or to None if not ``is_initialised``."""

    @abc.abstractmethod
    def shared_settings(self) -> dict[str, Any]:
        """Return the settings in which all units under one root must agree."""

    @abc.abstractmethod
    def make_stand_in(self, model: nn.Module, top_units: list[Any]) -> StandIn:
        """Make a stand-in of this API for ``model``, whose outermost units are ``top_units``."""


class StandIn(abc.ABC):
    """The hidden unit, with no weights of its own, that is the root of a plain module's units."""

    unit: Unit

    @abc.abstractmethod
    def run(self, forward: Callable[[], Any]) -> Any:
        """Call ``forward``, the model's own, as the stand-in's forward, and return its output."""

    @abc.abstractmethod
    def initialise(self) -> None:
        """Run FSDP's lazy initialisation, which adopts the model's units, unless it has run."""

    @abc.abstractmethod
    def before_top_unit(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """A forward pre-hook that prepares an outermost unit's inputs as a root does its own.

        It returns the new ``(args, kwargs)``, or None to leave them as they are.
        """

    @abc.abstractmethod
    def join_backward(self) -> None:
        """Have the running backward reduce what the units accumulated, even if it reaches none."""


class StandInModule(nn.Module):
    """The module that a stand-in wraps. Its child ``model`` is the user's model.

    Under FSDP1 it gets that child only after it is wrapped, so that nothing is sharded.
    """
