"""Run a method, or an inner module, as if from within a unit's forward."""

from __future__ import annotations

import abc
import contextlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import torch.distributed as dist
from torch import nn

if TYPE_CHECKING:
    from . import Unit

Body = Callable[[list[Any]], Any]
"""A module's method, as a function of those of its arguments that hold tensors."""


class UnitRef:
    """How the modules inside a unit keep it alive: an FSDP1 wrapper has their shards."""

    def __init__(self, unit: Unit) -> None:
        self.unit: Unit | None = unit
        """None once the user has dropped the unit and made one of its children the root."""


class Calls(abc.ABC):
    entry_override: ClassVar[str]
    """The override without which the unit cannot run anything but its root's forward."""
    torch_registers_methods: ClassVar[bool]
    """Whether a registered method unshards on stock torch too."""

    def __init__(self, unit: Unit) -> None:
        self.unit_ref = UnitRef(unit)
        self.output_hooks: list[Callable[[Any], Any]] = []
        """Called with the output of each call, which the modules' forward hooks do not see."""
        self.has_met_to_reduce = False
        """Whether all ranks have come to a backward through such a call, so they need not meet."""
        self.running, self.lock = 0, threading.RLock()
        """How many calls are running, on all threads."""
        self.paused_units: dict[Unit, None] = {}
        """Those whose watch the running calls have paused."""

    @abc.abstractmethod
    def can_run_directly(self) -> bool:
        """Return whether any module inside can be called just as it is."""

    @abc.abstractmethod
    def has_whole_weights(self) -> bool:
        """Return whether its modules could compute with their weights now, on stock torch too."""

    @abc.abstractmethod
    def groups_to_unshard_on(self, module: nn.Module) -> list[dist.ProcessGroup]:
        """Return the process groups on which calling ``module`` now would have us all-gather."""

    @abc.abstractmethod
    def run_as_forward(self, work: Body, tensors: list[Any]) -> Any:
        """Do for ``work`` all that FSDP does for the unit's forward."""

    @abc.abstractmethod
    def run_unsharded(self, work: Body, tensors: list[Any]) -> Any:
        """Run ``work`` with the weights unsharded, changing as little else as the API allows."""

    @abc.abstractmethod
    def run_inner(self, module: nn.Module, work: Body, tensors: list[Any]) -> Any:
        """Run ``work``, a call of ``module``, with its inputs cast as the forward would."""

    @abc.abstractmethod
    def staying_unsharded(self) -> contextlib.AbstractContextManager[None]:
        """Put off resharding, over any number of calls, until this context ends."""

    @abc.abstractmethod
    def prepare_backward_of(self, output: Any) -> Any:
        """Hook what was computed with the weights in that context, but outside any call."""
