"""The ``Unit`` interface on a FullyShardedDataParallel instance."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils, _traversal_utils, _unshard_param_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState

from ..core.meeting import meet
from ..core.passes import Footprint, Role, pause_watching, resume_watching
from ..core.registry import UNITS
from ..core.tensors import (
    get_data,
    in_backward,
    is_alias_of,
    is_dtensor,
    set_data,
    shares_memory,
    split_off_tensors,
    tensors_in,
)
from ..core.unit import (
    GradientPiece,
    Layout,
    Memo,
    NotReduced,
    StandIn,
    Unit,
    UnitCopy,
    Weight,
    Work,
)
from ..core.weights import count_holders
from ..patching.patcher import lend
from . import full_params
from .assignment import keeping_assignments
from .deepcopy import Fsdp1Copy
from .handles import (
    HOOK_STATE,
    handles_of,
    is_gathered,
    leaves_out_a_rank,
    must_gather,
    reshards_after_forward,
    storage_is_current,
)
from .pre_backward import Fsdp1Backward
from .stand_in import Fsdp1StandIn
from .weights import sharded_weights

# Read through __dict__, because FSDP forwards unknown attributes to the module that it wraps.
UNIT = "_overrides_unit"


class Fsdp1Unit(Unit):
    entry_override = "fsdp1_entry"
    torch_registers_methods = False
    has_dtensor_shards = False
    backward: Fsdp1Backward

    def __init__(self, fsdp: Any) -> None:
        super().__init__((fsdp,))
        self.fsdp, fsdp.__dict__[UNIT] = fsdp, self
        self.sharded_weights = sharded_weights(self, fsdp._handle)
        self.backward = Fsdp1Backward(self)
        self.received: Any = None
        """The running forward's ``(args, kwargs)`` from FSDP, if it is to be checked."""
        self.has_been_entry = False
        self.runs_in_part = False
        """Whether the running forward is only that of a module inside it."""
        self.meeting_hook: Any = None
        """On the flat parameter, from an inner module's call until the next whole forward."""
        self.was_named_root = False
        """By ``check_is_root()``."""
        self.is_saved_on_every_rank = False
        self.entry_dtypes: set[tuple[torch.dtype, ...]] = set()
        """Input dtypes of the direct calls that activation checkpointing may repeat."""
        self.spent_dtypes: set[tuple[torch.dtype, ...]] = set()
        """Those, after a backward: reentrant checkpointing runs one for each call."""
        self.checked_at = self.listed_at = -1
        """The registry's epoch when the storage was last checked, and the subtree last listed."""
        self._subtree: list[Fsdp1Unit] = []

    @property
    def module(self) -> Any:
        return self.fsdp._modules["_fsdp_wrapped_module"]

    def subtree(self) -> list[Fsdp1Unit]:
        """Also keeps torch's own lists of these units current."""
        if self.listed_at != UNITS.epoch:
            self.listed_at = UNITS.epoch
            below = [vars(each).get(UNIT) for each in _traversal_utils._get_fsdp_states(self.fsdp)]
            self._subtree = [each for each in below if each and self.takes_in(each)]
            self.fsdp._all_fsdp_states = [each.fsdp for each in self._subtree]
            self.fsdp._all_handles = handles_of(self._subtree)
        return self._subtree

    def takes_in(self, inner: Fsdp1Unit) -> bool:
        """Whether ``inner`` was in place when this unit initialised, or it has yet to."""
        members = self.tree.members
        return inner is self or self.fsdp._is_root is None or members is None or inner in members

    def take_role(self, role: Role, is_initialised: bool = True) -> None:
        self.role = role
        self.fsdp._is_root = not role.is_nested if is_initialised else None

    def acting_as_root(self, over: list[Fsdp1Unit] | None = None) -> Any:
        """Let torch's root-only code run on this unit, over these units (default: its subtree)."""
        subtree = self.subtree()
        units = subtree if over is None else over
        return lend(
            self.fsdp,
            why="torch does a root's duties only where it finds a root, for the units it lists",
            _is_root=True,
            _all_fsdp_states=[each.fsdp for each in units],
            _all_handles=handles_of(units),
        )

    def root_duties(self, args: Any, kwargs: Any, over: list[Fsdp1Unit] | None = None) -> Any:
        """Wait for the optimizer's writes, cast buffers, and return the inputs moved and cast."""
        tensors, merge = split_off_tensors(args, kwargs)
        left_alone = set(map(id, self.containers_to_leave_alone(tensors)))
        given = [None if id(each) in left_alone else each for each in tensors]
        with self.acting_as_root(over):
            prepared: Any = _runtime_utils._root_pre_forward(self.fsdp, self.fsdp, (given,), {})
        return merge([old if new is None else new for old, new in zip(tensors, prepared[0][0])])

    def containers_to_leave_alone(self, arguments: list[Any]) -> list[Any]:
        """A cast would round what a dict or a list holds, such as a running total.

        A caller that passes low-precision inputs knows that stock torch casts nothing here.
        """
        dtype = self.fsdp.mixed_precision.param_dtype
        if dtype is None or self.role.leads or self.is_in_outer_call:
            return []

        def dtypes(value: Any) -> set[torch.dtype]:
            return {each.dtype for each in tensors_in(value) if each.is_floating_point()}

        plain = dtypes([each for each in arguments if torch.is_tensor(each)])
        if dtype not in dtypes(arguments) or plain - {dtype}:
            return []
        return [
            each for each in arguments if isinstance(each, (dict, list)) and dtypes(each) - {dtype}
        ]

    def note_entry_dtypes(self, inputs: Any) -> None:
        """Have a recomputation of this direct call cast its inputs."""
        tensors = tensors_in(inputs)
        # Reentrant checkpointing runs its first forward with gradients off.
        if torch.is_grad_enabled() or any(tensor.requires_grad for tensor in tensors):
            self.entry_dtypes.add(tuple(tensor.dtype for tensor in tensors))

    def gather_streams(self) -> tuple[Any, Any]:
        return self.fsdp._pre_unshard_stream, self.fsdp._unshard_stream

    def weights(self) -> list[Weight]:
        if self.fsdp._handle is None:
            return []
        flat_param = self.fsdp._handle.flat_param
        weights = [
            Weight(info.module, info.param_name, at)
            for at, info in enumerate(flat_param._param_infos)
        ]
        positions = {(id(each.holder), each.name): each.position for each in weights}
        return weights + [
            Weight(
                info.module, info.param_name, positions[id(info.prim_module), info.prim_param_name]
            )
            for info in flat_param._shared_param_infos
        ]

    def parameters(self) -> list[torch.Tensor]:
        return [
            param
            for each in handles_of([self])
            for param in each.flat_param._params or [each.flat_param]
        ]

    def layouts(self) -> list[Layout]:
        groups = (self.fsdp.process_group, self.fsdp.__dict__.get("_inter_node_pg"))
        return [Layout(tuple(filter(None, groups)), self.fsdp.compute_device)]

    def shared_settings(self) -> dict[str, Any]:
        names = _runtime_utils.HOMOGENEOUS_ATTR_NAMES
        return {name.lstrip("_"): getattr(self.fsdp, name) for name in names}

    def still_owns(self, weight: Weight) -> bool:
        holder, name = weight.holder, weight.name
        current = holder.__dict__.get(name, holder._parameters.get(name))
        if current is None or self.is_summoned() or is_dtensor(current):
            return True
        if isinstance(current, nn.Parameter):
            return hasattr(current, "_fsdp_flattened")
        is_freed = torch._C._has_storage(current) and not current.untyped_storage().size()
        return is_freed or current._base is self.fsdp._handle.flat_param

    def is_in_forward(self) -> bool:
        handle = self.fsdp._handle  # None while inference runs inside a summon
        return handle is None or handle._training_state is HandleTrainingState.FORWARD

    def needs_no_help(self) -> bool:
        if self.is_in_forward() or self.is_switched_off:
            return True
        return self.is_summoned() and len(self.subtree()) == 1

    def is_idle(self) -> bool:
        return self.fsdp.training_state is TrainingState.IDLE

    def has_flat_shards(self) -> bool:
        return any(handle.uses_sharded_strategy for handle in handles_of([self]))

    def is_summoned(self) -> bool:
        summoned = HandleTrainingState.SUMMON_FULL_PARAMS
        return self.fsdp.training_state is TrainingState.SUMMON_FULL_PARAMS or any(
            handle._training_state is summoned for handle in handles_of([self])
        )

    def groups_to_gather_on(self, module: nn.Module) -> list[Any]:
        self.settle()
        if not self.is_idle() or self.is_summoned() or in_backward():
            return []
        # On stock the call raises before it reaches the inner units, so their gathers count too.
        gathers = must_gather(self.fsdp._handle) or any(
            reshards_after_forward(each) and must_gather(each) for each in _handles_in(module)
        )
        return [self.fsdp.process_group] if gathers else []

    def run_as_forward(self, work: Work, tensors: list[Any]) -> Any:
        self.settle()
        if self.fsdp.training_state is TrainingState.FORWARD_BACKWARD and not in_backward():
            return work(tensors)  # called from the unit's own forward
        if self.is_summoned() and len(self.subtree()) == 1:
            return work(tensors)  # every weight is in place, in full precision
        if not self.is_idle() or self.is_summoned() or in_backward() or self.stands_in:
            return self._through_forward(work, tensors)
        _runtime_utils._lazy_init(self.fsdp, self.fsdp)
        footprint = Footprint(self)
        try:
            return self._through_forward(work, tensors)
        finally:
            if not torch.is_grad_enabled():
                footprint.erase()

    def run_gathered(self, work: Work, tensors: list[Any]) -> Any:
        return self._run_in_part(work, tensors)

    def shows_whole_weights(self) -> bool:
        handle = self.fsdp._handle
        if handle is None or self.is_summoned():
            return True
        if not handle.uses_sharded_strategy:
            return handle._use_orig_params or self.has_been_entry
        return is_gathered(handle) and (
            not handle._use_orig_params or handle._skipped_use_sharded_views
        )

    @contextlib.contextmanager
    def kept_meanwhile(self) -> Iterator[None]:
        try:
            with lend(self, why="a method calls it many times", keeps_as_a_root=True):
                yield
        finally:
            keeps = self.role.leads or self.keeps_as_a_root
            if not keeps and any(map(reshards_after_forward, handles_of([self]))):
                pause_watching([self])
                self.release()
                resume_watching([self])

    def keep_weights_as_a_root(self) -> None:
        self.keeps_as_a_root = True

    def run_inner(self, module: nn.Module, work: Work, tensors: list[Any]) -> Any:
        if self._works_as_it_is(module, tensors):
            if self.role.is_nested and not self.is_summoned():
                self.note_entry_dtypes(tensors)  # with gradients, it will run as a forward
            return work(tensors)
        if module is self.module:
            return self.run_as_forward(work, tensors)
        if torch.is_grad_enabled() and self.shows_whole_weights() and not _handles_in(module):
            self._meet_if_a_gradient_comes()  # on stock torch, one rank could do this alone
        return self._run_in_part(work, tensors)

    def _meet_if_a_gradient_comes(self) -> None:
        handle, unit = self.fsdp._handle, weakref.ref(self)
        if (
            self.has_met_to_reduce
            or self.meeting_hook
            or not (handle and handle.flat_param.requires_grad)
        ):
            return

        @torch.utils.hooks.unserializable_hook
        def meet_first(_gradient: torch.Tensor) -> None:
            if (alive := unit()) is not None and alive.fsdp._sync_gradients:
                alive.meet_to_reduce()

        self.meeting_hook = handle.flat_param.register_hook(meet_first)

    def _run_in_part(self, work: Work, tensors: list[Any]) -> Any:
        with lend(self.fsdp, why="the next unit may not run", forward_prefetch=False):
            with lend(self, why="it must not set the order of prefetching", runs_in_part=True):
                return self.run_as_forward(work, tensors)

    def _works_as_it_is(self, module: nn.Module, tensors: list[Any]) -> bool:
        handle = self.fsdp._handle
        if not torch.is_grad_enabled() and self._has_usable_views(module, tensors):
            return True  # this changes no state, so threads may do it at once
        is_whole = self.is_summoned() or (
            handle is not None
            and handle._use_orig_params
            and not (handle.uses_sharded_strategy or torch.is_grad_enabled())
        )
        # Whole weights are in full precision, which a low-precision unit's output would not fit.
        return is_whole and (
            torch.is_autocast_enabled()
            or torch.is_autocast_cpu_enabled()
            or not any(each._uses_param_mixed_precision for each in _handles_in(module))
        )

    def _has_usable_views(self, module: nn.Module, tensors: list[Any]) -> bool:
        """Whether a forward has left views that these inputs fit, of all that ``module`` needs."""
        handle = self.fsdp._handle
        if self.is_summoned() or not self.shows_whole_weights() or _handles_in(module):
            return False
        if handle is None or handle._force_full_precision or handle._prefetched:
            return False
        if not handle.uses_sharded_strategy:  # its low-precision copy is freed after a forward
            if (
                handle._uses_param_mixed_precision
                or handle._offload_params
                or not storage_is_current(handle)
            ):
                return False
        elif not any(each is not None for each in self.shown_copies()):
            return False
        return all(
            each.device == handle.device
            and (each.dtype == handle._fwd_bwd_param_dtype or not each.is_floating_point())
            for each in tensors_in(tensors)
        )

    def _through_forward(self, work: Work, tensors: list[Any]) -> Any:
        grad_enabled = torch.is_grad_enabled()
        is_summoned = self.is_summoned()
        with contextlib.ExitStack() as stack:

            def in_place_of_the_module(prepared: list[Any]) -> Any:
                stack.close()
                with torch.set_grad_enabled(grad_enabled):
                    return work(prepared)

            detour = _Detour(self.module, in_place_of_the_module)
            why = "FSDP.forward gathers around a call of this attribute, and nothing else"
            stack.enter_context(lend(self.fsdp, why=why, _fsdp_wrapped_module=detour))
            # generate() turns gradients off only inside, too late to keep the weights summoned.
            with torch.set_grad_enabled(grad_enabled and not is_summoned):
                return FSDP.forward(self.fsdp, tensors)

    def meet_to_summon(self, caller: str, override: str) -> None:
        handle = self.fsdp._handle
        # Under mixed precision a summon needs the full-precision weights, which are never kept.
        if must_gather(handle) or (
            handle.uses_sharded_strategy and handle._uses_param_mixed_precision
        ):
            meet([self.fsdp.process_group], self.fsdp.compute_device, self.topic, caller, override)

    def summoned(
        self,
        writeback: bool,
        rank0_only: bool = False,
        offload_to_cpu: bool = False,
        with_grads: bool = False,
    ) -> contextlib.AbstractContextManager[None]:
        """Summon this unit's own weights. Initialising it would reach every unit below it."""
        if not storage_is_current(self.fsdp._handle):
            self.fsdp._handle.init_flat_param_attributes()
        return _unshard_param_utils._unshard_fsdp_state_params(
            self.fsdp, self.fsdp, writeback, rank0_only, offload_to_cpu, with_grads
        )

    @contextlib.contextmanager
    def editing(self, caller: str, override: str) -> Iterator[None]:
        self.meet_to_summon(caller, override)
        with self.summoned(writeback=True), keeping_assignments(self, even_if_converted=True):
            yield

    def gather_full_params(self) -> list[torch.Tensor]:
        return full_params.gather(self)

    def switched_off(self) -> contextlib.AbstractContextManager[None]:
        return full_params.switched_off(self.fsdp)

    def start_copy(self, memo: Memo) -> UnitCopy:
        return Fsdp1Copy(self, memo)

    def make_idle(self, free: bool = True) -> None:
        """Point the unit's parameters at its shard. Never communicates."""
        self.fsdp.training_state = TrainingState.IDLE
        if (handle := self.fsdp._handle) is not None:
            handle._training_state = HandleTrainingState.IDLE
            free = free and handle.uses_sharded_strategy and not handle.needs_unshard()
            _runtime_utils._reshard(self.fsdp, handle, free)

    def keeping_copies(self, units: list[Any]) -> list[Any]:
        # No call for each unit, since this runs after every forward.
        return [
            unit
            for unit in units
            if (handle := unit.fsdp._handle) is not None
            and (copy := handle.flat_param.__dict__.get("_full_param_padded")) is not None
            and copy.untyped_storage().size() > 0
            and not unit.is_gathered_on_request
        ]

    def must_gather(self) -> bool:
        return must_gather(self.fsdp._handle)

    def shown_copies(self) -> list[torch.Tensor | None]:
        if (handle := self.fsdp._handle) is None:
            return []
        flat_param, shows_views = handle.flat_param, not handle._use_orig_params
        if not (shows_views or handle._skipped_use_sharded_views) or not is_gathered(handle):
            return []
        views = flat_param._tensors or [
            info.module.__dict__.get(info.param_name) for info in flat_param._param_infos
        ]
        # The user may have put a tensor of their own in a view's place.
        copy = flat_param._full_param_padded
        return [
            each if isinstance(each, torch.Tensor) and is_alias_of(each, copy) else None
            for each in views
        ]

    def shows_shards(self) -> bool:
        handle = self.fsdp._handle
        is_idle = handle is not None and handle._training_state is HandleTrainingState.IDLE
        return is_idle and not handle._prefetched

    def has_aliased_shards(self) -> bool:
        if self.fsdp._handle is None:  # while inference runs inside a summon
            return False
        flat_param = self.fsdp._handle.flat_param
        shard = flat_param._local_shard
        own = (shard, flat_param, *self.parameters(), *(flat_param._shared_params or ()))
        return count_holders(shard) > len({id(each) for each in own if is_alias_of(each, shard)})

    def has_gradients_elsewhere_only(self) -> bool:
        trainable = [param for param in self.parameters() if param.requires_grad]
        return self.has_unclipped_gradients and not any(param.numel() for param in trainable)

    def may_have_gradients_elsewhere(self) -> bool:
        handle = self.fsdp._handle
        # A rank whose trainable pieces are all empty cannot tell whether there are gradients.
        return handle._use_orig_params and (
            handle.flat_param.grad is not None or leaves_out_a_rank(handle)
        )

    def release(self) -> None:
        handle = self.fsdp._handle
        if handle and is_gathered(handle) and self.fsdp.training_state is TrainingState.IDLE:
            shard = handle.flat_param._local_shard
            assigned = [
                (param, get_data(param))
                for param in self.parameters()
                if param.numel() and not shares_memory(param, shard)
            ]
            self.make_idle()
            for param, data in assigned:  # `p.data = new`, which the next gather takes in
                set_data(param, data)

    def settle(self) -> None:
        """Make the tree's units idle if its backward raised, and so was never finalised."""
        tree = self.tree
        if not tree.in_backward or in_backward():
            return
        tree.failed_backward = next(iter(tree.in_backward)).path
        for unit in tree.in_backward:
            unit.make_idle()
            unit.disarm()
            unit.backward.reduces_at_the_end = False
            for flat_param in (handle.flat_param for handle in handles_of([unit])):
                flat_param.__dict__.pop("_saved_grad_shard", None)
                flat_param._post_backward_called = False
                for param in (flat_param, *unit.parameters()):
                    param.grad = None
        tree.in_backward = {}

    def gradient_pieces(self, positions: list[int]) -> Iterator[GradientPiece]:
        handle = self.fsdp._handle
        flat_param = handle.flat_param
        groups = (self.fsdp.process_group,) if handle.uses_sharded_strategy else None
        handle._reset_flat_param_grad_info_if_needed()
        flat_grad = flat_param.grad
        if flat_grad is not None and flat_grad.shape != flat_param.shape:
            raise NotReduced
        if not handle._use_orig_params and len(positions) == len(self.sharded_weights):
            yield GradientPiece(flat_param, flat_grad, groups)  # its padding is zero
            return
        for at in positions:
            info, gradient = flat_param._shard_param_infos[at], None
            if handle._use_orig_params:
                gradient = flat_param._params[at].grad
            elif flat_grad is not None and info.in_shard:
                gradient = flat_grad.narrow(0, info.offset_in_shard, info.numel_in_shard)
            yield GradientPiece(flat_param, gradient, groups)

    def no_sync(self) -> contextlib.AbstractContextManager[Any]:
        return self.fsdp.no_sync()

    @contextlib.contextmanager
    def saving_on_every_rank(self, whole_on_each: bool) -> Iterator[None]:
        config = self.fsdp._state_dict_config
        if whole_on_each and getattr(config, "rank0_only", False):
            config = dataclasses.replace(config, rank0_only=False)
        with lend(self.fsdp, why="each rank checks the keys itself", _state_dict_config=config):
            with lend(self, why="no rank is calling alone", is_saved_on_every_rank=True):
                yield

    def make_stand_in(self, model: nn.Module, top_units: list[Any]) -> StandIn:
        return Fsdp1StandIn(model, top_units)

    def count_finished_forwards(self) -> int:
        return len(self.fsdp._exec_order_data.handles_post_forward_order)

    def forget_finished_forwards(self, keep: int) -> None:
        finished = self.fsdp._exec_order_data.handles_post_forward_order
        for handle in finished[keep:]:
            if (handle._post_forward_index or 0) >= keep:
                handle._post_forward_index = None
        del finished[keep:]

    def has_freed_since(self, finished: int) -> bool:
        handles = self.fsdp._exec_order_data.handles_post_forward_order[finished:]
        return any(map(must_gather, handles))

    def is_armed(self) -> bool:
        handle = self.fsdp._handle
        return handle is not None and HOOK_STATE in handle.flat_param.__dict__

    def disarm(self) -> None:
        handle = self.fsdp._handle
        if handle is None or handle._training_state is HandleTrainingState.SUMMON_FULL_PARAMS:
            return
        self.backward.remove_post_backward_hook()
        handle._needs_pre_backward_unshard = False
        if handle._skipped_use_sharded_views and handle._training_state is HandleTrainingState.IDLE:
            self.make_idle(free=False)


class _Detour:
    """Looks like the wrapped module, but runs ``work`` when FSDP calls it."""

    def __init__(self, module: nn.Module, work: Work) -> None:
        self._module, self._work = module, work

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, tensors: list[Any]) -> Any:
        return self._work(tensors)


def units_in(module: nn.Module) -> list[Fsdp1Unit]:
    return [unit for unit in UNITS.within(module) if isinstance(unit, Fsdp1Unit)]


def _handles_in(module: nn.Module) -> list[Any]:
    return handles_of(units_in(module))


def unit_of(fsdp: Any) -> Any:
    """Return None for the states of the composable FSDP1 that torch 2.5 and earlier have."""
    return fsdp.__dict__.get(UNIT)
