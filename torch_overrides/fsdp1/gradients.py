"""The gradients of an FSDP1 unit."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ..core.units import LocalGradient, NotReduced
from .handles import leaves_out_a_rank
from .unit import Fsdp1Unit


def local_gradients(unit: Fsdp1Unit, positions: list[int]) -> Iterator[LocalGradient]:
    handle = unit.fsdp._handle
    flat_param = handle.flat_param
    process_groups = (unit.fsdp.process_group,) if handle.uses_sharded_strategy else None
    handle._reset_flat_param_grad_info_if_needed()
    flat_grad = flat_param.grad
    if flat_grad is not None and flat_grad.shape != flat_param.shape:
        raise NotReduced
    if not handle._use_orig_params and len(positions) == len(unit.weights):
        yield LocalGradient(flat_param, flat_grad, process_groups)  # its padding is zero
        return
    for position in positions:
        info, gradient = flat_param._shard_param_infos[position], None
        if handle._use_orig_params:
            gradient = flat_param._params[position].grad
        elif flat_grad is not None and info.in_shard:
            gradient = flat_grad.narrow(0, info.offset_in_shard, info.numel_in_shard)
        yield LocalGradient(flat_param, gradient, process_groups)


def may_have_gradients_elsewhere(unit: Fsdp1Unit) -> bool:
    handle = unit.fsdp._handle
    # A rank whose trainable local shards are all empty cannot tell whether there are gradients.
    return handle._use_orig_params and (
        handle.flat_param.grad is not None or leaves_out_a_rank(handle)
    )


def no_sync(unit: Fsdp1Unit) -> contextlib.AbstractContextManager[Any]:
    return unit.fsdp.no_sync()
