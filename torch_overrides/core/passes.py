"""A unit's role, the tree that it belongs to, and the passes that run through that tree.

[Note: Root and entry unit]
Stock FSDP gives the first unit that is touched two jobs. Here the *root*, the outermost unit in
the module tree, shares its streams and prefetch order with the units below. The *entry unit*, the
outermost unit of one forward, prepares that pass: it waits for the optimizer's writes and casts
the inputs.

[Note: Adoption]
A nested unit that is touched first initialises the units below it and *leads* them, without
becoming a root. When an enclosing unit initialises, it *adopts* them: they keep their storage, and
take its streams and its ``Tree``.

[Note: Who finalises a backward]
At its end, a backward must wait for its reductions and make its units idle. Stock FSDP1 leaves
that to the root, so it never happens if the root did not run. Here it is done for the units through
which the backward entered, and for no others: those may be awaiting a backward of their own, as a
generator does while its discriminator trains.

[Note: How long weights stay gathered]
That is the user's setting, and a leader keeps its weights as a root does. All ranks must hold the
same units gathered, or their next gathers pair up wrongly. So nothing that can differ by rank may
free a unit: not an exception, a garbage collection or the presence of a gradient. A forward that
raises ends as it does on the other ranks. But if it has freed nothing yet, it frees nothing now,
because stock torch lets that rank repeat it alone. A copy that is kept may go stale; that is
detected before its next use (features/freshness/), and never prevented by freeing it.
"""

from __future__ import annotations

import contextlib
import enum
import warnings
import weakref
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .unit import Unit


class Role(enum.Enum):
    ROOT = enum.auto()  # no unit has ever enclosed it
    LEADER = enum.auto()  # enclosed, and not adopted yet
    MEMBER = enum.auto()  # enclosed, and adopted
    # What enclosed these two is gone, so torch takes them for roots. They issue the collectives
    # that they did before, because each rank's garbage collector notices that at its own time.
    FORMER_LEADER = enum.auto()
    FORMER_MEMBER = enum.auto()

    @property
    def is_nested(self) -> bool:
        return self in (Role.LEADER, Role.MEMBER)

    @property
    def leads(self) -> bool:
        return self not in (Role.MEMBER, Role.FORMER_MEMBER)

    def once(self, *, nested: bool) -> Role:
        """Return the role after the unit has been enclosed, or left on its own."""
        if nested:
            return Role.LEADER if self.leads else Role.MEMBER
        return {Role.LEADER: Role.FORMER_LEADER, Role.MEMBER: Role.FORMER_MEMBER}.get(self, self)


class Tree:
    """What the units that were initialised together share.

    It holds them strongly only while a pass runs, so that a child never keeps its root alive.
    """

    def __init__(self, members: list[Any] | None = None) -> None:
        self.members = None if members is None else weakref.WeakSet(members)
        """None until they are initialised. A unit that is attached after that stays apart."""
        self.forward: ForwardPass | None = None
        self.awaiting: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        """The entry units whose backward has yet to come."""
        self.shared: weakref.WeakSet[Any] = weakref.WeakSet()
        """The units that more than one of those entries ran."""
        self.in_backward: dict[Any, None] = {}
        """The units that the running backward has reached, with all below them."""
        self.unsynced: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        """The units with gradients left by no_sync, in an order that all ranks share."""
        self.failed_backward: str | None = None
        """The model whose backward raised, until the next forward has warned of it."""

    @classmethod
    def adopting(cls, units: list[Any]) -> Tree:
        """Make one tree of ``units``, which takes over what their former trees had left to do."""
        tree = cls(units)
        for former in dict.fromkeys(unit.tree for unit in units):
            tree.unsynced.update(former.unsynced)
            tree.failed_backward = tree.failed_backward or former.failed_backward
        for unit in units:
            unit.tree = tree
        return tree

    def warn_of_failed_backward(self) -> None:
        model, self.failed_backward = self.failed_backward, None  # first: warnings may be errors
        warnings.warn(
            f"The last backward through {model} did not finish, so its gradients are dropped, "
            "with any accumulated before it. Repeat the whole step.",
            stacklevel=1,
        )


class Watcher:
    """Watches kept units between the times that FSDP uses them."""

    def pause(self, units: list[Unit]) -> None: ...

    def refresh(self, units: list[Unit], purpose: str) -> None:
        """Free stale copies, with the other ranks. ``purpose`` has ``{}`` for the first unit."""

    def resume(self, units: list[Unit]) -> None: ...


WATCHERS: list[Watcher] = []
FORWARD, INNER_CALL = FORWARDS = ("a forward of {}", "a call in {}")
"""Purposes of a ``refresh``."""


def pause_watching(units: list[Any], refresh_for: str | None = None) -> None:
    """Call before FSDP uses ``units``, and ``resume_watching`` after, even if this raises."""
    for watcher in WATCHERS:
        watcher.pause(units)
        if refresh_for is not None:
            watcher.refresh(units, refresh_for)


def resume_watching(units: list[Unit]) -> None:
    for watcher in reversed(WATCHERS):
        watcher.resume(units)


class Footprint:
    """What a forward sets up for its backward, so that it can be undone if none will follow."""

    def __init__(self, entry: Unit) -> None:
        self._entry, self._finished = entry, entry.count_finished_forwards()
        self._unarmed = [unit for unit in entry.subtree() if not unit.is_armed()]

    def erase(self) -> None:
        for unit in self._unarmed:
            unit.disarm()
        # Otherwise the next backward would prefetch this forward's units.
        self._entry.forget_finished_forwards(self._finished)


class ForwardPass:
    """One forward through a tree. It is ``tree.forward`` from its creation until ``end``."""

    def __init__(self, entry: Unit, is_recomputed: bool = False) -> None:
        self.entry, self.is_recomputed = entry, is_recomputed
        self.lent = contextlib.ExitStack()
        """What torch has been lent for as long as the pass lasts."""
        self._finished = entry.count_finished_forwards()
        is_part = entry.role is not Role.ROOT and not is_recomputed
        self._footprint = Footprint(entry) if is_part else None
        self._tree, entry.tree.forward = entry.tree, self

    def begin(self) -> None:
        """Apart from ``__init__``, since this may raise and the pass must still be ended."""
        if self._is_outermost_use():
            pause_watching(self.entry.subtree(), refresh_for=FORWARD)

    def _is_outermost_use(self) -> bool:
        return not (self.is_recomputed or self.entry.is_in_outer_call)

    def has_freed_weights(self) -> bool:
        return self.entry.has_freed_since(self._finished)

    def end(self, backward_follows: bool) -> None:
        self._tree.forward = None
        self.lent.close()
        if backward_follows:
            self._tree.awaiting[self.entry] = None
        elif self._footprint is not None:
            self._footprint.erase()
        if self._is_outermost_use():
            resume_watching(self.entry.subtree())
