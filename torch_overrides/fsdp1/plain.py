"""FSDP1's side of ``torch_overrides.summon_full_params``."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch.distributed.fsdp import FullStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp._common_utils import HandleTrainingState
from torch.distributed.fsdp._unshard_param_utils import FLAT_PARAM

from ..core.module_hooks import do_nothing
from ..core.registry import UNITS
from ..core.tensors import set_data
from ..patching.patcher import temporarily
from .buffer_dtypes import dtypes_on_record

if TYPE_CHECKING:
    from .unit import Fsdp1Unit

_PASSED_ON = ("named_modules", "state_dict", "load_state_dict", "apply", "_apply")


def all_gather(unit: Fsdp1Unit) -> list[torch.Tensor]:
    if (handle := unit.fsdp._handle) is None:
        return []
    if any(extension is not None for extension in handle.flat_param._param_extensions):
        raise NotImplementedError(
            f"torch_overrides cannot make plain weights of {unit.path}, which combines "
            "FullyShardedDataParallel with tensor parallelism. Use FSDP.summon_full_params."
        )
    # Clones, because torch's views share one storage, which safetensors refuses.
    with unit.full_params.summoned(writeback=False):
        infos = handle.flat_param._param_infos
        return [getattr(info.module, info.param_name).detach().clone() for info in infos]


@contextlib.contextmanager
def bypassing_fsdp(fsdp: FSDP) -> Iterator[None]:
    inner, handle = fsdp._fsdp_wrapped_module, fsdp._handle
    with contextlib.ExitStack() as stack:
        stack.enter_context(_buffers_in_full_precision(fsdp))
        stack.enter_context(
            temporarily(
                fsdp,
                why="the wrapper must pass for the module inside, and add nothing to its names",
                forward=inner.__call__,
                _state_dict_type=StateDictType.FULL_STATE_DICT,
                _state_dict_config=FullStateDictConfig(),
                **{name: getattr(inner, name) for name in _PASSED_ON},
            )
        )
        if handle is not None:
            stack.enter_context(
                temporarily(
                    handle,
                    why="neither torch's own summon nor another unit's prefetch may unshard it",
                    _training_state=HandleTrainingState.SUMMON_FULL_PARAMS,
                    _prefetched=handle._prefetched,
                    **dict.fromkeys(("pre_unshard", "unshard", "post_unshard"), do_nothing),
                )
            )
        registered = fsdp.module._parameters
        if FLAT_PARAM in registered:
            stack.callback(registered.update, {FLAT_PARAM: registered.pop(FLAT_PARAM)})
        yield


@contextlib.contextmanager
def _buffers_in_full_precision(fsdp: FSDP) -> Iterator[None]:
    low_precision = fsdp.mixed_precision.buffer_dtype
    original = dtypes_on_record(fsdp) if low_precision is not None else {}
    cast = [
        buffer
        for module in UNITS.plain(fsdp)
        for buffer in module._buffers.values()
        if buffer is not None and buffer.dtype == low_precision and id(buffer) in original
    ]
    for buffer in cast:
        set_data(buffer, buffer.to(original[id(buffer)]))
    try:
        yield
    finally:
        for buffer in cast:
            set_data(buffer, buffer.to(low_precision))
