"""A forward through a tree of units, and the watchers that pause while FSDP uses a unit."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from .tensors import in_backward
from .unit import Unit


class Watcher:
    """Watches kept units between the times that FSDP uses them."""

    def pause(self, units: Sequence[Unit]) -> None:
        """Stop watching ``units``, which FSDP is about to use."""

    def refresh(self, units: Sequence[Unit], purpose: str) -> None:
        """Reshard the ``units`` if their unsharded parameters are stale, as all ranks then do.

        ``purpose`` says what needs them, for messages, with ``{}`` for the first unit's name.
        """

    def resume(self, units: Sequence[Unit]) -> None:
        """Start watching the kept ones among ``units`` again."""


WATCHERS: list[Watcher] = []
FORWARD, INNER_CALL = FORWARDS = ("a forward of {}", "a call in {}")
"""Values for the ``purpose`` of ``Watcher.refresh``."""


def is_between_passes(unit: Unit) -> bool:
    is_in_pass = unit.tree.running_pass is not None or unit.calls.running or in_backward()
    return unit.is_idle() and not is_in_pass


def pause_watching(units: Sequence[Unit], refresh_for: str | None = None) -> None:
    """Call before FSDP uses ``units``, and ``resume_watching`` after, even if this raises.

    With ``refresh_for``, also call ``Watcher.refresh`` with that purpose.
    """
    for watcher in WATCHERS:
        watcher.pause(units)
        if refresh_for is not None:
            watcher.refresh(units, refresh_for)


def resume_watching(units: Sequence[Unit]) -> None:
    for watcher in reversed(WATCHERS):
        watcher.resume(units)


class BackwardSetup:
    """What a forward sets up for its backward, so that it can be undone if none will follow."""

    def __init__(self, entry: Unit) -> None:
        self._entry, self._finished = entry, entry.forward.count_finished()
        self._units_without_hook = [
            unit for unit in entry.subtree() if not unit.backward.has_post_backward_hook()
        ]
        """The units that have no post-backward hook from an earlier forward."""

    def erase(self) -> None:
        """Undo what has been set up for a backward since this object was made."""
        for unit in self._units_without_hook:
            unit.backward.cancel()
        # Otherwise the next backward would prefetch this forward's units.
        self._entry.forward.forget_finished(self._finished)


class ForwardPass:
    """One forward through a tree. It is ``tree.running_pass`` from its creation until ``end``."""

    def __init__(self, entry: Unit, is_recomputed: bool = False) -> None:
        self.entry, self.is_recomputed = entry, is_recomputed
        self.cleanup = contextlib.ExitStack()
        """Restores, when the pass ends, what was set temporarily on torch's objects."""
        self._finished = entry.forward.count_finished()
        is_part = not entry.nesting.has_always_been_root and not is_recomputed
        self._backward_setup = BackwardSetup(entry) if is_part else None
        self._tree, entry.tree.running_pass = entry.tree, self

    def begin(self) -> None:
        """Pause the watch, and reshard stale units.

        This is not in ``__init__``, because it may raise, and the pass must then still be ended.
        """
        if self._is_outermost_use():
            pause_watching(self.entry.subtree(), refresh_for=FORWARD)

    def _is_outermost_use(self) -> bool:
        return not (self.is_recomputed or self.entry.calls.running)

    def has_resharded(self) -> bool:
        """Return whether any unit has resharded during this pass."""
        return self.entry.forward.has_resharded_since(self._finished)

    def end(self, backward_follows: bool) -> None:
        if backward_follows:
            self._tree.awaiting_backward[self.entry] = None
        elif self._backward_setup is not None:
            self._backward_setup.erase()
        self.leave()

    def leave(self) -> None:
        """End the pass, and leave torch's own state as it is."""
        self._tree.running_pass = None
        self.cleanup.close()
        if self._is_outermost_use():
            resume_watching(self.entry.subtree())
