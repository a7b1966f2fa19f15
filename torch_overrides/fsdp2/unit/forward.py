"""An FSDP2 unit's side of a forward."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.utils import _apply_to_tensors

from ...core.tensors import (
    in_backward,
)
from ...core.unit.forward import Forward
from ..param_groups import (
    FORWARD,
    IDLE,
    UNIT,
    needs_unshard,
    param_groups_of,
)

if TYPE_CHECKING:
    from . import Fsdp2Unit


class Fsdp2Forward(Forward):
    def __init__(self, unit: Fsdp2Unit) -> None:
        super().__init__()
        self._unit, self._state = unit, unit.state
        self._given: Any = None
        """The running forward's ``(args, kwargs)`` from its caller, if it is to be checked."""

    def is_running(self) -> bool:
        return self._state._training_state is FORWARD or self._unit.calls.runs_inner_module

    def cast_inputs(self, inputs: Any) -> Any:
        dtype = self._state._mp_policy.param_dtype
        if not (self._state._mp_policy.cast_forward_inputs and dtype):
            return inputs
        return _apply_to_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)

    def stay_unsharded_as_a_root(self) -> None:
        self.stays_unsharded = getattr(self._state, "_auto_reshard_after_forward", True)

    def before(self, _module: nn.Module | None = None, *given: Any) -> None:
        """Without this, a forward after a failed backward is taken for a recomputation."""
        if self._state._state_ctx.post_backward_final_callback_queued:
            self._unit.backward.recover()
        if self._unit.tree.failed_backward is not None:
            self._unit.tree.warn_of_failed_backward()
        if given and self.checks_left[torch.is_grad_enabled()]:
            self._given = given if self._unit.is_idle() and len(self._unit.modules) == 1 else None

    def after(self, _module: nn.Module | None = None, *shown: Any) -> None:
        """Finish a forward that raised. See [Note: How long weights stay gathered]."""
        given, self._given = self._given, None
        if given is not None and self._unit.is_idle() and len(shown) == 3:
            self.check_arguments(self._unit, given, shown[:2], shown[2])
        state, context, self._unit.calls.has_unsharded = self._state, self._state._state_ctx, False
        if state._training_state is not FORWARD or context.iter_forward_root not in (state, None):
            return  # it has finished, or the entry unit may yet catch the exception
        if in_backward():
            return  # checkpointing ends its recomputation early by raising, and torch expects that
        forward = self._unit.tree.running_pass
        frees = forward is None or forward.has_freed_weights()
        for each in reversed((state, *context.all_states)):
            each._modules_to_run_forward.clear()
            if each._training_state is FORWARD:
                each._training_state = IDLE
                each.__dict__[UNIT].forward.finish_interrupted(frees)
        context.iter_forward_root = None
        if forward is not None:
            forward.end(backward_follows=torch.is_grad_enabled())

    def finish_interrupted(self, frees: bool) -> None:
        with (
            contextlib.nullcontext()
            if frees
            else self._unit.unsharded.not_resharding("it may be repeated")
        ):
            for group in param_groups_of(self._state):
                if group.is_unsharded and self._state._is_root is not None:
                    group._training_state = FORWARD
                    group.post_forward(None, None, None)
                group._training_state = IDLE

    def count_finished(self) -> int:
        return len(self._state._comm_ctx.post_forward_order)

    def forget_finished(self, keep: int) -> None:
        if torch.is_grad_enabled():
            return  # a rank that raised has no output to judge by, and all must prefetch alike
        finished = self._state._comm_ctx.post_forward_order
        for group in set(finished[keep:]):
            group._post_forward_indices[:] = [at for at in group._post_forward_indices if at < keep]
        del finished[keep:]

    def has_resharded_since(self, finished: int) -> bool:
        return any(map(needs_unshard, self._state._comm_ctx.post_forward_order[finished:]))
