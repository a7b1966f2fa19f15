"""The interface through which features use a unit, whether it is of FSDP1 or of FSDP2.

[Note: Root and entry unit]
Stock FSDP gives the first unit that is touched two jobs. Here the *root*, the outermost unit in
the module tree, shares its streams and prefetch order with the units below. The *entry unit*, the
outermost unit of one forward, prepares that pass: it waits for the optimizer's writes and casts
the inputs.

[Note: Adoption]
A nested unit that is touched first initialises the units below it, without becoming a root. When
an enclosing unit initialises, it *adopts* them all: they keep their storage, and take its streams
and its ``Tree``.
"""

from __future__ import annotations

import abc
import contextlib
import enum
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import nn

_by_parameter: weakref.WeakValueDictionary[int, ShardedWeight] = weakref.WeakValueDictionary()

Memo = dict[Any, Any]
"""``copy.deepcopy``'s table of what it has copied, by id."""
U = TypeVar("U", bound="Unit")
"""The class of the units."""
Body = Callable[[list[object]], object]
"""A call of a module or method. It takes the arguments that hold tensors, once FSDP has moved and
cast them; the other arguments are bound already."""


class Role(enum.Enum):
    """How a unit behaves in a forward that begins in it.

    Dropping the enclosing unit does not change the role, although torch then takes the unit for a
    root. Each rank's garbage collector does that at its own time, and the collectives must agree.
    """

    ROOT = enum.auto()
    """It runs as on stock torch: no unit encloses it, or none did when it was initialised."""
    PART = enum.auto()
    """The enclosing unit has not initialised it yet. It stays unsharded, as a root does."""
    ADOPTED = enum.auto()
    """An enclosing unit has initialised it. It reshards as in that unit's forward."""


