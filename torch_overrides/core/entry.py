"""A forward through a tree of units, and the watchers that pause while FSDP uses a unit.

[Note: How long a unit stays unsharded]
The user's settings decide how long a unit stays unsharded. A unit that has not been adopted yet
stays unsharded after its forward, as a root does.

All ranks must hold the same units unsharded, or their next all-gathers pair up wrongly. So nothing
that can differ by rank may reshard a unit: not an exception, a garbage collection or the presence
of a gradient. A forward that raises leaves its units as the forward on the other ranks does. The
exception is a forward that has resharded nothing yet: it reshards nothing when it raises either,
because stock torch lets that rank repeat it alone.

The unsharded parameters of a kept unit may go stale. features/kept.py detects that before their
next use. We never reshard just to prevent it, except in a deep copy, which stock torch lacks.

[Note: Who finalises a backward]
At its end, a backward must wait for its reductions and make its units idle. Stock FSDP1 leaves
that to the root, so it never happens if the root did not run. Here it is done for the units through
which the backward entered, and for no others: those may be awaiting a backward of their own, as a
generator does while its discriminator trains.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from ..patching.activation import ACTIVATION
from ..patching.patcher import Patcher
from .casting import standing_aside
from .tensors import in_backward
from .units import Role, Unit


class Watcher:
    """Watches kept units between the times that FSDP uses them."""

    def start(self, patcher: Patcher, first: bool = False) -> None:
        """Watch until ``patcher`` is reverted."""
        WATCHERS.insert(0 if first else len(WATCHERS), self)
        patcher.on_revert(lambda: WATCHERS.remove(self))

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
        for unit in units[0].filter_kept(list(units)):
            raise RuntimeError(
                f"torch_overrides: {unit.path} ran before {units[0].path} and is still unsharded, "
                "which is safe only with the override stale_weights. Turn that on, or call "
                "torch_overrides.reshard(model) straight after the part has run."
            )


def reshard_if_kept(unit: Unit) -> None:
    unit.recover()
    is_free = is_between_passes(unit) and not unit.is_summoned_as_plain
    if is_free and unit.filter_kept([unit]):
        unit.reshard()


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


@contextlib.contextmanager
def not_watching(unit: Unit) -> Iterator[None]:
    """Pause the watch on ``unit``, unless a pass has."""
    units = [unit] if is_between_passes(unit) else []
    pause_watching(units)
    try:
        yield
    finally:
        resume_watching(units)


class BackwardSetup:
    """What a forward sets up for its backward, so that it can be undone if none will follow."""

    def __init__(self, entry: Unit) -> None:
        self._entry, self._finished = entry, entry.count_finished_forwards()
        self._units_without_hook = [
            unit for unit in entry.subtree() if not unit.has_post_backward_hook()
        ]
        """The units that have no post-backward hook from an earlier forward."""

    def erase(self) -> None:
        """Undo what has been set up for a backward since this object was made."""
        for unit in self._units_without_hook:
            unit.cancel_backward()
        # Otherwise the next backward would prefetch this forward's units.
        self._entry.forget_finished_forwards(self._finished)


class ForwardPass:
    """One forward through a tree. It is ``tree.running_pass`` from its creation until ``end``."""

    def __init__(self, entry: Unit, is_recomputed: bool = False) -> None:
        self.entry, self.is_recomputed = entry, is_recomputed
        self.acting_root = None if is_recomputed or entry.role is Role.ADOPTED else entry
        """The unit that stock torch would have for a root, and so leave unsharded."""
        self.cleanup = contextlib.ExitStack()
        """Restores, when the pass ends, what was set temporarily on torch's objects."""
        self._finished = entry.count_finished_forwards()
        is_part = entry.role is not Role.ROOT and not is_recomputed
        self._backward_setup = BackwardSetup(entry) if is_part else None
        self._all_gathers = is_part and entry.needs_unshard()
        self._tree, entry.tree.running_pass = entry.tree, self

    def begin(self) -> None:
        """Pause the watch, and reshard stale units.

        This is not in ``__init__``, because it may raise, and the pass must then still be ended.
        """
        if not self.is_recomputed:
            if torch._C._len_torch_function_stack():
                self.cleanup.enter_context(standing_aside())
            pause_watching(self.entry.subtree(), refresh_for="a forward of {}")

    def has_resharded(self) -> bool:
        """Return whether any unit has resharded during this pass."""
        return self.entry.has_resharded_since(self._finished)

    def end(self, backward_follows: bool) -> None:
        if backward_follows:
            self._tree.awaiting_backward[self.entry] = None
        elif self._backward_setup is not None and not self._is_as_on_stock():
            self._backward_setup.erase()
        self.leave()
        if not backward_follows and not self.is_recomputed and self.entry.is_a_copy:
            self.entry.reshard_a_copy()

    def _is_as_on_stock(self) -> bool:
        """Return whether stock torch runs this part too, and all ranks are known to be running it.

        The next backward then prefetches it in vain, as on stock, so that the collectives agree.
        """
        return self.entry.role is Role.ADOPTED and (self._all_gathers or self.has_resharded())

    def leave(self) -> None:
        """End the pass, and leave torch's own state as it is."""
        self._tree.running_pass = None
        self.cleanup.close()
        if not self.is_recomputed:
            resume_watching(self.entry.subtree())
