"""Run a method or an inner module as if from within an FSDP2 unit's forward."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ...core.meeting import meet_to_reduce
from ...core.tensors import (
    expects_backward,
    in_backward,
    on_device,
    tensors_in,
)
from ...core.unit.calls import Body, Calls
from ...patching.patcher import temporarily
from ..casting import casting_only_where_torch_refuses, has_torchs_forward, is_strict_about_dtypes
from ..param_groups import (
    FORWARD,
    IDLE,
    PRE_BACKWARD,
    Group,
    needs_unshard,
    param_groups_of,
)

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
        self.has_unsharded = False
        """Whether the weights are unsharded only because such a call needed them."""
        self.weight_hooks: list[Any] = []
        """Our hooks on the unsharded parameters, until the next backward."""

    def can_run_directly(self) -> bool:
        return self._unit.forward.is_running() or self._unit.full_params.are_plain

    def groups_to_unshard_on(self, module: nn.Module) -> list[Any]:
        return [
            group._all_gather_process_group
            for group in (
                param_groups_of(self._state) if self._state._training_state is IDLE else ()
            )
            if needs_unshard(group) and hasattr(group.mesh_info, "shard_process_group")
        ]

    def run_as_forward(self, work: Body, tensors: list[Any]) -> Any:
        state = self._state
        self._unit.forward.before()
        if state._training_state is not IDLE:  # called from the unit's own forward, or recomputed
            self._unit.unsharded.unshard()
            output = work(self._unit.forward.cast_inputs(tensors))
            with temporarily(
                state, why="in this state the hook only casts", _training_state=PRE_BACKWARD
            ):
                return state._post_forward(self._unit.module, (), output)
        try:
            (tensors,), _ = state._pre_forward(self._unit.module, (tensors,), {})
            try:
                with self._held():
                    output = work(tensors)
            finally:  # ``work`` may have called the unit's forward, which ends by making it idle
                state._modules_to_run_forward.clear()
                for holder in (state, *param_groups_of(state)):
                    holder._training_state = FORWARD
            return state._post_forward(self._unit.module, (tensors,), output)
        finally:
            self._unit.forward.after()

    def run_unsharded(self, work: Body, tensors: list[Any]) -> Any:
        state = self._state
        self._unit.forward.before()
        if state._training_state is not IDLE:
            # This is in a backward, which may have finished with the unit once already.
            self._unit.unsharded.unshard()
            return work(tensors)
        state._lazy_init()
        missing = [group for group in param_groups_of(state) if needs_unshard(group)]
        self.has_unsharded |= bool(missing)
        self._unit.unsharded.keep_buffers_writable()
        try:
            with self._held():
                self._unit.unsharded.unshard()
                for group in param_groups_of(state):
                    with group.use_training_state(IDLE):
                        group.pre_forward(None, (), {})
                self._reduce_whenever_used()
                output = work(tensors)
        finally:
            _reshard_as_set(missing)
        return state._register_pre_backward_hook(output)

    def has_whole_weights(self) -> bool:
        return not self.has_unsharded and all(
            each.is_unsharded for each in param_groups_of(self._state)
        )

    @contextlib.contextmanager
    def staying_unsharded(self) -> Iterator[None]:
        self._state._lazy_init()  # which decides the setting that is about to be set aside
        try:
            with self._held():
                yield
        finally:
            _reshard_as_set(param_groups_of(self._state))

    def prepare_backward_of(self, output: Any) -> Any:
        return self._state._register_pre_backward_hook(output)

    def run_inner(self, module: nn.Module, work: Body, tensors: list[Any]) -> Any:
        self._state._lazy_init()
        missing = [group for group in param_groups_of(self._state) if needs_unshard(group)]
        # A subclass with its own forward may compute in float32 on purpose, and can on stock torch.
        is_customised = is_strict_about_dtypes(module) and not has_torchs_forward(module)
        is_customised &= not self.has_unsharded and (in_backward() or not missing)
        if is_customised:
            work = casting_only_where_torch_refuses(work, self._state._mp_policy)
        if not missing and not self.has_unsharded and not in_backward():
            return self._run_inner_as_on_stock(module, work, tensors)
        (tensors,), _ = on_device((tensors,), {}, self._state._device)
        tensors = tensors if is_customised else self._unit.forward.cast_inputs(tensors)
        for group in missing:
            if group.post_forward_mesh_info is not None:  # so that its backward frees it early
                (tensors,), _ = group._register_post_backward_hook((tensors,), {})
        with temporarily(
            self, why="the modules below need no more than this", runs_inner_module=True
        ):
            return self.run_unsharded(work, tensors)

    def _run_inner_as_on_stock(self, module: nn.Module, work: Body, tensors: list[Any]) -> Any:
        """The unit's forward left its weights gathered, so many such calls work on stock torch."""
        autocasts = torch.is_autocast_enabled() or torch.is_autocast_cpu_enabled()
        if is_strict_about_dtypes(module) and has_torchs_forward(module) and not autocasts:
            tensors = self._unit.forward.cast_inputs(tensors)
        entries = (self._unit, *self._unit.ancestors())
        if expects_backward(tensors_in(tensors)) and any(
            each in each.tree.awaiting for each in entries
        ):
            # As for a head that is called in chunks: that forward's backward reduces all at once.
            return work(tensors)
        # Only a gradient for the weights makes its backward one of FSDP's, which frees them.
        self._reduce_whenever_used()
        output = work(tensors)
        for tensor in (each for each in tensors_in(output) if each.grad_fn is not None):
            tensor.register_hook(self._unshard_if_needed)
        return output

    def _unshard_if_needed(self, gradient: torch.Tensor) -> None:
        if self._unit.unsharded.needs_unshard():
            self._state._pre_backward(gradient)

    def _held(self) -> contextlib.AbstractContextManager[None]:
        return self._unit.unsharded.not_resharding(
            "a method may use the weights around its calls of forward, and so may its backward",
            _register_post_backward_hook=lambda *inputs: inputs,
        )

    def _reduce_whenever_used(self) -> None:
        """Have a backward reduce the gradients even if it comes through no output of any unit."""
        # Without gradients too, if it is our gather: the weights may be used as tensors afterwards.
        if (torch.is_grad_enabled() or self.has_unsharded) and not self.weight_hooks:
            hook = functools.partial(_join_backward, weakref.ref(self._unit))
            copies = [param._unsharded_param for param in self._unit.params.fsdp_params()]
            torch.utils.hooks.unserializable_hook(hook)
            self.weight_hooks = [copy.register_hook(hook) for copy in copies if copy.requires_grad]


def _reshard_as_set(groups: list[Group]) -> None:
    for group in groups:
        if group.is_unsharded and group._training_state is IDLE and not in_backward():
            with group.use_training_state(FORWARD):
                group.reshard()  # if reshard_after_forward says so


def _join_backward(reference: weakref.ref[Fsdp2Unit], _gradient: torch.Tensor) -> None:
    if (unit := reference()) is None:
        return
    is_expected = unit.state._state_ctx.post_backward_final_callback_queued or unit.tree.awaiting
    reduces = any(group.reduce_grads for group in param_groups_of(unit.state))
    if reduces and not is_expected and unit.calls.has_whole_weights():
        meet_to_reduce(unit)  # on stock torch, one rank could do this alone
    unit.state._register_root_post_backward_final_callback()
