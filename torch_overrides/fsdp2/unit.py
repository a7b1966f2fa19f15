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
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.utils import _apply_to_tensors
from torch.utils.hooks import RemovableHandle

from ..core.meeting import meet_to_reduce
from ..core.registry import UNITS, RegisteredUnit
from ..core.tensors import in_backward, is_dtensor, local, sharded_over
from ..core.units import Calls, DataParallel, LocalGradient, Memo, NotReduced, ParamInfo, Role, Tree
from ..patching.patcher import do_nothing, temporarily
from .unit_copy import Fsdp2Copy
from .weights import (
    FORWARD,
    IDLE,
    PRE_BACKWARD,
    RESHARDING_METHODS,
    UNIT,
    Fsdp2Weight,
    groups_to_all_gather,
    needs_unshard,
    param_groups_of,
    reshard_now,
    wait_for_reductions,
)


class Fsdp2Unit(RegisteredUnit):
    has_dtensors = True
    tree: Tree[Fsdp2Unit]  # type: ignore[assignment]
    weights: list[Fsdp2Weight]

    def __init__(self, state: FSDPState, make_calls: Callable[[Fsdp2Unit], Calls]) -> None:
        super().__init__(tuple(state._modules))
        self.state = state
        state.__dict__[UNIT] = self
        self.hooks: list[RemovableHandle] = []
        """The handles of our hooks on the unit's modules."""
        self._subtree: tuple[int, list[Fsdp2Unit]] = (-1, [])
        """The ``UNITS.epoch`` at which ``subtree()`` was last computed, and its result."""
        self.is_being_built = False
        """Whether it is being registered, and fully_shard has yet to take its parameters."""
        self.has_hooked_inputs = False
        """Whether the open forward of a unit of several modules has a post-backward hook."""
        self.weight_hooks: list[RemovableHandle] = []
        """The hooks of ``join_on_gradient``, until the next backward ends."""
        self.backward_has_an_inner_call = False
        """Whether the running backward has come through an inner call that stock torch lacks."""
        self.calls = make_calls(self)

    # Its place in the model

    def subtree(self) -> list[Fsdp2Unit]:
        if self._subtree[0] != UNITS.epoch or self.state._is_root is None:
            self._subtree = (UNITS.epoch, super().subtree())
        return self._subtree[1]

    def mark_initialised(self, role: Role) -> None:
        self.role, self.state._is_root = role, role is Role.ROOT

    def can_adopt(self, inner: Fsdp2Unit) -> bool:
        """Return whether this unit can be the root of ``inner``.

        A unit that ``replicate`` made can be the root only of others of its kind.
        """
        find_state = getattr(self.state, "_get_state_for_module", None)
        return find_state is None or find_state(inner.module) is not None

    # Its shards

    def add_weights_of(self, param_group: FSDPParamGroup) -> None:
        param_group.__dict__[UNIT] = self
        for param in param_group.fsdp_params:
            self.weights.append(Fsdp2Weight(self, param))
            self.weights[-1].register(param.sharded_param)

    def fsdp_params(self) -> list[FSDPParam]:
        return [
            param
            for param_group in param_groups_of(self.state)
            for param in param_group.fsdp_params
        ]

    def param_infos(self) -> list[ParamInfo]:
        if self.is_being_built:
            return self._predict_infos()
        module_infos = (param._module_info for param in self.fsdp_params())
        return [
            ParamInfo(module, name, position)
            for position, info in enumerate(module_infos)
            for module, name in zip(
                (info.module, *info.shared_modules), (info.param_name, *info.shared_param_names)
            )
        ]

    def _predict_infos(self) -> list[ParamInfo]:
        """Predict ``param_infos()``: a unit is registered before fully_shard takes its weights."""
        if self.is_hidden_root:
            return []
        slots = [
            (module, name)
            for top in self.modules
            for module in UNITS.plain(top)
            for name, param in module._parameters.items()
            if param is not None
            and not any(param is ignored for ignored in UNITS.ignored.get(module, ()))
        ]
        return [ParamInfo(module, name, position) for position, (module, name) in enumerate(slots)]

    def sharded_params(self) -> list[torch.Tensor]:
        return [param.sharded_param for param in self.fsdp_params()]

    def data_parallel(self) -> list[DataParallel]:
        names = ("shard_process_group", "replicate_process_group")
        return [
            DataParallel(
                tuple(filter(None, (getattr(param_group.mesh_info, name, None) for name in names))),
                param_group.device,
            )
            for param_group in param_groups_of(self.state)
        ]

    def still_owns(self, info: ParamInfo) -> bool:
        current = info.module._parameters.get(info.name)
        if self.is_being_built or is_dtensor(current):
            return True
        return current is self.fsdp_params()[info.position].__dict__.get("_unsharded_param")

    # Its forward and backward

    def is_idle(self) -> bool:
        return self.state._training_state is IDLE or self.is_left_open()

    def is_in_forward(self) -> bool:
        is_in_forward = self.state._training_state is FORWARD
        if is_in_forward and self.state._modules_to_run_forward:
            return not self.is_left_open()
        return is_in_forward

    def is_left_open(self) -> bool:
        """Return whether a call of only some of the unit's modules has returned.

        Torch keeps the unit in its forward until the others have run, or a backward has ended.
        """
        return bool(self.state._modules_to_run_forward) and self.tree.running_pass is None

    def close_forward(self) -> None:
        """Make the unit idle if only some of its modules have run."""
        state = self.state
        if state._modules_to_run_forward:
            state._modules_to_run_forward.clear()
            for owner in (state, *param_groups_of(state)):
                owner._training_state = IDLE  # type: ignore[attr-defined]
            if state._state_ctx.iter_forward_root is state:
                state._state_ctx.iter_forward_root = None

    def cast_inputs(self, inputs: object) -> Any:
        dtype = self.state._mp_policy.param_dtype
        if not (self.state._mp_policy.cast_forward_inputs and dtype):
            return inputs
        return _apply_to_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)

    def before_forward(self, *_: object) -> None:
        """Recover from a failed backward, or torch would take this forward for a recomputation."""
        if self.state._state_ctx.post_backward_final_callback_queued:
            self.recover()
        if self.backward_has_an_inner_call:  # its backward may have raised before FSDP joined it
            self.backward_has_an_inner_call = in_backward()
        if self.tree.failed_backward is not None:
            self.tree.warn_of_failed_backward()

    def after_forward(self, *_: object) -> None:
        """Finish the forward if it raised. See [Note: How long a unit stays unsharded]."""
        state, state_ctx = self.state, self.state._state_ctx
        forward = self.tree.running_pass
        if state._training_state is not FORWARD or (forward and forward.entry is not self):
            return  # the forward has finished, or the entry unit may yet catch the exception
        if in_backward():
            return  # checkpointing ends its recomputation early by raising, and torch expects that
        may_reshard = forward is None or forward.has_resharded()
        for other_state in reversed((state, *state_ctx.all_states)):
            other_state._modules_to_run_forward.clear()
            if other_state._training_state is FORWARD:
                other_state._training_state = IDLE
                other_state.__dict__[UNIT].finish_interrupted_forward(may_reshard)
        state_ctx.iter_forward_root = None
        if forward is not None:
            forward.end(backward_follows=torch.is_grad_enabled())

    def finish_interrupted_forward(self, may_reshard: bool) -> None:
        """Run the post-forward that an exception skipped, and make the parameter groups idle."""
        with contextlib.nullcontext() if may_reshard else self.not_resharding("it may be repeated"):
            for param_group in param_groups_of(self.state):
                if param_group.is_unsharded and self.state._is_root is not None:
                    param_group._training_state = FORWARD
                    param_group.post_forward(None, None, None)  # type: ignore[arg-type]
                param_group._training_state = IDLE

    def count_finished_forwards(self) -> int:
        # Lazy initialisation makes the list.
        return len(getattr(self.state._comm_ctx, "post_forward_order", ()))

    def forget_finished_forwards(self, keep: int) -> None:
        if torch.is_grad_enabled():
            # A rank whose forward raised has no output that tells whether a backward follows,
            # and all ranks must prefetch alike.
            return
        finished = self.state._comm_ctx.post_forward_order
        for param_group in set(finished[keep:]):
            indices = param_group._post_forward_indices
            indices[:] = [index for index in indices if index < keep]
        del finished[keep:]

    def has_resharded_since(self, finished: int) -> bool:
        return any(map(needs_unshard, self.state._comm_ctx.post_forward_order[finished:]))

    def has_weights_for_backward(self) -> bool:
        return all(param_group.is_unsharded for param_group in param_groups_of(self.state))

    def is_prepared_for_backward(self) -> bool:
        return all(group._training_state is PRE_BACKWARD for group in param_groups_of(self.state))

    def prepare_backward(self) -> None:
        # A second call could repeat an explicit prefetch of a unit that has finished since.
        if not self.is_prepared_for_backward():
            self.state._pre_backward(None)  # type: ignore[arg-type]

    def join_on_gradient(self) -> None:
        """Have a backward reduce the weights' gradients, even if it comes past FSDP's hooks."""
        reference = weakref.ref(self)

        @torch.utils.hooks.unserializable_hook
        def join(_param: torch.Tensor) -> None:
            if (unit := reference()) is not None:
                unit._join_backward()

        if not self.weight_hooks:
            params = [param._unsharded_param for param in self.fsdp_params()]
            self.weight_hooks = [
                param.register_post_accumulate_grad_hook(join)
                for param in params
                if param.requires_grad
            ]

    def _join_backward(self) -> None:
        """Queue FSDP's final callback, which reduces the gradient of an unsharded parameter."""
        state = self.state
        is_expected = (
            state._state_ctx.post_backward_final_callback_queued or self.tree.awaiting_backward
        )
        if not is_expected and any(group.reduce_grads for group in param_groups_of(state)):
            meet_to_reduce(self)  # on stock torch, one rank could run this backward alone
        state._register_root_post_backward_final_callback()

    def cancel_backward(self) -> None:
        self.close_forward()

    def recover(self) -> None:
        """Make the tree's units idle if its backward raised, and so was never finalised."""
        state_ctx = self.state._state_ctx
        if not state_ctx.post_backward_final_callback_queued or in_backward():
            return
        state_ctx.post_backward_final_callback_queued = False
        state_ctx.iter_forward_root = None
        self.tree.failed_backward = state_ctx.all_states[0].__dict__[UNIT].path
        wait_for_reductions(self.state)
        for state in state_ctx.all_states:
            state._modules_to_run_forward.clear()
            state._training_state = IDLE
        for param_group in param_groups_of(*state_ctx.all_states):
            param_group._training_state, param_group._partial_reduce_output = IDLE, None
            if param_group.reshard_after_backward:
                reshard_now(param_group)
            for param in param_group.fsdp_params:
                param.sharded_param.grad = None
                if "_unsharded_param" in param.__dict__:
                    param._unsharded_param.grad = None
                if "unsharded_accumulated_grad" in param.__dict__:
                    param.unsharded_accumulated_grad = None
        # Newer releases have more state to reset, and a method that resets it.
        if hasattr(self.state, "_reset_iter_state"):
            with temporarily(self.state, why="torch refuses this call below a root", _is_root=True):
                self.state._reset_iter_state()

    # Its unsharded parameters

    def filter_kept(self, units: list[Fsdp2Unit]) -> list[Fsdp2Unit]:
        # This runs after every forward, so it avoids a Python call for each unit.
        kept = [
            unit
            for unit in units
            for param_group in unit.state.__dict__.get("_fsdp_param_groups")
            or param_groups_of(unit.state)
            if param_group._sharded_state._name_ != "SHARDED"
            or param_group._all_gather_result is not None
        ]
        return list(dict.fromkeys(kept))

    def needs_unshard(self) -> bool:
        return bool(groups_to_all_gather(self.state))

    def unsharded_params(self) -> list[torch.Tensor | None]:
        # Include an unsharded parameter whose memory is freed, since a list of parameters that
        # was taken after an earlier validation still holds it.
        return [weight.unsharded for weight in self.weights]

    def unshard(self) -> None:
        for param_group in param_groups_of(self.state):
            param_group.unshard()
            param_group.wait_for_unshard()

    def keep_buffers_writable(self) -> None:
        """Have the first all-gather allocate its buffers outside ``inference_mode``.

        Buffers that are made under ``inference_mode`` could never be written outside it.
        """
        if not torch.is_inference_mode_enabled():
            return
        for param_group in param_groups_of(self.state):
            if "_unsharded_param" not in param_group.fsdp_params[0].__dict__:
                param_group.__dict__["wait_for_unshard"] = functools.partial(
                    _wait_for_first_unshard, param_group
                )

    def reshard(self) -> None:
        for param_group in param_groups_of(self.state):
            is_idle = param_group._training_state is IDLE or self.is_idle()
            if is_idle or self.tree.running_pass is not None:
                reshard_now(param_group)

    def reshard_a_copy(self) -> None:
        if self.calls.scope is None:
            for unit in self.filter_kept(self.subtree()):
                if not unit.is_unsharded_by_user:
                    unit.reshard()

    @contextlib.contextmanager
    def not_resharding(self, why: str, **attributes: object) -> Iterator[None]:
        """Suspend ``reshard_after_forward``, and set ``attributes`` on the parameter groups."""
        with contextlib.ExitStack() as stack:
            for param_group in param_groups_of(self.state):
                stack.enter_context(
                    temporarily(param_group, why=why, post_forward_mesh_info=None, **attributes)
                )
            yield

    def announce_reshard(self) -> None:
        for param_group in param_groups_of(self.state):
            # Patch the instance, not the class, so that a unit that is not kept pays nothing.
            if RESHARDING_METHODS[0] not in param_group.__dict__:
                for name in RESHARDING_METHODS:
                    param_group.__dict__[name] = functools.partial(self._reshard, param_group, name)

    def _reshard(self, param_group: FSDPParamGroup, name: str) -> None:
        self.stop_announcing_reshards()
        try:
            self.before_reshard()
        finally:
            self.is_unsharded_by_user = False
            getattr(param_group, name)()

    def stop_announcing_reshards(self) -> None:
        for param_group, name in itertools.product(param_groups_of(self.state), RESHARDING_METHODS):
            param_group.__dict__.pop(name, None)

    def count_shard_edits(self) -> list[object]:
        counts: list[object] = []
        for weight in self.weights:
            shard: Any = weight.param.sharded_param
            own = shard.is_inference() or (shard._version, shard._local_tensor._version)
            counts.append((weight.shard_edits._version, own, id(shard)))
        return counts

    def count_edits(self) -> list[object]:
        counts: list[object] = []
        for weight in self.weights:
            if (param := weight.unsharded) is None:
                counts.append(None)
                continue
            own = param.is_inference() or param._version
            storage = param.untyped_storage() if type(param) is nn.Parameter else None
            counts.append((weight.unsharded_edits._version, own, storage))
        return counts

    # Its weights in full precision

    def all_gather(self) -> list[torch.Tensor]:
        return [weight.all_gather() for weight in self.weights]

    @contextlib.contextmanager
    def bypassing_fsdp(self) -> Iterator[None]:
        why = "each of these would put FSDP's own parameters back on the modules"
        no_ops = dict.fromkeys(("unshard", "wait_for_unshard", *RESHARDING_METHODS), do_nothing)
        with contextlib.ExitStack() as stack:
            for param_group in param_groups_of(self.state):
                stack.enter_context(temporarily(param_group, why=why, **no_ops))
            for param in self.fsdp_params():
                stack.enter_context(temporarily(param, why=why, reset_sharded_param=do_nothing))
            yield

    def start_copy(self, memo: Memo) -> Fsdp2Copy:
        return Fsdp2Copy(self, memo)

    # Its gradients

    def local_gradients(self, positions: list[int]) -> Iterator[LocalGradient]:
        fsdp_params = self.fsdp_params()
        for position in positions:
            param = fsdp_params[position]
            unsharded_grad = getattr(param.__dict__.get("_unsharded_param"), "grad", None)
            if unsharded_grad is not None or param.unsharded_accumulated_grad is not None:
                raise NotReduced
            shard = self.weights[position].parameter
            gradient = None if shard.grad is None else local(shard.grad)
            yield LocalGradient(shard, gradient, sharded_over(shard))

    def has_unreduced_gradients(self) -> bool:
        for weight in self.weights:
            unsharded = weight.param.__dict__.get("_unsharded_param")
            if unsharded is not None and unsharded.grad is not None:
                reduces = all(group.reduce_grads for group in param_groups_of(self.state))
                return reduces and self not in self.tree.unsynced and not in_backward()
        return False

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for param_group in param_groups_of(*(other.state for other in self.subtree())):
                off = {"reduce_grads": False, "all_reduce_grads": False}
                stack.enter_context(
                    temporarily(param_group, why="as set_requires_gradient_sync does", **off)
                )
            yield


def _wait_for_first_unshard(param_group: FSDPParamGroup) -> None:
    del param_group.wait_for_unshard
    with torch.inference_mode(False), torch.no_grad():
        param_group.wait_for_unshard()
