"""Prepare a unit for a backward, and clean up after one that raised or never came.

[Note: Who finalises a backward]
At its end, a backward must wait for its reductions and make its units idle. Stock FSDP1 leaves
that to the root, so it never happens if the root did not run. Here it is done for the units through
which the backward entered, and for no others: those may be awaiting a backward of their own, as a
generator does while its discriminator trains.
"""

from __future__ import annotations

import abc


class Backward(abc.ABC):
    """A unit's backward state, as ``unit.backward``."""

    first_node = 0
    """The sequence number of the first autograd node of the unit's latest forward."""

    @abc.abstractmethod
    def has_weights(self) -> bool:
        """Return whether the weights that the forward saved for backward are still in memory."""

    @abc.abstractmethod
    def prepare(self) -> None:
        """Run FSDP's pre-backward hook, which unshards the unit, unless it has already run."""

    @abc.abstractmethod
    def join_on_gradient(self) -> None:
        """Have a backward reduce the weights' gradients, even if it comes past FSDP's hooks."""

    @abc.abstractmethod
    def has_post_backward_hook(self) -> bool:
        """Return whether a forward has left a post-backward hook on the unit's parameter."""

    @abc.abstractmethod
    def cancel(self) -> None:
        """Undo what a forward set up for a backward that will not come."""

    @abc.abstractmethod
    def recover(self) -> None:
        """If the tree's last backward raised, drop its gradients and make the units idle."""
