"""Keep a unit summoned when inference runs inside ``summon_full_params``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState

from ..patching.activation import ACTIVATION
from ..patching.patcher import Patcher, temporarily


def install(patcher: Patcher) -> None:
    """There is nothing to replace: the wrapper in forward.py asks whether this is active."""


def forward_in_a_summon(fsdp: FSDP, forward: Callable[[], Any]) -> Any:
    """Stock torch reshards after the forward, then writes the shard back as if it were full."""
    if torch.is_grad_enabled() or not ACTIVATION.is_active("fsdp1_summon"):
        return forward()
    state, handle = fsdp.training_state, fsdp._handle
    # A layer's summon has not initialised the unit. That needs the handle, which is hidden below.
    _runtime_utils._lazy_init(fsdp, fsdp)
    try:
        if handle and handle._uses_param_mixed_precision:
            return _in_low_precision(fsdp, forward)
        with temporarily(fsdp, why="with no handle, torch skips unshard and reshard", _handle=None):
            return forward()
    finally:
        fsdp.training_state = state


def _in_low_precision(fsdp: Any, forward: Callable[[], Any]) -> Any:
    handle = fsdp._handle
    handle._training_state = HandleTrainingState.IDLE  # or torch would leave the inputs uncast
    summoned = getattr(handle.flat_param, "_full_prec_full_param_padded", None)
    if summoned is not None and summoned.untyped_storage().size() > 0 and handle.needs_unshard():
        # Cast here: an all-gather would be a collective, and would miss edits made in the summon.
        handle._alloc_padded_unsharded_flat_param().copy_(summoned)
    try:
        return forward()
    finally:
        # The full-precision unsharded parameter is still allocated, so this does not communicate.
        handle._training_state = HandleTrainingState.SUMMON_FULL_PARAMS
        stream = fsdp._device_handle.current_stream()
        if handle.uses_sharded_strategy:
            # ``_unshard`` frees the low-precision parameter, which may be another stream's memory.
            _runtime_utils._no_dispatch_record_stream(handle.flat_param._full_param_padded, stream)
        _runtime_utils._unshard(fsdp, handle, stream, stream)
        handle._use_unsharded_views(as_params=True)
