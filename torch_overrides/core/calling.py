"""Run a method, or an inner module, as if from within a unit's forward."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import torch
import torch.distributed as dist
from torch import nn

Body = Callable[[list[Any]], Any]
"""A call of a module or method. It takes the arguments that hold tensors, once FSDP has moved and
cast them; the other arguments are bound already."""


class Scope(Protocol):
    """A method that keeps its unit unsharded from its first inner call until it returns."""

    def meet_once(self, process_groups: list[dist.ProcessGroup]) -> None: ...


class Calls(abc.ABC):
    """Runs inner calls for a unit, as ``unit.calls``.

    Each ``run_*`` method calls ``body(tensors)`` and returns its output.
    """

    entry_override: ClassVar[str]
    """The name of the override that lets a pass start anywhere but in the root's forward."""
    torch_registers_methods: ClassVar[bool]
    """Whether stock torch has ``register_fsdp_forward_method`` for this API."""

    def __init__(self) -> None:
        self.output_hooks: list[Callable[[Any], Any]] = []
        """Called with the output of each call, which the modules' forward hooks do not see."""
        self.has_met_to_reduce = False
        """Whether all ranks have met in a backward through an inner call. They meet only once."""
        self.has_had_inner_calls = False
        self.scope: Scope | None = None
        """The running ``generate()``, if any."""

    @abc.abstractmethod
    def can_run_directly(self) -> bool:
        """Return whether the unit's modules can be called now without any preparation."""

    @abc.abstractmethod
    def param_dtype(self) -> torch.dtype | None:
        """Return the dtype in which the unit computes under mixed precision."""

    @abc.abstractmethod
    def weight_dtypes(self, module: nn.Module) -> set[torch.dtype]:
        """Return the dtypes in which a call of ``module`` would compute now."""

    @abc.abstractmethod
    def can_run_as_on_stock(self) -> bool:
        """Return whether the weights are whole, and FSDP could reduce any gradient they get."""

    @abc.abstractmethod
    def process_groups_to_unshard_on(self, module: nn.Module) -> list[dist.ProcessGroup]:
        """Return the process groups on which a call of ``module`` would all-gather now."""

    @abc.abstractmethod
    def run_as_forward(self, body: Body, tensors: list[Any]) -> Any:
        """Run ``body`` with everything that FSDP does before and after the unit's forward."""

    @abc.abstractmethod
    def run_inner(self, module: nn.Module, body: Body, tensors: list[Any]) -> Any:
        """As ``run_as_forward``, for a call of ``module``: cast nothing, and prefetch nothing."""

    @abc.abstractmethod
    def run_as_on_stock(self, body: Body, tensors: list[Any]) -> Any:
        """Run ``body`` on the whole weights as they are, and see to its backward."""

    @abc.abstractmethod
    def staying_unsharded(self) -> contextlib.AbstractContextManager[None]:
        """Put off resharding, over any number of calls, until this context ends."""
