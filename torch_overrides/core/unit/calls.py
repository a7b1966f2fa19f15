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
"""A call of a module or method. It takes the arguments that hold tensors, once FSDP has moved and
cast them; the other arguments are bound already."""


class UnitRef:
    """A strong reference by which the modules inside a unit keep it alive.

    The user may hold only an inner module, although its shards belong to the FSDP1 wrapper.
    """

    def __init__(self, unit: Unit) -> None:
        self.unit: Unit | None = unit
        """None once the user has dropped the unit and made one of its children the root."""


class Calls(abc.ABC):
    """Runs inner calls for a unit, as ``unit.calls``.

    Each ``run_*`` method calls ``body(tensors)`` and returns its output.
    """

    entry_override: ClassVar[str]
    """The name of the override that lets a pass start anywhere but in the root's forward."""
    torch_registers_methods: ClassVar[bool]
    """Whether stock torch has ``register_fsdp_forward_method`` for this API."""

    def __init__(self, unit: Unit) -> None:
        self.unit_ref = UnitRef(unit)
        self.output_hooks: list[Callable[[Any], Any]] = []
        """Called with the output of each call, which the modules' forward hooks do not see."""
        self.has_met_to_reduce = False
        """Whether all ranks have met in a backward through an inner call. They meet only once."""
        self.running = 0
        """How many inner calls are running, on all threads."""
        self.lock = threading.RLock()
        """Held while a call updates ``running`` and ``paused_units``."""
        self.paused_units: dict[Unit, None] = {}
        """The units whose watch the running calls have paused, as an ordered set."""

    @abc.abstractmethod
    def can_run_directly(self) -> bool:
        """Return whether the unit's modules can be called now without any preparation."""

    @abc.abstractmethod
    def has_full_weights(self) -> bool:
        """Return whether its modules could compute with their weights now, on stock torch too."""

    @abc.abstractmethod
    def process_groups_to_unshard_on(self, module: nn.Module) -> list[dist.ProcessGroup]:
        """Return the process groups on which a call of ``module`` would all-gather now."""

    @abc.abstractmethod
    def run_as_forward(self, body: Body, tensors: list[Any]) -> Any:
        """Run ``body`` with everything that FSDP does before and after the unit's forward."""

    @abc.abstractmethod
    def run_unsharded(self, body: Body, tensors: list[Any]) -> Any:
        """Run ``body`` with the weights unsharded, changing as little else as the API allows."""

    @abc.abstractmethod
    def run_inner(self, module: nn.Module, body: Body, tensors: list[Any]) -> Any:
        """Run ``body``, a call of ``module``, with its inputs cast as the forward would."""

    @abc.abstractmethod
    def staying_unsharded(self) -> contextlib.AbstractContextManager[None]:
        """Put off resharding, over any number of calls, until this context ends."""

    @abc.abstractmethod
    def prepare_backward_of(self, output: Any) -> Any:
        """Have a backward through ``output`` unshard the unit first, and return the output.

        This is for weights that were used as tensors within ``staying_unsharded``, outside any
        module call.
        """