class Unit(abc.ABC):
    """One FullyShardedDataParallel instance, or one call of fully_shard."""

    has_dtensors: ClassVar[bool]
    """Whether the sharded parameters are DTensors: True for FSDP2, False for FSDP1."""
    calls: Calls
    """Runs a method or an inner module as if from within the unit's forward."""

    def __init__(self, modules: tuple[nn.Module, ...]) -> None:
        self.modules = modules
        """The FSDP1 wrapper, or the modules that were passed to fully_shard."""
        self.tree: Tree[Unit] = Tree()
        """What it shares with the units that were initialised together with it."""
        self.number = ""
        """Tells apart units of one module class: "2" for the second that was built, and "2.1" for
        the first deep copy of that."""
        self.unit_ref = UnitRef(self)
        self.weights: Sequence[ShardedWeight] = []
        """The weights that the unit owns. A tied weight is listed once."""
        self.role = Role.ROOT
        self.is_hidden_root = False
        """Whether this is the hidden root that make_root puts above ``module.model``."""
        self.is_unsharded_by_user = False
        """Whether the user unsharded the unit, by a summon or ``unshard()``. Torch's rules for
        edits then apply."""
        self.versions: Any = None
        """The ``Versions`` of features/kept.py, while the unit is kept."""
        self.is_a_copy = False
        """Whether ``copy.deepcopy`` made it."""
        self.is_summoned_as_plain = False
        """True inside our ``summon_full_params``, where the unit's modules run as plain ones."""
        self.first_node = 0
        """The sequence number of the first autograd node of the unit's latest forward."""

    # Its place in the model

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

    def shared_settings(self) -> dict[str, Any]:
        """Return the settings in which all units under one root must agree."""
        return {}

    # Its shards

    @abc.abstractmethod
    def param_infos(self) -> list[ParamInfo]:
        """Return every attribute through which a module uses one of ``weights``."""

    @abc.abstractmethod
    def sharded_params(self) -> list[torch.Tensor]:
        """Return the sharded parameters, as an optimizer holds them."""

    @abc.abstractmethod
    def data_parallel(self) -> list[DataParallel]:
        """Return the unit's data-parallel ranks; an empty list if FSDP2 found no parameter."""

    def has_flat_shards(self) -> bool:
        """Return whether the shards are plain 1-D tensors with only this rank's elements."""
        return False

    @abc.abstractmethod
    def still_owns(self, info: ParamInfo) -> bool:
        """Return False once the user has set that attribute to a parameter of their own."""

    def params_on_modules(self) -> list[Any]:
        """Return the value of each of ``param_infos()``; None where the user has removed it."""
        return [
            info.module.__dict__.get(info.name, info.module._parameters.get(info.name))
            for info in self.param_infos()
        ]

    # Its forward and backward

    @abc.abstractmethod
    def is_idle(self) -> bool:
        """Return whether torch's training state for it is ``IDLE``."""

    @abc.abstractmethod
    def is_in_forward(self) -> bool:
        """Return whether the unit's weights are in place for a forward that has not returned."""

    @abc.abstractmethod
    def count_finished_forwards(self) -> int:
        """Return the length of torch's post-forward order, by which a backward prefetches."""

    @abc.abstractmethod
    def forget_finished_forwards(self, keep: int) -> None:
        """Cut torch's post-forward order back to its first ``keep`` entries."""

    @abc.abstractmethod
    def has_resharded_since(self, finished: int) -> bool:
        """Return whether any unit from index ``finished`` of the post-forward order is sharded."""

    @abc.abstractmethod
    def has_weights_for_backward(self) -> bool:
        """Return whether the weights that the forward saved for backward are still in memory."""

    @abc.abstractmethod
    def prepare_backward(self) -> None:
        """Run FSDP's pre-backward hook, which unshards the unit, unless it has already run."""

    def has_post_backward_hook(self) -> bool:
        """Return whether a forward has left a post-backward hook on the unit's parameter."""
        return False

    @abc.abstractmethod
    def cancel_backward(self) -> None:
        """Undo what a forward set up for a backward that will not come."""

    @abc.abstractmethod
    def recover(self) -> None:
        """If the tree's last backward raised, drop its gradients and make the units idle."""

    # Its unsharded parameters

    @abc.abstractmethod
    def filter_kept(self: U, units: list[U]) -> list[U]:
        """Return the ``units`` that hold unsharded parameters. All must be of this unit's API."""

    @abc.abstractmethod
    def needs_unshard(self) -> bool:
        """Return whether the next forward will all-gather."""

    def is_prefetched(self) -> bool:
        """Return whether another unit's prefetch has pointed the shards at unsharded memory."""
        return False

    @abc.abstractmethod
    def unsharded_params(self) -> list[torch.Tensor | None]:
        """Return the unsharded parameter for each of ``weights``, if it has one."""

    @abc.abstractmethod
    def reshard(self) -> None:
        """Reshard the unit, unless a pass is using it. This never communicates."""

    def reshard_a_copy(self) -> None:  # noqa: B027
        """After inference, have a deep copy's ``parameters()`` yield shards again, for an EMA."""

    @abc.abstractmethod
    def announce_reshard(self) -> None:
        """Have ``before_reshard`` called just before the unsharded memory is next freed."""

    def before_reshard(self) -> None:
        versions, self.versions = self.versions, None
        if versions is not None:
            versions.end()

    def write_back(self) -> None:
        """Carry edits of the unsharded parameters to the shards, which are about to be read."""
        if self.versions is not None:
            self.versions.write_back()

    def after_writing_a_shard(self) -> None:  # noqa: B027
        """Have an all-gather later in the running pass wait for that write."""

    @abc.abstractmethod
    def count_shard_edits(self) -> list[object]:
        """Return, for each of ``weights``, what changes as its shard is edited, and in no pass."""

    def count_shard_edits_between_passes(self) -> list[object]:
        """As ``count_shard_edits``, for the edits that look like what FSDP does in a pass."""
        return []

    @abc.abstractmethod
    def count_edits(self) -> list[object]:
        """Return, for each of ``weights``, what changes with its unsharded parameter."""

    # Its weights in full precision

    @abc.abstractmethod
    def all_gather(self) -> list[torch.Tensor]:
        """Return each of ``weights`` as a new plain tensor. Every rank must call this."""

    @abc.abstractmethod
    def bypassing_fsdp(self) -> contextlib.AbstractContextManager[None]:
        """Keep FSDP from casting, unsharding or resharding, and from replacing the weights."""

    def saving_on_every_rank(self, full_on_each: bool) -> contextlib.AbstractContextManager[None]:
        """Promise that all ranks are in the same state-dict call, so the unit may all-gather.

        With ``full_on_each``, every rank gets the full state even if ``rank0_only`` is set.
        """
        return contextlib.nullcontext()

    @abc.abstractmethod
    def start_copy(self, memo: Memo) -> UnitCopy:
        """Begin a deep copy of the unit, which ``UnitCopy.finish`` completes."""

    # Its gradients

    @abc.abstractmethod
    def local_gradients(self, positions: list[int]) -> Iterator[LocalGradient]:
        """Yield the local gradient shards of the weights at ``positions`` in ``weights``.

        Raise ``NotReduced`` if no_sync has left them unreduced.
        """

    def may_have_gradients_elsewhere(self) -> bool:
        """Return whether an optimizer step may change other ranks' shards but not this rank's.

        All ranks give the same answer.
        """
        return False

    def has_unreduced_gradients(self) -> bool:
        """Return whether a backward that FSDP missed left gradients on unsharded parameters."""
        return False

    @abc.abstractmethod
    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Keep the gradients of this unit, and of those below it, local."""


class Tree(Generic[U]):
    """The state that is shared by the units that were initialised together.

    It holds them strongly only while a pass runs, so that a child never keeps its root alive.
    """

    def __init__(self, members: list[U] | None = None) -> None:
        self.units = None if members is None else weakref.WeakSet(members)
        """The tree's units; None until they are initialised. One attached later does not join."""
        self.running_pass: Any = None
        """The running ``ForwardPass`` of core/entry.py, or None."""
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
    def adopting(cls, units: Sequence[Unit]) -> Tree[Unit]:
        """Make one tree of ``units``, which takes over what their former trees had left to do."""
        tree = Tree(list(units))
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


