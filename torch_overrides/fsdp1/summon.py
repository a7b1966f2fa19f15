"""Keep a unit summoned when inference runs inside ``summon_full_params``.

Stock torch reshards the unit after its forward, and the summon's write-back
then takes the shard for the whole parameter and scrambles the weights.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState

from .._patching import Function, Patcher
from .roles import Unit


def install(patcher: Patcher) -> None:
    patcher.wrap(FSDP, "forward", _staying_summoned)


def _staying_summoned(original: Function) -> Function:
    def forward(self: Unit, /, *args: Any, **kwargs: Any) -> Any:
        if self.training_state is not TrainingState.SUMMON_FULL_PARAMS or torch.is_grad_enabled():
            return original(self, *args, **kwargs)
        handle = self._handle
        run = (
            _in_low_precision
            if handle and handle._uses_param_mixed_precision
            else _on_summoned_weights
        )
        try:
            return run(self, lambda: original(self, *args, **kwargs))
        finally:
            self.training_state = TrainingState.SUMMON_FULL_PARAMS

    return forward


def _on_summoned_weights(unit: Unit, forward: Callable[[], Any]) -> Any:
    handle, unit._handle = unit._handle, None  # with no handle, torch neither gathers nor frees
    try:
        return forward()
    finally:
        unit._handle = handle


def _in_low_precision(unit: Unit, forward: Callable[[], Any]) -> Any:
    handle = unit._handle
    handle._training_state = HandleTrainingState.IDLE  # or torch would leave the inputs uncast
    summoned = getattr(handle.flat_param, "_full_prec_full_param_padded", None)
    if summoned is not None and summoned.untyped_storage().size() > 0 and handle.needs_unshard():
        # Cast here: a gather would be a collective, and would miss edits made in the summon.
        handle._alloc_padded_unsharded_flat_param().copy_(summoned)
    try:
        return forward()
    finally:
        # The full-precision copy is still allocated, so this does not communicate.
        handle._training_state = HandleTrainingState.SUMMON_FULL_PARAMS
        stream = unit._device_handle.current_stream()
        _runtime_utils._unshard(unit, handle, stream, stream)
        handle._use_unsharded_views(as_params=True)
