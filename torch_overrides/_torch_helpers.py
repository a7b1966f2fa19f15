"""Small questions about torch that several overrides ask."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.utils import _apply_to_tensors


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def tensors_in(container: Any) -> list[torch.Tensor]:
    """Return the tensors that FSDP would find in ``container``."""
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    _apply_to_tensors(note, container)
    return found


def expects_backward(output: Any) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(output))


def existing_instances(cls: type) -> list[Any]:
    """Find the FSDP objects that were built before the overrides applied."""
    if not dist.is_initialized():  # then there are none, and the search is not free
        return []
    return [found for found in gc.get_objects() if issubclass(type(found), cls)]


def split_off_tensors(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], Callable[[list[Any]], tuple[list[Any], dict[str, Any]]]]:
    """Return the arguments that hold tensors, and a function that puts new ones in their place.

    FSDP rebuilds the containers it moves and casts, which would turn an argument
    such as transformers' ``LogitsProcessorList`` into a plain list.
    """
    values = dict([*enumerate(args), *kwargs.items()])
    keys = [key for key, value in values.items() if tensors_in(value)]

    def merge(replacements: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        merged = {**values, **dict(zip(keys, replacements))}
        return [merged[index] for index in range(len(args))], {key: merged[key] for key in kwargs}

    return [values[key] for key in keys], merge


def full_tensor(value: Any) -> torch.Tensor:
    """Gather a ShardedTensor or DTensor on every rank; return other tensors as they are."""
    if hasattr(value, "full_tensor"):
        return value.full_tensor()
    if not is_sharded_tensor(value):
        return value
    group = value._process_group
    device = dist.distributed_c10d._get_pg_default_device(group)
    # ShardedTensor.gather() serves one rank only. The shards are disjoint, so a sum is exact.
    whole = torch.zeros(value.size(), dtype=value.dtype, device=device)
    for shard in value.local_shards():
        spans = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes)
        whole[tuple(slice(start, start + size) for start, size in spans)] = shard.tensor
    dist.all_reduce(whole, group=group)
    return whole


def is_sharded_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(type(value), "local_shards")


def is_dtensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(type(value), "to_local")