class Calls(abc.ABC):
    """Runs inner calls for a unit, as ``unit.calls``.

    Each ``run_*`` method calls ``body(tensors)`` and returns its output.
    """

    entry_override: ClassVar[str]
    """The name of the override that lets a pass start anywhere but in the root's forward."""
    torch_registers_methods: ClassVar[bool]
    """Whether stock torch has ``register_fsdp_forward_method`` for this API."""

    def __init__(self) -> None:
        self.output_hooks: list[Callable[[object], object]] = []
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
    def run_as_forward(self, body: Body, tensors: list[object]) -> object:
        """Run ``body`` with everything that FSDP does before and after the unit's forward."""

    @abc.abstractmethod
    def run_inner(self, module: nn.Module, body: Body, tensors: list[object]) -> object:
        """As ``run_as_forward``, for a call of ``module``: cast nothing, and prefetch nothing."""

    @abc.abstractmethod
    def run_as_on_stock(self, body: Body, tensors: list[object]) -> object:
        """Run ``body`` on the whole weights as they are, and see to its backward."""

    @abc.abstractmethod
    def make_hidden_root(self, model: nn.Module, tops: list[nn.Module]) -> HiddenRoot:
        """Make a hidden root of this API for ``model``, whose outermost units are ``tops``."""

    @abc.abstractmethod
    def staying_unsharded(self) -> contextlib.AbstractContextManager[None]:
        """Put off resharding, over any number of calls, until this context ends."""


class Scope(Protocol):
    """A method that keeps its unit unsharded from its first inner call until it returns."""

    def meet_once(self, process_groups: list[dist.ProcessGroup]) -> None: ...


class ShardedWeight(abc.ABC):
    """One weight of a unit. Its local shard is the elements of it that this rank holds."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        with torch.inference_mode(False):
            self.shard_edits = torch.empty(0, device="cpu")
            self.unsharded_edits = torch.empty(0, device="cpu")
        """Empty tensors whose version counters count the edits that the parameters' own miss."""
        self.data_aliases: weakref.WeakValueDictionary[int, torch.Tensor] | None = None
        """What ``parameter.data`` has returned, where FSDP1 would write over such a backup."""
        self.hooks_from_before_sharding: list[Sized] = []
        """The tables of gradient hooks that the parameter had before FSDP replaced it."""

    def register(self, tensor: torch.Tensor) -> None:
        """Let ``weight_of`` or ``weight_behind`` find this weight from one of its parameters."""
        _by_parameter[id(tensor)] = self

    @property
    @abc.abstractmethod
    def parameter(self) -> torch.Tensor:
        """What an optimizer holds: the shard, or a flat parameter that includes it."""

    @property
    def shard(self) -> torch.Tensor | None:
        """``parameter``, or None if that is a flat parameter, which may hold other weights too."""
        return self.parameter

    @property
    @abc.abstractmethod
    def shape(self) -> torch.Size:
        """The shape of the full weight."""

    @abc.abstractmethod
    def local_shard(self) -> torch.Tensor:
        """Return the local shard in full precision. Writing to it changes no version counter."""

    @abc.abstractmethod
    def local_shard_in_unsharded(self) -> torch.Tensor | None:
        """Return a view of the local shard's elements within the unsharded parameter.

        Return None if the weight is resharded, or its unsharded parameter is laid out otherwise.
        """

    @abc.abstractmethod
    def cut(self, full: torch.Tensor) -> torch.Tensor:
        """Return the local shard's elements of ``full``, a tensor of the full weight's shape."""

    @abc.abstractmethod
    def load(self, full: torch.Tensor) -> None:
        """Write this rank's elements of the plain tensor ``full`` to the local shard.

        This never communicates.
        """

    @property
    def unsharded(self) -> torch.Tensor | None:
        """The unsharded parameter, if the unit has one that outlives its passes."""
        return None

    def was_converted(self) -> bool:
        """Return whether the user has given the unsharded parameter another shape or dtype."""
        return False

    @abc.abstractmethod
    def take_assignment(self) -> bool:
        """After ``unsharded.data = value``, move the value to what the next all-gather fills.

        Return False if torch has dropped the value. The parameter then has its old one again.
        """


