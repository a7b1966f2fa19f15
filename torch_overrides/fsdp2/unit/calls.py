"""Run a method or an inner module as if from within an FSDP2 unit's forward."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.utils.hooks import RemovableHandle

from ...core.meeting import meet_to_reduce
from ...core.tensors import expects_backward, in_backward, on_device, tensors_in
from ...core.unit.calls import Body, Calls
from ...patching.patcher import temporarily
from ..casting import casting_only_where_torch_refuses, has_torchs_forward, is_strict_about_dtypes
from ..param_groups import FORWARD, IDLE, PRE_BACKWARD, needs_unshard, param_groups_of

if TYPE_CHECKING:
    from . import Fsdp2Unit


class Fsdp2Calls(Calls):
    entry_override = "fsdp2_entry"
    torch_registers_methods = True

    def __init__(self, unit: Fsdp2Unit) -> None:
        super().__init__(unit)
        self._unit, self._state = unit, unit.state
        self.runs_inner_module = False
        """Whether a module inside the unit is running as if from within its forward."""
        self.unsharded_for_a_call = False
        """Whether the weights are unsharded only because an inner call needed them."""
        self.weight_hooks: list[RemovableHandle] = []
        """Our hooks on the unsharded parameters, until the next backward."""

    def can_run_directly(self) -> bool:
        return self._unit.forward.is_running() or self._unit.full_params.are_summoned_as_plain

    def process_groups_to_unshard_on(self, module: nn.Module) -> list[dist.ProcessGroup]:
        if self._state._training_state is not IDLE:
            return []
        return [
            param_group._all_gather_process_group
            for param_group in param_groups_of(self._state)
            if needs_unshard(param_group) and hasattr(param_group.mesh_info, "shard_process_group")
        ]

    def run_as_forward(self, body: Body, tensors: list[Any]) -> Any:
        unit, state = self._unit, self._state
        unit.forward.before()
        if state._training_state is not IDLE:  # called from the unit's own forward, or recomputed
            unit.unsharded.unshard()
            output = body(unit.forward.cast_inputs(tensors))
            with temporarily(
                state, why="in this state the hook only casts", _training_state=PRE_BACKWARD
            ):
                return state._post_forward(unit.module, (), output)
        try:
            (tensors,), _ = state._pre_forward(unit.module, (tensors,), {})
            try:
                with self._deferring_reshard():
                    output = body(tensors)
            finally:  # ``body`` may have called the unit's forward, which ends by making it idle
                state._modules_to_run_forward.clear()
                for owner in (state, *param_groups_of(state)):
                    owner._training_state = FORWARD  # type: ignore[attr-defined]
            return state._post_forward(unit.module, (tensors,), output)
        finally:
            unit.forward.after()

    def run_unsharded(self, body: Body, tensors: list[Any]) -> Any:
        unit, state = self._unit, self._state
        unit.forward.before()
        if state._training_state is not IDLE:
            # This is in a backward, which may have finished with the unit once already.
            unit.unsharded.unshard()
            return body(tensors)
        state._lazy_init()
        to_unshard = [
            param_group for param_group in param_groups_of(state) if needs_unshard(param_group)
        ]
        self.unsharded_for_a_call |= bool(to_unshard)
        unit.unsharded.keep_buffers_writable()
        try:
            with self._deferring_reshard():
                unit.unsharded.unshard()
                for param_group in param_groups_of(state):
                    with param_group.use_training_state(IDLE):
                        param_group.pre_forward(None, (), {})  # type: ignore[arg-type]
                self.reduce_whenever_used()
                output = body(tensors)
        finally:
            _reshard_as_after_forward(to_unshard)
        return state._register_pre_backward_hook(output)

    def has_full_weights(self) -> bool:
        return not self.unsharded_for_a_call and all(
            param_group.is_unsharded for param_group in param_groups_of(self._state)
        )

    @contextlib.contextmanager
    def staying_unsharded(self) -> Iterator[None]:
        # Initialise first: that decides reshard_after_forward, which is suspended below.
        self._state._lazy_init()
        try:
            with self._deferring_reshard():
                yield
        finally:
            _reshard_as_after_forward(param_groups_of(self._state))

    def prepare_backward_of(self, output: Any) -> Any:
        return self._state._register_pre_backward_hook(output)

    def run_inner(self, module: nn.Module, body: Body, tensors: list[Any]) -> Any:
        self._state._lazy_init()
        to_unshard = [
            param_group
            for param_group in param_groups_of(self._state)
            if needs_unshard(param_group)
        ]
        # A subclass with its own forward may compute in float32 on purpose, and can on stock torch.
        may_choose_its_dtype = is_strict_about_dtypes(module) and not has_torchs_forward(module)
        may_choose_its_dtype &= not self.unsharded_for_a_call and (in_backward() or not to_unshard)
        if may_choose_its_dtype:
            body = casting_only_where_torch_refuses(body, self._state._mp_policy)
        if not to_unshard and not self.unsharded_for_a_call and not in_backward():
            return self._run_inner_as_on_stock(module, body, tensors)
        (tensors,), _ = on_device((tensors,), {}, self._state._device)
        if not may_choose_its_dtype:
            tensors = self._unit.forward.cast_inputs(tensors)
        for param_group in to_unshard:
            if param_group.post_forward_mesh_info is not None:
                # With this hook, the backward reshards the parameter group early.
                (tensors,), _ = param_group._register_post_backward_hook((tensors,), {})
        with temporarily(
            self, why="the modules below need no more than this", runs_inner_module=True
        ):
            return self.run_unsharded(body, tensors)

    def _run_inner_as_on_stock(self, module: nn.Module, body: Body, tensors: list[Any]) -> Any:
        """Run an inner call of a kept unit, changing little: many of them work on stock torch."""
        unit = self._unit
        autocasts = torch.is_autocast_enabled() or torch.is_autocast_cpu_enabled()
        if is_strict_about_dtypes(module) and has_torchs_forward(module) and not autocasts:
            tensors = unit.forward.cast_inputs(tensors)
        entries = (unit, *unit.ancestors())
        if expects_backward(tensors_in(tensors)) and any(
            entry in entry.tree.awaiting_backward for entry in entries
        ):
            # An earlier forward still awaits its backward, which reduces all gradients at once.
            # A head that is called in chunks is an example.
            return body(tensors)
        # FSDP joins this call's backward, and so reshards, only if the weights get a gradient.
        self.reduce_whenever_used()
        output = body(tensors)
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._unshard_if_needed)
        return output

    def _unshard_if_needed(self, gradient: torch.Tensor) -> None:
        if self._unit.unsharded.needs_unshard():
            self._state._pre_backward(gradient)

    def _deferring_reshard(self) -> contextlib.AbstractContextManager[None]:
        return self._unit.unsharded.not_resharding(
            "a method may use the weights around its calls of forward, and so may its backward",
            _register_post_backward_hook=lambda *inputs: inputs,
        )

    def reduce_whenever_used(self) -> None:
        """Have a backward reduce the gradients even if it comes through no output of any unit."""
        # If an inner call unsharded the weights, hook them under no_grad too: they may be used
        # as tensors afterwards.
        if (torch.is_grad_enabled() or self.unsharded_for_a_call) and not self.weight_hooks:
            hook = functools.partial(_join_backward, weakref.ref(self._unit))
            unsharded_params = [param._unsharded_param for param in self._unit.params.fsdp_params()]
            torch.utils.hooks.unserializable_hook(hook)
            self.weight_hooks = [
                param.register_hook(hook) for param in unsharded_params if param.requires_grad
            ]


def _reshard_as_after_forward(param_groups: list[FSDPParamGroup]) -> None:
    for param_group in param_groups:
        if param_group.is_unsharded and param_group._training_state is IDLE and not in_backward():
            with param_group.use_training_state(FORWARD):
                param_group.reshard()  # does nothing unless reshard_after_forward is set


def _join_backward(unit_ref: weakref.ref[Fsdp2Unit], _gradient: torch.Tensor) -> None:
    """Queue FSDP's final callback, which reduces the gradient of an unsharded parameter."""
    if (unit := unit_ref()) is None:
        return
    is_expected = (
        unit.state._state_ctx.post_backward_final_callback_queued or unit.tree.awaiting_backward
    )
    reduces = any(param_group.reduce_grads for param_group in param_groups_of(unit.state))
    if reduces and not is_expected and unit.calls.has_full_weights():
        meet_to_reduce(unit)  # on stock torch, one rank could run this backward alone
    unit.state._register_root_post_backward_final_callback()
