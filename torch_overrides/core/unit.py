"""What a feature may ask of a unit, whichever API made it."""

from __future__ import annotations

import abc
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from . import rank_check
from .backward import Backward
from .meeting import meet
from .module_hooks import do_nothing
from .passes import INNER_CALL, Role, Tree, pause_watching, resume_watching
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


class SavedValue(NamedTuple):
    key: str
    value: torch.Tensor
    source: ShardedWeight | torch.Tensor
    """The weight or the buffer that it was copied from."""
    is_whole_on_every_rank: bool


Memo = dict[Any, Any]
"""``copy.deepcopy``'s table of what it has copied, by id."""


class UnitCopy(abc.ABC):
    """Making one tells the memo what stands for the unit's weights and for FSDP's objects."""

    attributes_to_leave_out: tuple[str, ...] = ()
    """Of the unit's modules."""

    @abc.abstractmethod
    def finish(self, number: str) -> Unit:
        """Make a unit of the copied modules, which have their attributes by now."""

    def link_to_other_copies(self) -> None:  # noqa: B027
        """Call whenever more units have been copied."""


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
    backward: Backward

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
        self.generation: Any = None
        """What features/generate.py keeps while a generate() of the unit is running."""
        self.number = ""
        """Among the units of its class: "2", or "2.1" for its first deep copy. Empty if it was
        built before the overrides applied."""
        self.copies_made = 0
        self.has_met_to_reduce = False
        self._outer_calls, self._outer_calls_lock = 0, threading.RLock()
        """How many methods or inner modules are running, on all threads."""
        self._paused_for_calls: dict[Unit, None] = {}
        self.called: nn.Module | None = None
        self.caller: Caller | None = None
        """The module and the kind of that call."""
        self.is_gathered_on_request = False
        """By a summon or unshard(). Its copy is then the user's, to read and to scribble on."""
        self.is_switched_off = False
        """Inside our ``summon_full_params``, where its modules run as plain ones."""
        self.on_state_dict: Callable[[SavedValue], None] | None = None
        """Called for each value of a state dict that is a copy, and not the model's own tensor."""
        self.calls_to_check = {False: 0, True: 0}
        """By grad mode, how many more forwards are to be passed to ``check_call``."""
        self.check_call: Callable[[Unit, Any, Any, object], None] = do_nothing
        """Takes the unit, the caller's ``(args, kwargs)``, FSDP's copies, and the output."""
        self.keeps_as_a_root = False
        self.stands_in = False
        """Whether this is the hidden root that make_root puts above ``module.model``."""

    @property
    def module(self) -> Any:
        """The user's own module, inside any wrapper of FSDP's."""
        return self.modules[0]

    @property
    def path(self) -> str:
        return UNITS.path(self.modules[0])

    @property
    def topic(self) -> str:
        """What its ranks meet about."""
        return f"{self.path}#{self.number}"

    @property
    def is_in_outer_call(self) -> bool:
        return self._outer_calls > 0

    def is_between_passes(self) -> bool:
        is_in_pass = self.tree.forward is not None or self.is_in_outer_call or in_backward()
        return self.is_idle() and not is_in_pass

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
        if self.is_switched_off:
            return work(tensors)
        if caller is not None and (groups := self.groups_to_gather_on(module)):
            if self.generation is None:
                self.meet_for(caller, module, groups)
            else:
                self.generation.step_in(groups)
        if in_backward() or not self.is_idle():
            output = how(work, tensors)
        else:
            with self._outer_call(module, caller):
                output = how(work, tensors)
        for hook in self.output_hooks:
            hook(output)
        return output

    def meet_for(self, caller: Caller, module: nn.Module, groups: list[Any]) -> None:
        name = caller.name.format(UNITS.path(module))
        if rank_check.is_on():
            rank_check.compare(self, f"in {name}".replace("in Calling", "calling"), groups)
        else:
            meet(groups, self.layouts()[0].device, self.topic, name, caller.override)

    def meet_to_reduce(self) -> None:
        """Before the first backward that reduces only because we ran an inner module's call."""
        if not self.has_met_to_reduce:
            layout, caller = self.layouts()[0], f"A backward through a layer of {self.path}"
            advice = " For an input's gradient on one rank, use torch.autograd.grad."
            meet(layout.groups, layout.device, f"reduce/{self.topic}", caller, "calls", advice)
            self.has_met_to_reduce = True

    @contextlib.contextmanager
    def _outer_call(self, module: nn.Module, caller: Caller | None) -> Iterator[None]:
        """Pause the watch from the first of any overlapping calls to the last."""
        try:
            with self._outer_calls_lock:
                self._outer_calls += 1
                if self._outer_calls == 1:
                    self.called, self.caller = module, caller
                units = dict.fromkeys([self, *UNITS.within(module)])
                new = [unit for unit in units if unit not in self._paused_for_calls]
                self._paused_for_calls.update(units)
                pause_watching(new, refresh_for=INNER_CALL)
            yield
        finally:
            with self._outer_calls_lock:
                self._outer_calls -= 1
                if self._outer_calls == 0:
                    paused, self._paused_for_calls = self._paused_for_calls, {}
                    self.called = self.caller = None
                    resume_watching([unit for unit in paused if unit.is_idle()])

    def shown_weights(self) -> list[Any]:
        """Return what stands in each of ``weights`` now; None where the user has removed it."""
        return [
            each.holder.__dict__.get(each.name, each.holder._parameters.get(each.name))
            for each in self.weights()
        ]

    def owns_weights_of(self, module: nn.Module) -> bool:
        inside = {id(each) for each in UNITS.plain(module)}
        weights = [each for each in self.weights() if id(each.holder) in inside]
        return bool(weights) and all(map(self.still_owns, weights))

    @abc.abstractmethod
    def still_owns(self, weight: Weight) -> bool:
        """False once the user has put an unsharded parameter in its place."""

    @abc.abstractmethod
    def is_in_forward(self) -> bool: ...

    def needs_no_help(self) -> bool:
        """Whether a call of any module inside can run just as it is."""
        return self.is_in_forward() or self.is_switched_off

    def has_flat_shards(self) -> bool:
        """Whether its parameters are plain tensors that hold only this rank's piece."""
        return False

    @abc.abstractmethod
    def is_idle(self) -> bool: ...

    @abc.abstractmethod
    def settle(self) -> None:
        """Make the tree's units idle if its backward raised, and so was never finalised."""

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
    def shows_whole_weights(self) -> bool:
        """Whether its modules could compute with their attributes now, on stock torch too."""

    @abc.abstractmethod
    def kept_meanwhile(self) -> contextlib.AbstractContextManager[None]:
        """Keep the weights once they are gathered, and then free them if the setting says so."""

    def prepare_backward_of(self, output: Any) -> Any:
        """For what was computed with the weights while ``kept_meanwhile``, outside any call."""
        return output

    @abc.abstractmethod
    def keep_weights_as_a_root(self) -> None:
        """Have a unit under a stand-in stay gathered after its forward, as it did without."""

    @abc.abstractmethod
    def run_inner(self, module: nn.Module, work: Work, tensors: list[Any]) -> Any:
        """Do ``work``, a call of ``module``, as if from within the unit's forward."""

    @abc.abstractmethod
    def editing(self, caller: str, override: str) -> contextlib.AbstractContextManager[Any]:
        """Show the weights in full precision and in their own shapes, and keep what is written."""

    @abc.abstractmethod
    def gather_full_params(self) -> list[torch.Tensor]:
        """Return each of ``sharded_weights`` as a new plain tensor. Every rank must call this."""

    @abc.abstractmethod
    def switched_off(self) -> contextlib.AbstractContextManager[None]:
        """Keep FSDP from casting, gathering or freeing, and from replacing the modules' weights."""

    @abc.abstractmethod
    def start_copy(self, memo: Memo) -> UnitCopy: ...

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
