"""An FSDP2 unit's side of a backward."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from ...core.module_hooks import do_nothing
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
        self._deferred_post_backward: contextlib.ExitStack | None = None
        """Closing this undoes ``keep_unsharded``."""

    def has_weights(self) -> bool:
        return all(param_group.is_unsharded for param_group in param_groups_of(self._state))

    def prepare(self) -> None:
        # A second call could repeat an explicit prefetch of a unit that has finished since.
        if any(
            param_group._training_state is not PRE_BACKWARD
            for param_group in param_groups_of(self._state)
        ):
            self._state._pre_backward(None)  # type: ignore[arg-type]

    def keep_unsharded(self) -> None:
        self.prepare()
        if self._deferred_post_backward is None:
            self._deferred_post_backward = contextlib.ExitStack()
            for param_group in param_groups_of(self._state):
                why = "the backward may come back to this unit, through none of its outputs"
                self._deferred_post_backward.enter_context(
                    temporarily(param_group, why=why, post_backward=do_nothing)
                )

    def stop_keeping(self) -> None:
        """Undo ``keep_unsharded``. Call it as a backward ends, before torch reduces the rest."""
        if self._deferred_post_backward is not None:
            self._deferred_post_backward.close()
            self._deferred_post_backward = None

    def return_to_forward(self, backward_follows: bool) -> None:
        self.stop_keeping()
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
            state.__dict__[UNIT].backward.stop_keeping()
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
