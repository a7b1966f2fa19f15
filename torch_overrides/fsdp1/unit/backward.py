"""An FSDP1 unit's side of a backward."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import torch
from torch.autograd.graph import Node
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState
from torch.utils.hooks import RemovableHandle

from ...core.meeting import meet_to_reduce
from ...core.tensors import in_backward
from ...core.unit.backward import Backward
from ..handles import HOOK_STATE, handles_of, is_unsharded, reshards_after_forward

if TYPE_CHECKING:
    from . import Fsdp1Unit


class Fsdp1Backward(Backward):
    def __init__(self, unit: Fsdp1Unit) -> None:
        super().__init__()
        self._unit, self._fsdp = unit, unit.fsdp
        self.may_be_alone = False
        """Whether an inner call awaits a backward that one rank could run alone on stock torch."""
        self._gradient_hook: RemovableHandle | None = None
        self.has_hook_on_a_leaf = False
        """Whether the unit is frozen, and its post-backward hook is on an input that is a leaf."""

    def has_weights(self) -> bool:
        handle = self._fsdp._handle
        if not handle.uses_sharded_strategy:
            return not (handle._uses_param_mixed_precision or handle._offload_params)
        return is_unsharded(handle) and not handle._prefetched

    def prepare(self) -> None:
        fsdp = self._fsdp
        _runtime_utils._pre_backward_hook(fsdp, fsdp, fsdp._handle, None)

    def join_on_gradient(self) -> None:
        flat_param, reference = self._fsdp._handle.flat_param, weakref.ref(self._unit)

        @torch.utils.hooks.unserializable_hook
        def join(_gradient: torch.Tensor) -> None:
            if (unit := reference()) is not None:
                unit.backward._join()

        if self._gradient_hook is None and flat_param.requires_grad:
            self._gradient_hook = flat_param.register_hook(join)

    def _join(self) -> None:
        """Prepare the unit just before its gradient is accumulated, unless FSDP's hook has."""
        is_prepared = self._fsdp._handle._training_state is not HandleTrainingState.IDLE
        if (self.may_be_alone or not is_prepared) and self._fsdp._sync_gradients:
            meet_to_reduce(self._unit)
        if not is_prepared:
            self._fsdp._handle._ran_pre_backward_hook = False
            self.prepare()

    def stop_joining(self) -> None:
        if self._gradient_hook is not None:
            self._gradient_hook.remove()
        self._gradient_hook, self.may_be_alone = None, False

    def remove_post_backward_hook(self) -> None:
        flat_param, self.has_hook_on_a_leaf = self._fsdp._handle.flat_param, False
        if HOOK_STATE in flat_param.__dict__:
            flat_param.__dict__.pop(HOOK_STATE)[-1].remove()

    @torch.enable_grad()
    def reopen(self) -> None:
        """Set up the unit's backward again, after the backward of another forward has ended it."""
        fsdp, handle = self._fsdp, self._fsdp._handle
        # Unshard as a forward does, which rebuilds the parameter views that were dropped.
        handle._training_state = HandleTrainingState.FORWARD
        self.cancel()
        _runtime_utils._unshard(fsdp, handle, fsdp._unshard_stream, fsdp._pre_unshard_stream)
        _runtime_utils._register_post_backward_hook(fsdp, handle)
        handle._needs_pre_backward_unshard = handle._prefetched = True
        handle._ran_pre_backward_hook = False
        fsdp.training_state = TrainingState.IDLE

    def return_to_forward(self, backward_follows: bool) -> None:
        """Make the unit idle after a ``torch.autograd.grad`` inside another unit's forward."""
        for handle in handles_of([self._unit]):
            # If a backward follows, stock torch leaves the unit unsharded for it too.
            self._unit.make_idle(free=not backward_follows and reshards_after_forward(handle))
            handle._ran_pre_backward_hook = False  # type: ignore[attr-defined]
            handle._needs_pre_backward_unshard = True
            if "_saved_grad_shard" in handle.flat_param.__dict__ and handle.flat_param.grad is None:
                handle.flat_param.grad = handle.flat_param.__dict__.pop("_saved_grad_shard")
        finished = self._fsdp._exec_order_data.handles_post_forward_order
        if prefetched := [handle for handle in finished if handle._prefetched]:
            for unit in self._unit.tree.units or ():
                if unit.fsdp._handle in prefetched and unit.is_idle():
                    unit.make_idle(free=reshards_after_forward(unit.fsdp._handle))

    def recover(self) -> None:
        """Make the tree's units idle if its backward raised, and so was never finalised."""
        tree = self._unit.tree
        if not tree.in_backward or in_backward():
            return
        tree.failed_backward = next(iter(tree.in_backward)).path
        for unit in tree.in_backward:
            unit.make_idle()
            unit.backward.cancel()
            for flat_param in (handle.flat_param for handle in handles_of([unit])):
                flat_param.__dict__.pop("_saved_grad_shard", None)
                flat_param._post_backward_called = False  # type: ignore[attr-defined]
                for param in (flat_param, *unit.params.sharded()):
                    param.grad = None
        tree.in_backward = {}

    def has_post_backward_hook(self) -> bool:
        handle = self._fsdp._handle
        return handle is not None and HOOK_STATE in handle.flat_param.__dict__

    def node_with_post_backward_hook(self) -> Node | None:
        """Return the AccumulateGrad that has the hook. A frozen unit's hook is on its inputs."""
        hook_state = self._fsdp._handle.flat_param.__dict__.get(HOOK_STATE, ())
        return hook_state[0] if len(hook_state) == 2 else None

    def cancel(self) -> None:
        handle = self._fsdp._handle
        if handle is None or handle._training_state is HandleTrainingState.SUMMON_FULL_PARAMS:
            return
        self.remove_post_backward_hook()
        handle._needs_pre_backward_unshard = False
        if handle._skipped_use_sharded_views and handle._training_state is HandleTrainingState.IDLE:
            self._unit.make_idle(free=False)
