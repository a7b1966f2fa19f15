"""The ``Unit`` interface on one call of fully_shard."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.utils import _apply_to_tensors

from ..core.module_hooks import do_nothing
from ..core.passes import Role
from ..core.registry import UNITS
from ..core.tensors import (
    expects_backward,
    full_tensor,
    in_backward,
    is_dtensor,
    on_device,
    sharded_over,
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
from ..patching.patcher import lend
from .casting import casting_only_where_torch_refuses, has_torchs_forward, is_strict_about_dtypes
from .deepcopy import Fsdp2Copy
from .groups import (
    FORWARD,
    IDLE,
    PRE_BACKWARD,
    Group,
    State,
    free,
    groups_of,
    must_gather,
    wait_for_reductions,
)
from .pre_backward import Fsdp2Backward
from .stand_in import Fsdp2StandIn
from .weights import Fsdp2Weight

UNIT = "_overrides_unit"
_FREEING = ("_to_sharded", "_to_sharded_post_forward")


class Fsdp2Unit(Unit):
    entry_override = "fsdp2_entry"
    torch_registers_methods = True
    has_dtensor_shards = True
    backward: Fsdp2Backward

    def __init__(self, state: State) -> None:
        super().__init__(tuple(state._modules))
        self.state, state.__dict__[UNIT] = state, self
        self.backward = Fsdp2Backward(state)
        self.sharded_weights: list[Any] = []
        for group in groups_of(state):
            self.add_weights_of(group)
        self._subtree: tuple[int, list[Fsdp2Unit]] = (-1, [])
        self._before_freeing: Callable[[], None] = lambda: None
        self._given: Any = None
        """The running forward's ``(args, kwargs)`` from its caller, if it is to be checked."""
        self.is_being_built = False
        self.is_in_call = False
        """Whether a module inside it is running as if from within its forward."""
        self.was_gathered_by_us = False
        """Whether its weights are in place only because a call needed them."""
        self.hooks: list[Any] = []
        """The handles of our hooks on the unit's modules."""
        self.weight_hooks: list[Any] = []
        """Those on its gathered weights, until the next backward."""

    def subtree(self) -> list[Fsdp2Unit]:
        if self._subtree[0] != UNITS.epoch or self.state._is_root is None:
            self._subtree = (UNITS.epoch, super().subtree())
        return self._subtree[1]

    def can_lead(self, inner: Fsdp2Unit) -> bool:
        """A ``replicate`` unit is the root of its own kind only."""
        find_state = getattr(self.state, "_get_state_for_module", None)
        return find_state is None or find_state(inner.module) is not None

    def take_role(self, role: Role, is_initialised: bool = True) -> None:
        self.role = role
        self.state._is_root = not role.is_nested if is_initialised else None

    def add_weights_of(self, group: Group) -> None:
        group.__dict__[UNIT] = self
        for param in group.fsdp_params:
            self.sharded_weights.append(Fsdp2Weight(self, param))
            self.sharded_weights[-1].register()

    def _params(self) -> list[Any]:
        return [param for group in groups_of(self.state) for param in group.fsdp_params]

    def weights(self) -> list[Weight]:
        if self.is_being_built:
            return self._weights_to_come()
        infos = (param._module_info for param in self._params())
        return [
            Weight(holder, name, at)
            for at, info in enumerate(infos)
            for holder, name in zip(
                (info.module, *info.shared_modules), (info.param_name, *info.shared_param_names)
            )
        ]

    def _weights_to_come(self) -> list[Weight]:
        """fully_shard announces a unit just before it takes the parameters."""
        slots = [
            (holder, name)
            for top in (() if self.stands_in else self.modules)
            for holder in UNITS.plain(top)
            for name, param in holder._parameters.items()
            if param is not None
            and not any(param is each for each in UNITS.ignored.get(holder, ()))
        ]
        return [Weight(holder, name, at) for at, (holder, name) in enumerate(slots)]

    def parameters(self) -> list[torch.Tensor]:
        return [param.sharded_param for param in self._params()]

    def layouts(self) -> list[Layout]:
        names = ("shard_process_group", "replicate_process_group")
        return [
            Layout(
                tuple(filter(None, (getattr(each.mesh_info, name, None) for name in names))),
                each.device,
            )
            for each in groups_of(self.state)
        ]

    def still_owns(self, weight: Weight) -> bool:
        current = weight.holder._parameters.get(weight.name)
        if self.is_being_built or is_dtensor(current):
            return True
        return current is self._params()[weight.position].__dict__.get("_unsharded_param")

    def is_in_forward(self) -> bool:
        return self.state._training_state is FORWARD or self.is_in_call

    def is_idle(self) -> bool:
        return self.state._training_state is IDLE

    def groups_to_gather_on(self, module: nn.Module) -> list[Any]:
        self.settle()
        return [
            group._all_gather_process_group
            for group in (groups_of(self.state) if self.state._training_state is IDLE else ())
            if must_gather(group) and hasattr(group.mesh_info, "shard_process_group")
        ]

    def cast_inputs(self, inputs: Any) -> Any:
        dtype = self.state._mp_policy.param_dtype
        if not (self.state._mp_policy.cast_forward_inputs and dtype):
            return inputs
        return _apply_to_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)

    def keep_buffers_writable(self) -> None:
        """Buffers that a first gather makes under inference_mode could never be written again."""
        for group in groups_of(self.state) if torch.is_inference_mode_enabled() else ():
            if "_unsharded_param" not in group.fsdp_params[0].__dict__:
                group.__dict__["wait_for_unshard"] = functools.partial(_first_gather, group)

    def gather(self) -> None:
        for group in groups_of(self.state):
            group.unshard()
            group.wait_for_unshard()

    def run_as_forward(self, work: Work, tensors: list[Any]) -> Any:
        state = self.state
        self.before_forward()
        if state._training_state is not IDLE:  # called from the unit's own forward, or recomputed
            self.gather()
            output = work(self.cast_inputs(tensors))
            with lend(state, why="in this state the hook only casts", _training_state=PRE_BACKWARD):
                return state._post_forward(self.module, (), output)
        try:
            (tensors,), _ = state._pre_forward(self.module, (tensors,), {})
            try:
                with self._held():
                    output = work(tensors)
            finally:  # ``work`` may have called the unit's forward, which ends by making it idle
                state._modules_to_run_forward.clear()
                for holder in (state, *groups_of(state)):
                    holder._training_state = FORWARD
            return state._post_forward(self.module, (tensors,), output)
        finally:
            self.after_forward()

    def run_gathered(self, work: Work, tensors: list[Any]) -> Any:
        state = self.state
        self.before_forward()
        if state._training_state is not IDLE:
            self.gather()  # in a backward, which may have finished with the unit once already
            return work(tensors)
        state._lazy_init()
        missing = [group for group in groups_of(state) if must_gather(group)]
        self.was_gathered_by_us |= bool(missing)
        self.keep_buffers_writable()
        try:
            with self._held():
                self.gather()
                for group in groups_of(state):
                    with group.use_training_state(IDLE):
                        group.pre_forward(None, (), {})
                self._reduce_whenever_used()
                output = work(tensors)
        finally:
            _reshard_as_set(missing)
        return state._register_pre_backward_hook(output)

    def shows_whole_weights(self) -> bool:
        return not self.was_gathered_by_us and all(
            each.is_unsharded for each in groups_of(self.state)
        )

    @contextlib.contextmanager
    def kept_meanwhile(self) -> Iterator[None]:
        self.state._lazy_init()  # which decides the setting that is about to be set aside
        try:
            with self._held():
                yield
        finally:
            _reshard_as_set(groups_of(self.state))

    def prepare_backward_of(self, output: Any) -> Any:
        return self.state._register_pre_backward_hook(output)

    def keep_weights_as_a_root(self) -> None:
        self.keeps_as_a_root = getattr(self.state, "_auto_reshard_after_forward", True)

    def run_inner(self, module: nn.Module, work: Work, tensors: list[Any]) -> Any:
        self.state._lazy_init()
        missing = [group for group in groups_of(self.state) if must_gather(group)]
        # A subclass with its own forward may compute in float32 on purpose, and can on stock torch.
        is_customised = is_strict_about_dtypes(module) and not has_torchs_forward(module)
        is_customised &= not self.was_gathered_by_us and (in_backward() or not missing)
        if is_customised:
            work = casting_only_where_torch_refuses(work, self.state._mp_policy)
        if not missing and not self.was_gathered_by_us and not in_backward():
            return self._run_inner_as_on_stock(module, work, tensors)
        (tensors,), _ = on_device((tensors,), {}, self.state._device)
        tensors = tensors if is_customised else self.cast_inputs(tensors)
        for group in missing:
            if group.post_forward_mesh_info is not None:  # so that its backward frees it early
                (tensors,), _ = group._register_post_backward_hook((tensors,), {})
        with lend(self, why="the modules below need no more than this", is_in_call=True):
            return self.run_gathered(work, tensors)

    def _run_inner_as_on_stock(self, module: nn.Module, work: Work, tensors: list[Any]) -> Any:
        """The unit's forward left its weights gathered, so many such calls work on stock torch."""
        autocasts = torch.is_autocast_enabled() or torch.is_autocast_cpu_enabled()
        if is_strict_about_dtypes(module) and has_torchs_forward(module) and not autocasts:
            tensors = self.cast_inputs(tensors)
        entries = (self, *self.ancestors())
        if expects_backward(tensors_in(tensors)) and any(
            each in each.tree.awaiting for each in entries
        ):
            # As for a head that is called in chunks: that forward's backward reduces all at once.
            return work(tensors)
        # Only a gradient for the weights makes its backward one of FSDP's, which frees them.
        self._reduce_whenever_used()
        output = work(tensors)
        for tensor in (each for each in tensors_in(output) if each.grad_fn is not None):
            tensor.register_hook(self._gather_if_freed)
        return output

    def _gather_if_freed(self, gradient: torch.Tensor) -> None:
        if self.must_gather():
            self.state._pre_backward(gradient)

    @contextlib.contextmanager
    def staying_gathered(self, why: str, **more: Any) -> Iterator[None]:
        """Set aside the unit's ``reshard_after_forward``."""
        with contextlib.ExitStack() as stack:
            for group in groups_of(self.state):
                stack.enter_context(lend(group, why=why, post_forward_mesh_info=None, **more))
            yield

    def _held(self) -> contextlib.AbstractContextManager[None]:
        return self.staying_gathered(
            "a method may use the weights around its calls of forward, and so may its backward",
            _register_post_backward_hook=lambda *inputs: inputs,
        )

    def _reduce_whenever_used(self) -> None:
        """Have a backward reduce the gradients even if it comes through no output of any unit."""
        # Without gradients too, if it is our gather: the weights may be used as tensors afterwards.
        if (torch.is_grad_enabled() or self.was_gathered_by_us) and not self.weight_hooks:
            hook = functools.partial(_join_backward, weakref.ref(self))
            copies = [param._unsharded_param for param in self._params()]
            torch.utils.hooks.unserializable_hook(hook)
            self.weight_hooks = [copy.register_hook(hook) for copy in copies if copy.requires_grad]

    def before_forward(self, _module: nn.Module | None = None, *given: Any) -> None:
        """Without this, a forward after a failed backward is taken for a recomputation."""
        if self.state._state_ctx.post_backward_final_callback_queued:
            self.settle()
        if self.tree.failed_backward is not None:
            self.tree.warn_of_failed_backward()
        if given and self.calls_to_check[torch.is_grad_enabled()]:
            self._given = given if self.is_idle() and len(self.modules) == 1 else None

    def after_forward(self, _module: nn.Module | None = None, *shown: Any) -> None:
        """Finish a forward that raised. See [Note: How long weights stay gathered]."""
        given, self._given = self._given, None
        if given is not None and self.is_idle() and len(shown) == 3:
            self.check_call(self, given, shown[:2], shown[2])
        state, context, self.was_gathered_by_us = self.state, self.state._state_ctx, False
        if state._training_state is not FORWARD or context.iter_forward_root not in (state, None):
            return  # it has finished, or the entry unit may yet catch the exception
        if in_backward():
            return  # checkpointing ends its recomputation early by raising, and torch expects that
        forward = self.tree.forward
        frees = forward is None or forward.has_freed_weights()
        for each in reversed((state, *context.all_states)):
            each._modules_to_run_forward.clear()
            if each._training_state is FORWARD:
                each._training_state = IDLE
                each.__dict__[UNIT]._finish_interrupted(frees)
        context.iter_forward_root = None
        if forward is not None:
            forward.end(backward_follows=torch.is_grad_enabled())

    def _finish_interrupted(self, frees: bool) -> None:
        with contextlib.nullcontext() if frees else self.staying_gathered("it may be repeated"):
            for group in groups_of(self.state):
                if group.is_unsharded and self.state._is_root is not None:
                    group._training_state = FORWARD
                    group.post_forward(None, None, None)
                group._training_state = IDLE

    def settle(self) -> None:
        """Make the tree's units idle if its backward raised, and so was never finalised."""
        context = self.state._state_ctx
        if not context.post_backward_final_callback_queued or in_backward():
            return
        context.post_backward_final_callback_queued, context.iter_forward_root = False, None
        self.tree.failed_backward = context.all_states[0].__dict__[UNIT].path
        wait_for_reductions(self.state)
        for state in context.all_states:
            state._modules_to_run_forward.clear()
            state._training_state = IDLE
            state.__dict__[UNIT].backward.stop_keeping()
        for group in groups_of(*context.all_states):
            group._training_state, group._partial_reduce_output = IDLE, None
            if group.reshard_after_backward:
                free(group)
            for param in group.fsdp_params:
                param.sharded_param.grad = None
                if "_unsharded_param" in param.__dict__:
                    param._unsharded_param.grad = None
                if "unsharded_accumulated_grad" in param.__dict__:
                    param.unsharded_accumulated_grad = None
        if hasattr(self.state, "_reset_iter_state"):  # which knows what newer releases add
            with lend(self.state, why="torch refuses this call below a root", _is_root=True):
                self.state._reset_iter_state()

    def keeping_copies(self, units: list[Any]) -> list[Any]:
        # No call for each unit, since this runs after every forward.
        keeping = [
            unit
            for unit in units
            for group in unit.state.__dict__.get("_fsdp_param_groups") or groups_of(unit.state)
            if group._sharded_state._name_ != "SHARDED" or group._all_gather_result is not None
        ]
        return list(dict.fromkeys(keeping))

    def must_gather(self) -> bool:
        return any(
            must_gather(group) and hasattr(group.mesh_info, "shard_process_group")
            for group in groups_of(self.state)
        )

    def shown_copies(self) -> list[torch.Tensor | None]:
        # A freed copy too, since a list of parameters from an earlier validation holds it.
        return [
            param._sharded_post_forward_param
            if param.sharded_state._name_ == "SHARDED_POST_FORWARD"
            else param.__dict__.get("_unsharded_param")
            for param in self._params()
        ]

    def has_aliased_shards(self) -> bool:
        return any(weight.is_aliased() for weight in self.sharded_weights)

    def call_before_freeing(self, callback: Callable[[], None]) -> None:
        self._before_freeing = callback
        for group in groups_of(self.state):
            # On the instance, so that a unit that keeps nothing pays nothing.
            for name in _FREEING if _FREEING[0] not in group.__dict__ else ():
                group.__dict__[name] = functools.partial(self._free, group, name)

    def _free(self, group: Group, name: str) -> None:
        self.stop_announcing_frees()
        self._before_freeing()
        self.is_gathered_on_request = False
        getattr(group, name)()

    def stop_announcing_frees(self) -> None:
        for group, name in itertools.product(groups_of(self.state), _FREEING):
            group.__dict__.pop(name, None)

    def has_stray_gradients(self) -> bool:
        is_accumulating = self in self.tree.unsynced or not self.is_idle() or in_backward()
        return not is_accumulating and any(
            param._unsharded_param.grad is not None
            for group in groups_of(self.state)
            if group.is_unsharded and group.reduce_grads
            for param in group.fsdp_params
        )

    def reduce_stray_gradients(self) -> None:
        # Torch reduces them at the end of any backward that it has joined, even an empty one.
        with torch.inference_mode(False):
            nothing = torch.zeros((), requires_grad=True)
            nothing.register_hook(
                lambda _: self.state._register_root_post_backward_final_callback()
            )
            nothing.backward()

    @contextlib.contextmanager
    def editing(self, caller: str, override: str) -> Iterator[None]:
        self.release()  # DTensors compute as whole weights do, but not together with a kept copy
        yield

    def gather_full_params(self) -> list[torch.Tensor]:
        # Clones, because a gathered DTensor may be a view of padded memory, or of the shard.
        return [full_tensor(shard.detach()).clone() for shard in self.parameters()]

    @contextlib.contextmanager
    def switched_off(self) -> Iterator[None]:
        why = "each of these would put FSDP's own parameters back on the modules"
        replacing = dict.fromkeys(("unshard", "wait_for_unshard", *_FREEING), do_nothing)
        with contextlib.ExitStack() as stack:
            for group in groups_of(self.state):
                stack.enter_context(lend(group, why=why, **replacing))
            for param in self._params():
                stack.enter_context(lend(param, why=why, reset_sharded_param=do_nothing))
            yield

    def start_copy(self, memo: Memo) -> UnitCopy:
        return Fsdp2Copy(self, memo)

    def release(self) -> None:
        for group in groups_of(self.state):
            if group._training_state is IDLE or self.tree.forward is not None:
                free(group)

    def gradient_pieces(self, positions: list[int]) -> Iterator[GradientPiece]:
        for param in map(self._params().__getitem__, positions):
            copy_grad = getattr(param.__dict__.get("_unsharded_param"), "grad", None)
            if copy_grad is not None or param.unsharded_accumulated_grad is not None:
                raise NotReduced
            shard = param.sharded_param
            gradient = None if shard.grad is None else shard.grad._local_tensor
            yield GradientPiece(shard, gradient, sharded_over(shard))

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for group in groups_of(*(unit.state for unit in self.subtree())):
                off = {"reduce_grads": False, "all_reduce_grads": False}
                stack.enter_context(lend(group, why="as set_requires_gradient_sync does", **off))
            yield

    def make_stand_in(self, model: nn.Module, top_units: list[Any]) -> StandIn:
        return Fsdp2StandIn(model, self.state)

    def count_finished_forwards(self) -> int:
        return len(self.state._comm_ctx.post_forward_order)

    def forget_finished_forwards(self, keep: int) -> None:
        if torch.is_grad_enabled():
            return  # a rank that raised has no output to judge by, and all must prefetch alike
        finished = self.state._comm_ctx.post_forward_order
        for group in set(finished[keep:]):
            group._post_forward_indices[:] = [at for at in group._post_forward_indices if at < keep]
        del finished[keep:]

    def has_freed_since(self, finished: int) -> bool:
        return any(map(must_gather, self.state._comm_ctx.post_forward_order[finished:]))

    def disarm(self) -> None:
        if self.state._modules_to_run_forward:  # only some modules of a grouped unit ran
            self.state._modules_to_run_forward.clear()
            for holder in (self.state, *groups_of(self.state)):
                holder._training_state = IDLE


def _reshard_as_set(groups: list[Group]) -> None:
    for group in groups:
        if group.is_unsharded and group._training_state is IDLE and not in_backward():
            with group.use_training_state(FORWARD):
                group.reshard()  # if reshard_after_forward says so


def _join_backward(reference: weakref.ref[Fsdp2Unit], _gradient: torch.Tensor) -> None:
    if (unit := reference()) is None:
        return
    is_expected = unit.state._state_ctx.post_backward_final_callback_queued or unit.tree.awaiting
    reduces = any(group.reduce_grads for group in groups_of(unit.state))
    if reduces and not is_expected and unit.shows_whole_weights():
        unit.meet_to_reduce()  # on stock torch, one rank could do this alone
    unit.state._register_root_post_backward_final_callback()


def _first_gather(group: Any) -> None:
    del group.wait_for_unshard
    with torch.inference_mode(False), torch.no_grad():
        group.wait_for_unshard()
