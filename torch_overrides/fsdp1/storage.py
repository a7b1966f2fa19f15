"""Inspect and release a unit's storage, using only attributes that stock torch has."""

from __future__ import annotations

from typing import Any

from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState

from .._hierarchy import path_of
from .._meeting import meet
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


def must_gather(unit: Unit) -> bool:
    handle = unit._handle
    if handle is None or not handle.uses_sharded_strategy:
        return False
    return not storage_is_current(handle) or handle.needs_unshard()


def reshards_after_forward(handle: Any) -> bool:
    return handle._sharding_strategy in _runtime_utils.RESHARD_AFTER_FORWARD_HANDLE_STRATEGIES


def meet_ranks(unit: Unit, caller: str, override: str) -> None:
    meet([unit.process_group], unit.compute_device, path_of(unit), caller, override)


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
    """What a forward sets up for its backward, so that it can be undone if none will follow."""

    def __init__(self, units: list[Unit]) -> None:
        self._order = units[0]._exec_order_data
        self._recorded = len(self._order.handles_post_forward_order)
        self._unarmed = [
            unit for unit in units if unit._handle is not None and not is_armed(unit._handle)
        ]

    def erase(self) -> None:
        for unit in self._unarmed:
            handle = unit._handle
            if handle._training_state is HandleTrainingState.IDLE:  # else summoned
                disarm(handle)
                if handle._skipped_use_sharded_views:
                    make_idle(unit, free=False)
        # Otherwise the next backward would prefetch by this forward's order.
        recorded = self._order.handles_post_forward_order
        for handle in recorded[self._recorded :]:
            if (handle._post_forward_index or 0) >= self._recorded:
                handle._post_forward_index = None
        del recorded[self._recorded :]
