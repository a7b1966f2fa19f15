"""``shard.data``, which is read and assigned at any time, not only while a unit is kept."""

from __future__ import annotations

import torch

from ...core.tensors import in_backward, is_dtensor
from ...core.unit.weights import weight_of
from .copies import Computed, CopyAlias
from .operation import bookkeeping, observer_of
from .shards import note_alias


def note_taken(parameter: torch.Tensor, alias: torch.Tensor) -> None:
    weight = weight_of(parameter)
    if weight is None or not weight.unit.params.point_at_shards():
        return
    note_alias(weight, alias)
    edits = weight.unit.unsharded.watch and weight.unit.unsharded.watch.shard_edits
    if edits and not in_backward():
        with bookkeeping():
            edits.follow(alias, weight)


def assign_to_shard(parameter: torch.Tensor, value: torch.Tensor) -> bool:
    """Return False if ``parameter`` is no shard. Stock torch drops a DTensor's new values."""
    weight = weight_of(parameter)
    is_release = isinstance(value, torch.Tensor) and value.numel() == 0  # `p.data = torch.empty(0)`
    if weight is None or not isinstance(value, torch.Tensor) or is_release:
        return False
    observer = observer_of(value)
    with torch._C.DisableTorchFunctionSubclass():
        if isinstance(observer, (CopyAlias, Computed)) and not is_dtensor(value):
            value = observer.to_shard(value, is_written=False)
        before = parameter._local_tensor  # type: ignore[attr-defined]
        weight.assign_shard(value)
    if parameter._local_tensor is not before and weight.unit.unsharded.watch is not None:  # type: ignore[attr-defined]
        weight.unit.unsharded.watch.note_edit()
    return True
