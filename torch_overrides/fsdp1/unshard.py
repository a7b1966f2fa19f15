"""The one wrapper around each of FSDP1's all-gathers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.distributed.fsdp import _runtime_utils

from ..core.streams import order_streams
from ..patching.patcher import Function, Patcher, require, temporarily
from .handles import has_views

BEFORE_UNSHARD: list[Callable[[Any, Any], None]] = []
"""Called with torch's state and the handle. The rank check adds itself here."""


def install(patcher: Patcher) -> None:
    require(_runtime_utils.FlatParamHandle, "pre_unshard", uses=["_skip_writeback_check"])
    patcher.wrap(
        _runtime_utils,
        "_unshard",
        _gather_after_reducing,
        takes=["state", "handle", "unshard_stream", "pre_unshard_stream"],
        rebind_in="torch.",
    )


def _gather_after_reducing(original: Function) -> Function:
    """Stock torch lets a gather, or what follows it, write a gradient that is still in use."""

    def _unshard(state: Any, handle: Any, unshard_stream: Any, pre_unshard_stream: Any) -> None:
        for check in BEFORE_UNSHARD:
            check(state, handle)
        if not handle or (handle.uses_sharded_strategy and not handle._use_orig_params):
            return original(state, handle, unshard_stream, pre_unshard_stream)
        if not (handle.uses_sharded_strategy or handle._skip_writeback_check) and has_views(handle):
            # A recomputed root prefetches a unit that is already in its backward.
            why = "torch would take the views for new parameters, and drop the optimizer's"
            with temporarily(handle, why=why, _skip_writeback_check=True):
                return _unshard(state, handle, unshard_stream, pre_unshard_stream)
        # A second gather in one backward: the first reduction may still be writing.
        is_reducing = handle.flat_param._post_backward_called
        # Torch zeroes the gradients of frozen and cleared parameters, and nothing waits for that.
        may_zero = handle.flat_param.grad is not None and not handle._offload_params
        if not (is_reducing or may_zero):
            return original(state, handle, unshard_stream, pre_unshard_stream)
        compute = state._device_handle.current_stream()
        users = (compute, state._post_backward_stream, state._all_reduce_stream)
        order_streams(first=users if is_reducing else (), then=[pre_unshard_stream])
        original(state, handle, unshard_stream, pre_unshard_stream)
        order_streams(first=[pre_unshard_stream], then=users)

    return _unshard
