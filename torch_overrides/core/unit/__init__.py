"""The interface through which features use a unit, whether it is of FSDP1 or of FSDP2.

``Unit`` says where a unit is in the model. Each of its other jobs has an interface of its own in
this folder, and one implementation in fsdp1/unit/ and one in fsdp2/unit/, under the same file name.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence

from torch import nn

from .backward import Backward
from .calls import Calls
from .forward import Forward
from .full_params import FullParams
from .gradients import Gradients
from .nesting import Nesting
from .params import Params
from .tree import Tree
from .unsharded import Unsharded


class Unit(abc.ABC):
    """One FullyShardedDataParallel instance, or one call of fully_shard."""

    nesting: Nesting
    """Whether it is a root, and whether an enclosing unit has adopted it."""
    forward: Forward
    """The state of its forward."""
    backward: Backward
    """How to prepare its backward, and how to recover from one."""
    calls: Calls
    """How to run a method or an inner module as if from within its forward."""
    params: Params
    """Its sharded parameters."""
    unsharded: Unsharded
    """The unsharded parameters that a forward has left in memory."""
    full_params: FullParams
    """Its weights in full precision, for summons, checkpoints and deep copies."""
    gradients: Gradients
    """This rank's gradients."""

    def __init__(self, modules: tuple[nn.Module, ...]) -> None:
        self.modules = modules
        """The FSDP1 wrapper, or the modules that were passed to fully_shard."""
        self.tree: Tree[Unit] = Tree()
        """What it shares with the units that were initialised together with it."""
        self.number = ""
        """Tells apart units of one module class: "2" for the second that was built, and "2.1" for
        the first deep copy of that."""

    @property
    def module(self) -> nn.Module:
        """The user's own module, inside any wrapper of FSDP's."""
        return self.modules[0]

    @property
    @abc.abstractmethod
    def path(self) -> str:
        """Its name in the unwrapped model, such as ``Net.encoder.0``."""

    @property
    def meeting_key(self) -> str:
        """A name that is the same on all ranks, and tells two models of one class apart."""
        return f"{self.path}#{self.number}"

    @abc.abstractmethod
    def ancestors(self) -> Sequence[Unit]:
        """Return the enclosing units of the same API, nearest first."""

    @abc.abstractmethod
    def subtree(self) -> Sequence[Unit]:
        """Return this unit and those of the same API below it."""

    @abc.abstractmethod
    def is_idle(self) -> bool:
        """Return whether torch's training state for it is ``IDLE``."""
