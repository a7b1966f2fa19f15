"""Inspect and release a unit's storage, using only attributes that stock torch has."""

from __future__ import annotations

from typing import Any

from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState

from .roles import Unit

HOOK_STATE = "_post_backward_hook_state"


def storage_is_current(handle: Any) -> bool:
    """Whether the flat parameter's buffers exist and no conversion has outdated them."""
    flat_param = handle.flat_param
    shard = getattr(flat_param, "_local_shard", None)
    if shard is None:
        return False
    if handle._training_state is not HandleTrainingState.IDLE or handle._prefetched:
        return True  # the parameter holds gathered data, which must not be taken for the shard
    if (flat_param.dtype, flat_param.device) != (shard.dtype, shard.device):
        return False
    return handle._offload_params or flat_param.data_ptr() == shard.data_ptr()


def is_gathered(handle: Any) -> bool:
    buffer = handle.flat_param.__dict__.get("_full_param_padded")
    return buffer is not None and buffer.untyped_storage().size() > 0


def is_armed(handle: Any) -> bool:
    """Whether a forward has registered the handle's post-backward hook."""
    return HOOK_STATE in handle.flat_param.__dict__


def disarm(handle: Any) -> None:
    hook_state = handle.flat_param.__dict__.pop(HOOK_STATE, None)
    if hook_state is not None:
        hook_state[-1].remove()
    handle._needs_pre_backward_unshard = False


def make_idle(unit: Unit, free: bool = True) -> None:
    """Point the unit's parameters at its shard. Never communicates."""
    unit.training_state = TrainingState.IDLE
    handle = unit._handle
    if handle is not None:
        handle._training_state = HandleTrainingState.IDLE
        _runtime_utils._reshard(
            unit, handle, free and handle.uses_sharded_strategy and not handle.needs_unshard()
        )


class Footprint:
    """What some units held before a forward, so that one with no backward can leave no trace."""

    def __init__(self, units: list[Unit]) -> None:
        self._order = units[0]._exec_order_data
        self._recorded = len(self._order.handles_post_forward_order)
        self._before = [
            (unit, is_gathered(unit._handle), is_armed(unit._handle))
            for unit in units
            if unit._handle is not None
        ]

    def erase(self) -> None:
        for unit, was_gathered, was_armed in self._before:
            handle = unit._handle
            if handle._training_state is not HandleTrainingState.IDLE:
                continue  # summoned
            if not was_armed:
                disarm(handle)
            must_free = is_gathered(handle) and not was_gathered
            if must_free or (handle._skipped_use_sharded_views and not was_armed):
                make_idle(unit, free=must_free)
        # Otherwise the next backward would prefetch by this forward's order.
        recorded = self._order.handles_post_forward_order
        for handle in recorded[self._recorded :]:
            if (handle._post_forward_index or 0) >= self._recorded:
                handle._post_forward_index = None
        del recorded[self._recorded :]
