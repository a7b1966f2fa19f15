"""The dtypes that buffers had before mixed precision cast them, which checkpoints restore."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp._common_utils import clean_tensor_name

if TYPE_CHECKING:
    from .unit import Fsdp1Unit


def original_dtypes(part: nn.Module, owner: Any) -> dict[str, torch.dtype]:
    """Map the names of the part's buffers to what ``owner`` has on record for them."""
    original = dtypes_on_record(owner)
    return {
        clean_tensor_name(name): original[id(buffer)]
        for name, buffer in part.named_buffers()
        if id(buffer) in original
    }


def inherit_original_dtypes(unit: Fsdp1Unit) -> None:
    """Correct a new unit's record, which is of cast buffers if the units in it were touched."""
    recorded = unit.fsdp._buffer_name_to_orig_dtype
    if not recorded:
        return
    original: dict[int, torch.dtype] = {}
    inner_units: list[Any] = FSDP.fsdp_modules(unit.fsdp)[1:]
    for inner in inner_units:  # the deepest, which was built first, comes last
        if inner._is_root is not None and (cast_to := inner.mixed_precision.buffer_dtype):
            cast = {id(buffer) for buffer in inner.buffers() if buffer.dtype == cast_to}
            original.update(item for item in dtypes_on_record(inner).items() if item[0] in cast)
    for name, buffer in unit.fsdp.named_buffers() if original else ():
        if id(buffer) in original and clean_tensor_name(name) in recorded:
            recorded[clean_tensor_name(name)] = original[id(buffer)]


def dtypes_on_record(fsdp: Any) -> dict[int, torch.dtype]:
    """Map the id of each buffer in the unit to its original dtype."""
    return {
        id(buffer): fsdp._buffer_name_to_orig_dtype.get(clean_tensor_name(name), buffer.dtype)
        for name, buffer in fsdp.named_buffers()
    }
