"""What a feature may ask of a unit, whichever API made it."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from .meeting import meet
from .passes import Role, Tree
from .registry import UNITS

Work = Callable[[list[Any]], Any]
"""A module's method, as a function of those of its arguments that hold tensors."""


class Layout(NamedTuple):
    """Reducing over each of ``groups`` in turn reaches every data-parallel rank."""

    groups: tuple[Any, ...]
    """The sharding group, then the replicating one of hybrid sharding."""
    device: torch.device


class Weight(NamedTuple):
    """One place in the model where a unit's parameter stands."""

    holder: nn.Module
    name: str
    position: int
    """Among the unit's parameters; tied weights share one."""


class GradientPiece(NamedTuple):
    """This rank's piece of one gradient."""

    parameter: torch.Tensor
    gradient: torch.Tensor | None
    sharded_over: tuple[Any, ...] | None
    """The groups whose ranks hold the other pieces; None if the parameter is not sharded."""


class NotReduced(Exception):
    """A gradient is still whole, and this rank's own, because of no_sync."""


class Anchor:
    """How the modules inside a unit keep it alive: an FSDP1 wrapper has their shards."""

    def __init__(self, unit: Unit) -> None:
        self.unit: Any = unit
        """None once the user has dropped the unit and made one of its children the root."""


class Unit(abc.ABC):
    """One FullyShardedDataParallel instance, or one call of fully_shard."""

    entry_override: ClassVar[str]
    """The override without which the unit cannot run anything but its root's forward."""
    torch_registers_methods: ClassVar[bool]
    """Whether a registered method gathers on stock torch too."""

    def __init__(self, modules: tuple[nn.Module, ...]) -> None:
        self.modules = modules
        """What stands for the unit in the module tree: several if fully_shard got a list."""
        self.role, self.tree = Role.ROOT, Tree()
        self.anchor = Anchor(self)
        self.stands_in = False
        """Whether this is the hidden root that make_root puts above ``module.model``."""

    @property
    def module(self) -> Any:
        """The user's own module, inside any wrapper of FSDP's."""
        return self.modules[0]

    @property
    def path(self) -> str:
        return UNITS.path(self.modules[0])

    def ancestors(self) -> list[Any]:
        """Return the enclosing units of the same API, nearest first."""
        return [unit for unit in UNITS.ancestors(*self.modules) if type(unit) is type(self)]

    def subtree(self) -> list[Any]:
        """Return this unit and those of the same API below it."""
        return [unit for unit in UNITS.within(*self.modules) if type(unit) is type(self)]

    def meet(self, module: nn.Module, caller: str, override: str) -> None:
        """Wait for the unit's other ranks, if running ``module`` now would gather.

        ``caller`` has ``{}`` for the module's name.
        """
        if groups := self.groups_to_gather_on(module):
            caller = caller.format(UNITS.path(module))
            meet(groups, self.layouts()[0].device, self.path, caller, override)

    def owns_weights_of(self, module: nn.Module) -> bool:
        inside = {id(each) for each in UNITS.plain(module)}
        return any(id(each.holder) in inside and self.still_owns(each) for each in self.weights())

    @abc.abstractmethod
    def still_owns(self, weight: Weight) -> bool:
        """False once the user has put an unsharded parameter in its place."""

    @abc.abstractmethod
    def is_in_forward(self) -> bool: ...

    @abc.abstractmethod
    def is_idle(self) -> bool: ...

    @abc.abstractmethod
    def weights(self) -> list[Weight]: ...

    @abc.abstractmethod
    def parameters(self) -> list[torch.Tensor]:
        """Return the shards, as an optimizer holds them."""

    @abc.abstractmethod
    def layouts(self) -> list[Layout]: ...

    @abc.abstractmethod
    def groups_to_gather_on(self, module: nn.Module) -> list[Any]:
        """Return the groups on which running ``module`` now would gather, where stock would not."""

    @abc.abstractmethod
    def run_as_forward(self, work: Work, tensors: list[Any]) -> Any:
        """Do for ``work`` all that FSDP does for the unit's forward."""

    @abc.abstractmethod
    def run_gathered(self, work: Work, tensors: list[Any]) -> Any:
        """Do ``work`` with the weights gathered, changing as little else as the API allows."""

    @abc.abstractmethod
    def run_inner(self, module: nn.Module, work: Work, tensors: list[Any]) -> Any:
        """Do ``work``, a call of ``module``, as if from within the unit's forward."""

    @abc.abstractmethod
    def release(self) -> None:
        """Free the gathered weights, unless a pass is using them. Never communicates."""

    @abc.abstractmethod
    def gradient_pieces(self, positions: list[int]) -> Iterator[GradientPiece]: ...

    @abc.abstractmethod
    def no_sync(self) -> contextlib.AbstractContextManager[Any]:
        """Keep the gradients of this unit, and of those below it, local."""

    @abc.abstractmethod
    def make_stand_in(self, model: nn.Module, top_units: list[Any]) -> StandIn: ...

    def gathered_copies(self) -> dict[int, torch.Tensor]:
        """Map the id of each gathered parameter that a module may show to its shard."""
        return {}

    def shared_settings(self) -> dict[str, Any]:
        """Return the settings in which all units under one root must agree."""
        return {}

    def saving_on_every_rank(self, whole_on_each: bool) -> contextlib.AbstractContextManager[Any]:
        """Promise that all ranks are in the same state-dict call, so the unit may gather."""
        return contextlib.nullcontext()

    # Torch lists the units that have finished a forward, and prefetches by that list in backward.

    @abc.abstractmethod
    def count_finished_forwards(self) -> int: ...

    @abc.abstractmethod
    def forget_finished_forwards(self, keep: int) -> None: ...

    @abc.abstractmethod
    def has_freed_since(self, finished: int) -> bool: ...

    def is_armed(self) -> bool:
        """Whether an earlier forward has prepared the unit for a backward that is yet to come."""
        return False

    @abc.abstractmethod
    def disarm(self) -> None: ...


class StandIn(abc.ABC):
    """The hidden unit, with no weights of its own, that is the root of a plain module's units."""

    unit: Any

    @abc.abstractmethod
    def run(self, forward: Callable[[], Any]) -> Any: ...

    @abc.abstractmethod
    def initialise(self) -> None: ...

    @abc.abstractmethod
    def before_top_unit(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Prepare a top unit's inputs as it did for itself while it was a root."""

    @abc.abstractmethod
    def join_backward(self) -> None:
        """Have the running backward reduce what the units accumulated, even if it reaches none."""


class Holder(nn.Module):
    """What a stand-in wraps. It gets ``model`` only afterwards, so that nothing is sharded."""