def weight_behind(unsharded: torch.Tensor) -> ShardedWeight | None:
    """Return the weight whose unsharded parameter this is, or None for any other tensor."""
    if (weight := _by_parameter.get(id(unsharded))) is not None:
        return weight if weight.unsharded is unsharded else None
    # FSDP1's are views of the flat parameter.
    weight = None if unsharded._base is None else _by_parameter.get(id(unsharded._base))
    views = [] if weight is None else zip(weight.unit.weights, weight.unit.unsharded_params())
    return next((weight for weight, view in views if view is unsharded), None)


def weight_of(parameter: torch.Tensor) -> ShardedWeight | None:
    """Return the weight whose sharded parameter this is, or None for any other tensor."""
    weight = _by_parameter.get(id(parameter))
    return weight if weight is not None and weight.parameter is parameter else None


def weights_among(params: list[torch.Tensor]) -> dict[Unit, list[ShardedWeight]]:
    """Return the weights whose sharded parameters are in ``params``, by unit."""
    found: dict[Unit, list[ShardedWeight]] = {}
    for weight in map(weight_of, params):
        if weight is not None:
            found.setdefault(weight.unit, []).append(weight)
    return found


class UnitRef:
    """A strong reference by which the modules inside a unit keep it alive.

    The user may hold only an inner module, although its shards belong to the FSDP1 wrapper.
    """

    def __init__(self, unit: Unit) -> None:
        self.unit: Unit | None = unit
        """None once the user has dropped the unit and made one of its children the root."""


class DataParallel(NamedTuple):
    """A unit's data-parallel ranks. Reducing over each process group in turn reaches them all."""

    process_groups: tuple[dist.ProcessGroup, ...]
    """The process group for sharding and then, under hybrid sharding, that for replication."""
    device: torch.device
    """The device on which the unit computes."""


class ParamInfo(NamedTuple):
    """One attribute of one module that is a parameter of the unit."""

    module: nn.Module
    name: str
    position: int
    """The weight's index in ``Unit.weights``. Tied weights have the same index."""


class LocalGradient(NamedTuple):
    """This rank's local shard of one gradient."""

    parameter: torch.Tensor
    gradient: torch.Tensor | None
    sharded_over: tuple[dist.ProcessGroup, ...] | None
    """The process groups whose ranks hold the other shards; None if it is not sharded."""


class NotReduced(Exception):
    """A gradient is still unsharded and unreduced, because of no_sync."""


class UnitCopy(abc.ABC):
    """A deep copy of one unit that is in progress.

    Its constructor enters replacements for the unit's weights and FSDP's objects in the memo.
    """

    attributes_to_leave_out: tuple[str, ...] = ()
    """The attributes of the unit's modules that must not be copied."""

    @abc.abstractmethod
    def finish(self, number: str) -> Unit:
        """Make a unit of the copied modules, and give it ``number`` as its ``Unit.number``.

        Call this once the modules' attributes have been copied.
        """

    def link_to_other_copies(self) -> bool:
        """Point references to other units, such as FSDP2's prefetch lists, at their copies.

        Return whether all have been copied. If not, call this again when more units have been.
        """
        return True


class HiddenRoot(abc.ABC):
    """The unit, with no weights of its own, that make_root puts above a plain module's units."""

    unit: Unit

    @abc.abstractmethod
    def run(self, forward: Callable[[], object]) -> object:
        """Call ``forward``, the model's own, as this root's forward, and return its output."""

    @abc.abstractmethod
    def initialise(self) -> None:
        """Run FSDP's lazy initialisation, which adopts the model's units, unless it has run."""

    @abc.abstractmethod
    def before_top_unit(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """A forward pre-hook that prepares an outermost unit's inputs as a root does its own.

        It returns the new ``(args, kwargs)``, or None to leave them as they are.
        """

    @abc.abstractmethod
    def join_backward(self) -> None:
        """Have the running backward reduce what the units accumulated, even if it reaches none."""


class HiddenRootModule(nn.Module):
    """The module that a hidden root wraps. Its child ``model`` is the user's model.

    Under FSDP1 it gets that child only after it is wrapped, so that nothing is sharded.
    """
