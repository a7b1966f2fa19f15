"""A forward through a tree of units, and the watchers that pause while FSDP uses a unit."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from ..patching.activation import ACTIVATION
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


def is_between_passes(unit: Unit) -> bool:
    is_in_pass = unit.tree.running_pass is not None or in_backward()
    return unit.is_idle() and not is_in_pass


def refuse_to_adopt_kept(units: Sequence[Unit]) -> None:
    """Without ``stale_weights``, keep stock's error where a part has been left unsharded.

    An edit or an optimizer may have missed its shards since.
    """
    if not ACTIVATION.is_active("stale_weights"):
        for unit in units[0].unsharded.filter_kept(list(units)):
            raise RuntimeError(
                f"torch_overrides: {unit.path} ran before {units[0].path} and is still unsharded, "
                "which is safe only with the override stale_weights. Turn that on, or call "
                "torch_overrides.reshard(model) straight after the part has run."
            )


def reshard_if_kept(unit: Unit) -> None:
    unit.backward.recover()
    is_free = is_between_passes(unit) and not unit.full_params.are_summoned_as_plain
    if is_free and unit.unsharded.filter_kept([unit]):
        unit.unsharded.reshard()


def pause_watching(units: Sequence[Unit], refresh_for: str | None = None) -> None:
    """Call before FSDP uses ``units``, and ``resume_watching`` after, even if this raises.

    With ``refresh_for``, also call ``Watcher.refresh`` with that purpose.
    """
    for watcher in WATCHERS:
        watcher.pause(units)
        if refresh_for is not None:
            watcher.refresh(units, refresh_for)


def refresh(units: Sequence[Unit], purpose: str) -> None:
    """Call before the weights of ``units`` are used outside a pass. See ``Watcher.refresh``."""
    for watcher in WATCHERS:
        watcher.refresh(units, purpose)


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
        self._all_gathers = is_part and entry.unsharded.needs_unshard()
        self._tree, entry.tree.running_pass = entry.tree, self

    def begin(self) -> None:
        """Pause the watch, and reshard stale units.

        This is not in ``__init__``, because it may raise, and the pass must then still be ended.
        """
        if not self.is_recomputed:
            pause_watching(self.entry.subtree(), refresh_for="a forward of {}")

    def has_resharded(self) -> bool:
        """Return whether any unit has resharded during this pass."""
        return self.entry.forward.has_resharded_since(self._finished)

    def end(self, backward_follows: bool) -> None:
        if backward_follows:
            self._tree.awaiting_backward[self.entry] = None
        elif self._backward_setup is not None and not self._is_as_on_stock():
            self._backward_setup.erase()
        self.leave()
        if not backward_follows and not self.is_recomputed and self.entry.unsharded.is_of_a_copy:
            self.entry.unsharded.reshard_a_copy()

    def _is_as_on_stock(self) -> bool:
        """Return whether stock torch runs this part too, and all ranks are known to be running it.

        The next backward then prefetches it in vain, as on stock, so that the collectives agree.
        """
        return self.entry.nesting.is_adopted and (self._all_gathers or self.has_resharded())

    def leave(self) -> None:
        """End the pass, and leave torch's own state as it is."""
        self._tree.running_pass = None
        self.cleanup.close()
        if not self.is_recomputed:
            resume_watching(self.entry.subtree())
