"""An FSDP2 unit's side of a forward."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.utils import _apply_to_tensors

from ...core.tensors import in_backward
from ...core.unit.forward import Forward
from ..param_groups import FORWARD, IDLE, UNIT, needs_unshard, param_groups_of

if TYPE_CHECKING:
    from . import Fsdp2Unit


class Fsdp2Forward(Forward):
    def __init__(self, unit: Fsdp2Unit) -> None:
        super().__init__()
        self._unit, self._state = unit, unit.state
        self.has_hooked_inputs = False
        """Whether the open forward of a unit of several modules has a post-backward hook."""

    def is_running(self) -> bool:
        is_in_forward = self._state._training_state is FORWARD
        if is_in_forward and self._state._modules_to_run_forward:
            return not self.is_left_open()
        return is_in_forward

    def is_left_open(self) -> bool:
        """Return whether a call of only some of the unit's modules has returned.

        Torch keeps the unit in its forward until the others have run, or a backward has ended.
        """
        return bool(self._state._modules_to_run_forward) and self._unit.tree.running_pass is None

    def close(self) -> None:
        """Make the unit idle if only some of its modules have run."""
        state = self._state
        if state._modules_to_run_forward:
            state._modules_to_run_forward.clear()
            for owner in (state, *param_groups_of(state)):
                owner._training_state = IDLE  # type: ignore[attr-defined]
            if state._state_ctx.iter_forward_root is state:
                state._state_ctx.iter_forward_root = None

    def cast_inputs(self, inputs: Any) -> Any:
        dtype = self._state._mp_policy.param_dtype
        if not (self._state._mp_policy.cast_forward_inputs and dtype):
            return inputs
        return _apply_to_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)

    def before(self, *_: object) -> None:
        """Recover from a failed backward, or torch would take this forward for a recomputation."""
        unit = self._unit
        if self._state._state_ctx.post_backward_final_callback_queued:
            unit.backward.recover()
        if unit.calls.is_in_this_backward:  # its backward may have raised before FSDP joined it
            unit.calls.is_in_this_backward = in_backward()
        if unit.tree.failed_backward is not None:
            unit.tree.warn_of_failed_backward()

    def after(self, *_: object) -> None:
        """Finish the forward if it raised. See [Note: How long a unit stays unsharded]."""
        unit, state, state_ctx = self._unit, self._state, self._state._state_ctx
        forward = unit.tree.running_pass
        if state._training_state is not FORWARD or (forward and forward.entry is not unit):
            return  # the forward has finished, or the entry unit may yet catch the exception
        if in_backward():
            return  # checkpointing ends its recomputation early by raising, and torch expects that
        may_reshard = forward is None or forward.has_resharded()
        for other_state in reversed((state, *state_ctx.all_states)):
            other_state._modules_to_run_forward.clear()
            if other_state._training_state is FORWARD:
                other_state._training_state = IDLE
                other_state.__dict__[UNIT].forward.finish_interrupted(may_reshard)
        state_ctx.iter_forward_root = None
        if forward is not None:
            forward.end(backward_follows=torch.is_grad_enabled())

    def finish_interrupted(self, may_reshard: bool) -> None:
        """Run the post-forward that an exception skipped, and make the parameter groups idle."""
        unsharded = self._unit.unsharded
        with (
            contextlib.nullcontext()
            if may_reshard
            else unsharded.not_resharding("it may be repeated")
        ):
            for param_group in param_groups_of(self._state):
                if param_group.is_unsharded and self._state._is_root is not None:
                    param_group._training_state = FORWARD
                    param_group.post_forward(None, None, None)  # type: ignore[arg-type]
                param_group._training_state = IDLE

    def count_finished(self) -> int:
        # Lazy initialisation makes the list.
        return len(getattr(self._state._comm_ctx, "post_forward_order", ()))

    def forget_finished(self, keep: int) -> None:
        if torch.is_grad_enabled():
            # A rank whose forward raised has no output that tells whether a backward follows,
            # and all ranks must prefetch alike.
            return
        finished = self._state._comm_ctx.post_forward_order
        for param_group in set(finished[keep:]):
            indices = param_group._post_forward_indices
            indices[:] = [index for index in indices if index < keep]
        del finished[keep:]

    def has_resharded_since(self, finished: int) -> bool:
        return any(map(needs_unshard, self._state._comm_ctx.post_forward_order[finished:]))
