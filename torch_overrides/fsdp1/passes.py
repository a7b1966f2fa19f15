"""The forward and backward in progress among units that were initialised together."""

from __future__ import annotations

import weakref

from .roles import PASSES, Unit


class Passes:
    """Holds units strongly only while a pass runs, so that a child never keeps its root alive."""

    def __init__(self) -> None:
        self.in_forward = False
        self.keeps_weights: Unit | None = None
        """The entry unit, if it keeps its gathered weights for backward as a root does."""
        self.awaiting: weakref.WeakKeyDictionary[Unit, bool] = weakref.WeakKeyDictionary()
        """The entry units that await their backward, and whether each is a part."""
        self.members: weakref.WeakSet[Unit] | None = None
        """The units that were initialised together. One that is attached later stays apart."""
        self.failed_backward: str | None = None
        """The model whose backward raised, until the next forward has warned of it."""
        self.joined: list[Unit] = []
        """The units through which the running backward entered."""
        self.covered: dict[Unit, None] = {}
        """Those units and all below them: what the end of this backward finalises."""


def passes_of(unit: Unit) -> Passes:
    # The execution order is the one object that torch already shares across a tree.
    shared = unit._exec_order_data.__dict__
    passes = shared.get(PASSES)
    if passes is None:
        passes = shared[PASSES] = Passes()
    return passes
