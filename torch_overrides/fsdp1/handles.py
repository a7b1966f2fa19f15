"""Questions about a FlatParamHandle, which holds a unit's weights as one flat parameter."""

from __future__ import annotations

from typing import Any

from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState
from torch.distributed.fsdp._flat_param import FlatParamHandle

HOOK_STATE = "_post_backward_hook_state"


def storage_is_current(handle: FlatParamHandle) -> bool:
    """Return whether ``_local_shard`` exists, and no conversion like ``.to()`` has outdated it."""
    flat_param = handle.flat_param
    shard = getattr(flat_param, "_local_shard", None)
    if shard is None:
        return False
    if handle._training_state is not HandleTrainingState.IDLE or handle._prefetched:
        return True  # the parameter holds unsharded data, which must not be taken for the shard
    if (flat_param.dtype, flat_param.device) != (shard.dtype, shard.device):
        return False
    return handle._offload_params or flat_param.data_ptr() == shard.data_ptr()


def is_unsharded(handle: FlatParamHandle) -> bool:
    buffer = handle.flat_param.__dict__.get("_full_param_padded")
    return buffer is not None and buffer.untyped_storage().size() > 0


def needs_unshard(handle: FlatParamHandle | None) -> bool:
    if handle is None or not handle.uses_sharded_strategy:
        return False
    return not storage_is_current(handle) or handle.needs_unshard()


def reshards_after_forward(handle: FlatParamHandle) -> bool:
    return handle._sharding_strategy in _runtime_utils.RESHARD_AFTER_FORWARD_HANDLE_STRATEGIES


def handles_of(units: list[Any]) -> list[FlatParamHandle]:
    return [unit.fsdp._handle for unit in units if unit.fsdp._handle is not None]


def has_views(handle: FlatParamHandle) -> bool:
    """Return whether a pass has replaced the original parameters with views of the flat one."""
    views, (name, module, _) = handle.flat_param._tensors, handle.flat_param._param_infos[0]
    return bool(views) and views[0] is not None and getattr(module, name, None) is views[0]  # type: ignore[index]


def forget_order(handles: list[FlatParamHandle]) -> None:
    """Drop the handles' indices into an execution order that has been replaced."""
    for handle in handles:
        handle._pre_forward_order_index = handle._post_forward_index = None


def leaves_out_a_rank(handle: FlatParamHandle) -> bool:
    """Return whether there are trainable weights, but some rank's shard holds nothing of them."""
    flat_param, ranks = handle.flat_param, set[int]()
    params = iter(flat_param._params)  # type: ignore[arg-type]
    shard_size, start = flat_param._local_shard.numel(), 0
    for numel, is_padding in zip(flat_param._numels_with_padding, flat_param._is_padding_mask):
        if not is_padding and next(params).requires_grad and numel:
            ranks.update(range(start // shard_size, (start + numel - 1) // shard_size + 1))
        start += numel
    return 0 < len(ranks) < handle.world_size
