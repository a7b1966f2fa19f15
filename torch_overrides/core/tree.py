"""The state that the units below one root share."""

from __future__ import annotations

import warnings
import weakref
from typing import Any, Generic, TypeVar

U = TypeVar("U")
"""The class of the units."""


class Tree(Generic[U]):
    """The state that is shared by the units that were initialised together.

    It holds them strongly only while a pass runs, so that a child never keeps its root alive.
    """

    def __init__(self, members: list[U] | None = None) -> None:
        self.units = None if members is None else weakref.WeakSet(members)
        """The tree's units; None until they are initialised. One attached later does not join."""
        self.running_pass: Any = None
        """The running ``ForwardPass`` of core/passes.py, or None."""
        self.awaiting_backward: weakref.WeakKeyDictionary[U, None] = weakref.WeakKeyDictionary()
        """The entry units whose backward has yet to come."""
        self.run_by_several_entries: weakref.WeakSet[U] = weakref.WeakSet()
        """The units that ran in more than one forward whose backward has yet to come (FSDP1)."""
        self.in_backward: dict[U, None] = {}
        """The units that the running backward has reached, with all below them."""
        self.unsynced: weakref.WeakKeyDictionary[U, None] = weakref.WeakKeyDictionary()
        """The units with gradients left by no_sync, in an order that all ranks share."""
        self.has_cast_where_refused = False
        """Whether core/casting.py has cast an operand, which a recomputation must then do too."""
        self.checked_backward = -1
        """The id of the last backward that was checked for gradients of FSDP1's shards."""
        self.failed_backward: str | None = None
        """The path of the model whose backward raised, until the next forward has warned of it."""

    @classmethod
    def adopting(cls, units: list[Any]) -> Tree[Any]:
        """Make one tree of ``units``, which takes over what their former trees had left to do."""
        tree: Tree[Any] = cls(units)
        for former in dict.fromkeys(unit.tree for unit in units):
            tree.unsynced.update(former.unsynced)
            tree.failed_backward = tree.failed_backward or former.failed_backward
        for unit in units:
            unit.tree = tree
        return tree

    def warn_of_failed_backward(self) -> None:
        """Warn, once, that the gradients of ``failed_backward`` have been dropped."""
        # Cleared before the warning, because a warnings filter may turn that into an exception.
        model, self.failed_backward = self.failed_backward, None
        warnings.warn(
            f"The last backward through {model} did not finish, so its gradients are dropped, "
            "with any accumulated before it. Repeat the whole step.",
            stacklevel=1,
        )
