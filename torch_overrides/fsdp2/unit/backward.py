"""An FSDP2 unit's side of a backward."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from ...core.module_hooks import do_nothing
from ...core.tensors import (
    in_backward,
)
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
        self._kept: contextlib.ExitStack | None = None

    def has_weights(self) -> bool:
        return all(group.is_unsharded for group in param_groups_of(self._state))

    def prepare(self) -> None:
        # A second call could repeat an explicit prefetch of a unit that has finished since.
        if any(group._training_state is not PRE_BACKWARD for group in param_groups_of(self._state)):
            self._state._pre_backward(None)

    def keep_unsharded(self) -> None:
        self.prepare()
        if self._kept is None:
            self._kept = contextlib.ExitStack()
            for group in param_groups_of(self._state):
                why = "the backward may come back to this unit, through none of its outputs"
                self._kept.enter_context(temporarily(group, why=why, post_backward=do_nothing))

    def stop_keeping(self) -> None:
        """Call at the end of a backward, before torch reduces what is left."""
        if self._kept is not None:
            self._kept.close()
            self._kept = None

    def return_to_forward(self, backward_follows: bool) -> None:
        self.stop_keeping()
        self._state._training_state = IDLE
        for group in param_groups_of(self._state):
            if group.is_unsharded:
                group._training_state = FORWARD
                group.reshard()  # if reshard_after_forward says so
            group._training_state = IDLE

    def is_expected(self) -> bool:
        return False  # FSDP2's hooks are all on the autograd graph

    def recover(self) -> None:
        """Make the tree's units idle if its backward raised, and so was never finalised."""
        context = self._state._state_ctx
        if not context.post_backward_final_callback_queued or in_backward():
            return
        context.post_backward_final_callback_queued, context.iter_forward_root = False, None
        self._unit.tree.failed_backward = context.all_states[0].__dict__[UNIT].path
        wait_for_reductions(self._state)
        for state in context.all_states:
            state._modules_to_run_forward.clear()
            state._training_state = IDLE
            state.__dict__[UNIT].backward.stop_keeping()
        for group in param_groups_of(*context.all_states):
            group._training_state, group._partial_reduce_output = IDLE, None
            if group.reshard_after_backward:
                reshard_now(group)
            for param in group.fsdp_params:
                param.sharded_param.grad = None
                if "_unsharded_param" in param.__dict__:
                    param._unsharded_param.grad = None
                if "unsharded_accumulated_grad" in param.__dict__:
                    param.unsharded_accumulated_grad = None
        if hasattr(self._state, "_reset_iter_state"):  # which knows what newer releases add
            with temporarily(
                self._state, why="torch refuses this call below a root", _is_root=True
            ):
                self._state._reset_iter_state()

    def cancel(self) -> None:
        if self._state._modules_to_run_forward:  # only some modules of a grouped unit ran
            self._state._modules_to_run_forward.clear()
            for holder in (self._state, *param_groups_of(self._state)):
                holder._training_state = IDLE
