"""Let optimizers and GradScaler take a model that has both DTensors and plain parameters.

On a GPU they pass all tensors of one device and dtype to one foreach or fused operation, and
DTensor refuses a list that also holds plain tensors. So such a list is split in two.
"""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from ..core.tensors import is_compiling
from ..patching.patcher import Function, Patcher, traced

Handler = Callable[[OpOverload, Any, Any], Any]
"""Runs an operation on DTensors. It takes the operation, its ``args`` and its ``kwargs``."""

_lock = threading.RLock()


def install(patcher: Patcher) -> None:
    patcher.wrap(torch.optim.Optimizer, "_group_tensors_by_device_and_dtype", _group_by_type_too)
    # GradScaler, zero_grad() and EMAs make their own lists, for operations that work in place.
    names = [name for name in dir(torch) if re.fullmatch("_foreach_.*_", name)]
    for name in (*names, "_amp_foreach_non_finite_check_and_unscale_"):
        packet = getattr(torch.ops.aten, name)
        for overload in packet.overloads():
            _wrap_operation(patcher, getattr(packet, overload), _run_on_each_type)


def _wrap_operation(patcher: Patcher, operation: OpOverload, wrapper: Function) -> None:
    """Have DTensor call ``wrapper(original, *args, **kwargs)`` in place of ``operation``."""
    handlers: dict[OpOverload, Handler] = DTensor._op_dispatcher._custom_op_handlers  # type: ignore[assignment]
    previous = handlers.get(operation)

    def restore() -> None:
        del handlers[operation]
        if previous is not None:
            handlers[operation] = previous

    def handle(_operation: OpOverload, args: Any, kwargs: Any) -> object:
        with _lock:
            restore()  # DTensor's usual way can be reached only while it finds no handler of ours
            try:
                return wrapper(operation, *args, **kwargs)
            finally:
                handlers[operation] = handle

    handlers[operation] = handle
    patcher.on_revert(restore)


def _run_on_each_type(
    original: Function, tensors: list[torch.Tensor], *args: object, **kwargs: object
) -> None:
    chosen = [isinstance(tensor, DTensor) for tensor in tensors]
    if all(chosen) or not any(chosen):
        original(tensors, *args, **kwargs)
    else:
        # The plain tensors go first, because DTensor tells all ranks of an overflow found so far.
        for part in ([not each for each in chosen], chosen):
            lists = (
                _select(part, each) if isinstance(each, list) else each for each in (tensors, *args)
            )
            original(*lists, **kwargs)
    increment_version(tensors)  # torch counts no foreach edit that goes through DTensor


class _PlainTensorsKey(tuple):
    """A ``(device, dtype)`` that is a different key from the DTensors' ``(device, dtype)``."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


def _group_by_type_too(original: Function) -> Function:
    """Stock torch puts DTensors and plain tensors in one group, and then refuses that group."""

    @traced
    def _group_tensors_by_device_and_dtype(
        tensorlistlist: list[list[Any]], with_indices: bool = False
    ) -> dict[Any, Any]:
        if is_compiling() or len(set(map(type, tensorlistlist[0]))) < 2:
            return original(tensorlistlist, with_indices)
        groups = {}
        for key, (lists, indices) in original(tensorlistlist, with_indices).items():
            for key_type, is_dtensor in ((tuple, True), (_PlainTensorsKey, False)):
                chosen = [isinstance(param, DTensor) is is_dtensor for param in lists[0]]
                if any(chosen):
                    select = functools.partial(_select, chosen)
                    groups[key_type(key)] = (list(map(select, lists)), select(indices))
        return groups

    return _group_tensors_by_device_and_dtype


def _select(chosen: list[bool], values: list[Any]) -> list[Any]:
    return [value for value, is_chosen in zip(values, chosen) if is_chosen]
