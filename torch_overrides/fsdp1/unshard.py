"""The one wrapper around each of FSDP1's all-gathers."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._flat_param import FlatParamHandle

from ..core.streams import order_streams
from ..patching.patcher import Function, Patcher, require, temporarily
from .handles import has_views

BEFORE_UNSHARD: list[Callable[[FSDP, FlatParamHandle | None], None]] = []
"""Called with torch's state and the handle. The rank check adds itself here."""


def install(patcher: Patcher) -> None:
    require(_runtime_utils.FlatParamHandle, "pre_unshard", uses=["_skip_writeback_check"])
    patcher.wrap(
        _runtime_utils,
        "_unshard",
        _unshard_after_reducing,
        takes=["state", "handle", "unshard_stream", "pre_unshard_stream"],
        rebind_in="torch.",
    )


def _unshard_after_reducing(original: Function) -> Function:
    """Stock torch lets an unshard, or what follows it, write a gradient that is still in use."""

    def _unshard(
        state: FSDP,
        handle: FlatParamHandle | None,
        unshard_stream: torch.Stream,
        pre_unshard_stream: torch.Stream,
    ) -> None:
        for check in BEFORE_UNSHARD:
            check(state, handle)
        if not handle or (handle.uses_sharded_strategy and not handle._use_orig_params):
            original(state, handle, unshard_stream, pre_unshard_stream)
            return
        if not (handle.uses_sharded_strategy or handle._skip_writeback_check) and has_views(handle):
            # A recomputed root prefetches a unit that is already in its backward.
            why = "torch would take the views for new parameters, and drop the optimizer's"
            with temporarily(handle, why=why, _skip_writeback_check=True):
                _unshard(state, handle, unshard_stream, pre_unshard_stream)
                return
        # At a unit's second unshard in one backward, its first reduction may still be writing.
        is_reducing = handle.flat_param._post_backward_called  # type: ignore[attr-defined]
        # Torch zeroes the gradients of frozen and cleared parameters, and nothing waits for that.
        may_zero = handle.flat_param.grad is not None and not handle._offload_params
        if not (is_reducing or may_zero):
            original(state, handle, unshard_stream, pre_unshard_stream)
            return
        compute = state._device_handle.current_stream()
        gradient_streams = (compute, state._post_backward_stream, state._all_reduce_stream)
        order_streams(first=gradient_streams if is_reducing else (), then=[pre_unshard_stream])
        original(state, handle, unshard_stream, pre_unshard_stream)
        order_streams(first=[pre_unshard_stream], then=gradient_streams)

    return _unshard
