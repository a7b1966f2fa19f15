"""The dtypes that buffers had before mixed precision cast them, which checkpoints restore."""

from __future__ import annotations

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp._common_utils import clean_tensor_name

from .unit import Fsdp1Unit


def original_dtypes(part: nn.Module, owner: FSDP) -> dict[str, torch.dtype]:
    """Map the names of the part's buffers to the original dtypes that ``owner`` has recorded."""
    original = dtypes_on_record(owner)
    return {
        clean_tensor_name(name): original[id(buffer)]
        for name, buffer in part.named_buffers()
        if id(buffer) in original
    }


def inherit_original_dtypes(unit: Fsdp1Unit) -> None:
    """Correct the buffer dtypes that a new unit has recorded.

    An inner unit that is initialised has cast its buffers, so the new unit saw the cast dtypes.
    """
    recorded = unit.fsdp._buffer_name_to_orig_dtype
    if not recorded:
        return
    original: dict[int, torch.dtype] = {}
    inner_units: list[FSDP] = FSDP.fsdp_modules(unit.fsdp)[1:]
    for inner in inner_units:  # the deepest, which was built first, comes last
        if inner._is_root is not None and (cast_to := inner.mixed_precision.buffer_dtype):
            cast = {id(buffer) for buffer in inner.buffers() if buffer.dtype == cast_to}
            original.update(item for item in dtypes_on_record(inner).items() if item[0] in cast)
    if not original:
        return
    for name, buffer in unit.fsdp.named_buffers():
        if id(buffer) in original and clean_tensor_name(name) in recorded:
            recorded[clean_tensor_name(name)] = original[id(buffer)]


def dtypes_on_record(fsdp: FSDP) -> dict[int, torch.dtype]:
    """Map the id of each buffer in the unit to its original dtype."""
    return {
        id(buffer): fsdp._buffer_name_to_orig_dtype.get(clean_tensor_name(name), buffer.dtype)
        for name, buffer in fsdp.named_buffers()
    }
