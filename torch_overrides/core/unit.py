"""What a feature may ask of a unit, whichever API made it."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from ..patching.patcher import lend
from .meeting import meet
from .passes import Role, Tree, pause_watching, resume_watching
from .registry import UNITS
from .tensors import in_backward
from .weights import ShardedWeight

Work = Callable[[list[Any]], Any]
"""A module's method, as a function of those of its arguments that hold tensors."""
Runner = Callable[[Work, list[Any]], Any]


class Caller(NamedTuple):
    """What to tell a user whose ranks do not all make a call."""

    name: str
    """With ``{}`` for the module."""
    override: str
    """Which to disable, so that the call runs as on stock torch."""
    is_inference: bool = False
    """Whether such a call usually turns gradients off itself."""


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
    has_dtensor_shards: ClassVar[bool]

    def __init__(self, modules: tuple[nn.Module, ...]) -> None:
        self.modules = modules
        """What stands for the unit in the module tree: several if fully_shard got a list."""
        self.role, self.tree = Role.ROOT, Tree()
        self.anchor = Anchor(self)
        self.output_hooks: list[Callable[[Any], Any]] = []
        """Called with the output of ``run``, which the modules' forward hooks do not see."""
        self.has_unclipped_gradients = False
        self.sharded_weights: list[ShardedWeight] = []
        self.watch: Any = None
        """What features/freshness keeps for the unit."""
        self.is_in_outer_call = False
        """Whether a method or an inner module is running, for which the watch is paused."""
        self.called: nn.Module | None = None
        self.caller: Caller | None = None
        """The module and the kind of that call."""
        self.is_gathered_on_request = False
        """By a summon or unshard(). Its copy is then the user's, to read and to scribble on."""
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

    def run(
        self, how: Runner, module: nn.Module, work: Work, tensors: list[Any], caller: Caller | None
    ) -> Any:
        """Do ``work``, a call or method of ``module``, in one of the ``run_...`` ways below.

        With ``caller``, first wait for the unit's other ranks if anything must be gathered.
        """
        if caller is not None and (groups := self.groups_to_gather_on(module)):
            name = caller.name.format(UNITS.path(module))
            meet(groups, self.layouts()[0].device, self.path, name, caller.override)
        if in_backward() or not self.is_idle() or self.is_in_outer_call:
            output = how(work, tensors)
        else:
            with lend(self, why="each kind of call ends its own way", called=module, caller=caller):
                output = self._run_unwatched(how, module, work, tensors)
        for hook in self.output_hooks:
            hook(output)
        return output

    def _run_unwatched(self, how: Runner, module: nn.Module, work: Work, tensors: list[Any]) -> Any:
        units = list(dict.fromkeys([self, *UNITS.within(module)]))
        try:
            pause_watching(units, refresh_for="a call in {}")
            with lend(self, why="its forwards are part of this call", is_in_outer_call=True):
                return how(work, tensors)
        finally:
            resume_watching([unit for unit in units if unit.is_idle()])

    def owns_weights_of(self, module: nn.Module) -> bool:
        inside = {id(each) for each in UNITS.plain(module)}
        weights = [each for each in self.weights() if id(each.holder) in inside]
        return bool(weights) and all(map(self.still_owns, weights))

    @abc.abstractmethod
    def still_owns(self, weight: Weight) -> bool:
        """False once the user has put an unsharded parameter in its place."""

    @abc.abstractmethod
    def is_in_forward(self) -> bool: ...

    def has_flat_shards(self) -> bool:
        """Whether its parameters are plain tensors that hold only this rank's piece."""
        return False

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
    def editing(self, caller: str, override: str) -> contextlib.AbstractContextManager[Any]:
        """Show the weights in full precision and in their own shapes, and keep what is written."""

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

    def shared_settings(self) -> dict[str, Any]:
        """Return the settings in which all units under one root must agree."""
        return {}

    def saving_on_every_rank(self, whole_on_each: bool) -> contextlib.AbstractContextManager[Any]:
        """Promise that all ranks are in the same state-dict call, so the unit may gather."""
        return contextlib.nullcontext()

    # A unit may keep a gathered copy of its weights from one pass to the next.

    @abc.abstractmethod
    def keeping_copies(self, units: list[Any]) -> list[Any]:
        """Return those of ``units``, which are of this API, that do."""

    @abc.abstractmethod
    def must_gather(self) -> bool: ...

    @abc.abstractmethod
    def shown_copies(self) -> list[torch.Tensor | None]:
        """Return the whole tensor that stands for each of ``sharded_weights``, if any does."""

    def shows_shards(self) -> bool:
        """False while ``parameters`` point at gathered memory."""
        return True

    @abc.abstractmethod
    def has_aliased_shards(self) -> bool:
        """Whether a tensor other than FSDP's own shares a shard's memory."""

    def call_before_freeing(self, callback: Callable[[], None]) -> None:  # noqa: B027
        """For an API that lets users free the copy between passes."""

    def has_gradients_elsewhere_only(self) -> bool:
        """Whether the last backward left gradients to clip, and none in this rank's pieces."""
        return False

    def may_have_gradients_elsewhere(self) -> bool:
        """Whether a step may change only other ranks' shards. All ranks answer alike."""
        return False

    def has_stray_gradients(self) -> bool:
        """Whether the copy has gradients from a backward that FSDP did not notice."""
        return False

    def reduce_stray_gradients(self) -> None:  # noqa: B027
        """Every rank must call this."""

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
