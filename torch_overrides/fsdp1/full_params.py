"""An FSDP1 unit's weights in full precision, for summons, checkpoints and deep copies."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

import torch
from torch.distributed.fsdp import FullStateDictConfig, StateDictType, _unshard_param_utils
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp._common_utils import HandleTrainingState
from torch.distributed.fsdp._unshard_param_utils import FLAT_PARAM

from ..core.meeting import meet
from ..core.module_hooks import do_nothing
from ..core.registry import UNITS
from ..core.tensors import set_data
from ..patching.patcher import temporarily
from .buffer_dtypes import dtypes_on_record
from .handles import needs_unshard, storage_is_current
from .unit import Fsdp1Unit

_PASSED_ON = ("named_modules", "state_dict", "load_state_dict", "apply", "_apply")


def meet_to_summon(unit: Fsdp1Unit, caller: str, override: str) -> None:
    """Meet the other ranks if a summon of this unit is going to all-gather."""
    handle = unit.fsdp._handle
    # Under mixed precision a summon needs the full-precision weights, which are never kept.
    if needs_unshard(handle) or (
        handle.uses_sharded_strategy and handle._uses_param_mixed_precision
    ):
        meet(
            [unit.fsdp.process_group],
            unit.fsdp.compute_device,
            unit.meeting_key,
            caller,
            override,
        )


def summoned(
    unit: Fsdp1Unit,
    writeback: bool,
    rank0_only: bool = False,
    offload_to_cpu: bool = False,
    with_grads: bool = False,
) -> contextlib.AbstractContextManager[None]:
    """Summon the unit's own weights without initialising it, which would affect inner units."""
    if not storage_is_current(unit.fsdp._handle):
        unit.fsdp._handle.init_flat_param_attributes()
    return _unshard_param_utils._unshard_fsdp_state_params(
        unit.fsdp, unit.fsdp, writeback, rank0_only, offload_to_cpu, with_grads
    )


@contextlib.contextmanager
def saving_on_every_rank(unit: Fsdp1Unit, full_on_each: bool) -> Iterator[None]:
    config = unit.fsdp._state_dict_config
    if full_on_each and getattr(config, "rank0_only", False):
        config = dataclasses.replace(config, rank0_only=False)
    with temporarily(unit.fsdp, why="each rank checks the keys itself", _state_dict_config=config):
        with temporarily(unit, why="no rank is calling alone", is_saved_on_every_rank=True):
            yield


def all_gather(unit: Fsdp1Unit) -> list[torch.Tensor]:
    if (handle := unit.fsdp._handle) is None:
        return []
    if any(extension is not None for extension in handle.flat_param._param_extensions):
        raise NotImplementedError(
            f"torch_overrides cannot make plain weights of {unit.path}, which combines "
            "FullyShardedDataParallel with tensor parallelism. Use FSDP.summon_full_params."
        )
    # Clones, because torch's views share one storage, which safetensors refuses.
    with summoned(unit, writeback=False):
        infos = handle.flat_param._param_infos
        return [getattr(info.module, info.param_name).detach().clone() for info in infos]


@contextlib.contextmanager
def bypassing_fsdp(unit: Fsdp1Unit) -> Iterator[None]:
    fsdp = unit.fsdp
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
