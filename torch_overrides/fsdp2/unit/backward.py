"""An FSDP2 unit's side of a backward."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import torch
from torch.utils.hooks import RemovableHandle

from ...core.meeting import meet_to_reduce
from ...core.tensors import in_backward
from ...core.unit.backward import Backward
from ...patching.patcher import temporarily
from ..param_groups import (
    FORWARD,
    IDLE,
    PRE_BACKWARD,
    UNIT,
    param_groups_of,
    reshard_now,
    wait_for_reductions,
)

if TYPE_CHECKING:
    from . import Fsdp2Unit


class Fsdp2Backward(Backward):
    def __init__(self, unit: Fsdp2Unit) -> None:
        super().__init__()
        self._unit, self._state = unit, unit.state
        self.weight_hooks: list[RemovableHandle] = []
        """The hooks of ``join_on_gradient``, until the next backward ends."""

    def has_weights(self) -> bool:
        return all(param_group.is_unsharded for param_group in param_groups_of(self._state))

    def prepare(self) -> None:
        # A second call could repeat an explicit prefetch of a unit that has finished since.
        if any(
            param_group._training_state is not PRE_BACKWARD
            for param_group in param_groups_of(self._state)
        ):
            self._state._pre_backward(None)  # type: ignore[arg-type]

    def join_on_gradient(self) -> None:
        reference = weakref.ref(self._unit)

        @torch.utils.hooks.unserializable_hook
        def join(_param: torch.Tensor) -> None:
            if (unit := reference()) is not None:
                unit.backward._join()

        if not self.weight_hooks:
            params = [param._unsharded_param for param in self._unit.params.fsdp_params()]
            self.weight_hooks = [
                param.register_post_accumulate_grad_hook(join)
                for param in params
                if param.requires_grad
            ]

    def _join(self) -> None:
        """Queue FSDP's final callback, which reduces the gradient of an unsharded parameter."""
        unit, state = self._unit, self._state
        is_expected = (
            state._state_ctx.post_backward_final_callback_queued or unit.tree.awaiting_backward
        )
        if not is_expected and any(group.reduce_grads for group in param_groups_of(state)):
            meet_to_reduce(unit)  # on stock torch, one rank could run this backward alone
        state._register_root_post_backward_final_callback()

    def return_to_forward(self) -> None:
        """Make the unit idle after a ``torch.autograd.grad`` inside another unit's forward."""
        if self._state._training_state is not PRE_BACKWARD:
            return
        self._state._training_state = IDLE
        for param_group in param_groups_of(self._state):
            if param_group.is_unsharded:
                param_group._training_state = FORWARD
                param_group.reshard()  # does nothing unless reshard_after_forward is set
            param_group._training_state = IDLE

    def has_post_backward_hook(self) -> bool:
        return False  # FSDP2's hooks are all on the autograd graph

    def recover(self) -> None:
        """Make the tree's units idle if its backward raised, and so was never finalised."""
        state_ctx = self._state._state_ctx
        if not state_ctx.post_backward_final_callback_queued or in_backward():
            return
        state_ctx.post_backward_final_callback_queued = False
        state_ctx.iter_forward_root = None
        self._unit.tree.failed_backward = state_ctx.all_states[0].__dict__[UNIT].path
        wait_for_reductions(self._state)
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
        if hasattr(self._state, "_reset_iter_state"):
            with temporarily(
                self._state, why="torch refuses this call below a root", _is_root=True
            ):
                self._state._reset_iter_state()

    def cancel(self) -> None:
        self._unit.forward.close()
