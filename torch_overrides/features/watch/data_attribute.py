"""Handle reads and assignments of ``shard.data``, at any time, not only while a unit is kept."""

from __future__ import annotations

import torch

from ...core.tensors import in_backward, is_dtensor
from ...core.unit.weights import weight_of
from .operation import bookkeeping, observer_of
from .shards import note_alias
from .unsharded import Computed, UnshardedAlias


def note_data_read(parameter: torch.Tensor, alias: torch.Tensor) -> None:
    """Record that ``parameter.data`` returned ``alias``, through which a shard can be edited."""
    weight = weight_of(parameter)
    if weight is None or not weight.unit.params.point_at_shards():
        return
    note_alias(weight, alias)
    edits = weight.unit.unsharded.watch and weight.unit.unsharded.watch.shard_edits
    if edits and not in_backward():
        with bookkeeping():
            edits.follow(alias, weight)


def assign_to_shard(parameter: torch.Tensor, value: torch.Tensor) -> bool:
    """Do ``parameter.data = value`` for a DTensor shard, where stock torch drops the new values.

    Return False, leaving it to torch, if ``parameter`` is no shard or ``value`` is empty or no
    tensor.
    """
    weight = weight_of(parameter)
    # `p.data = torch.empty(0)` is meant to free the memory, not to give the weight new values.
    is_empty = isinstance(value, torch.Tensor) and value.numel() == 0
    if weight is None or not isinstance(value, torch.Tensor) or is_empty:
        return False
    observer = observer_of(value)
    with torch._C.DisableTorchFunctionSubclass():
        if isinstance(observer, (UnshardedAlias, Computed)) and not is_dtensor(value):
            value = observer.to_shard(value, is_written=False)
        before = parameter._local_tensor  # type: ignore[attr-defined]
        weight.assign_shard(value)
    if parameter._local_tensor is not before and weight.unit.unsharded.watch is not None:  # type: ignore[attr-defined]
        weight.unit.unsharded.watch.note_edit()
    return True
