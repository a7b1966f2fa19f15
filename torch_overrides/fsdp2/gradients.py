"""The gradients of an FSDP2 unit."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ..core.tensors import in_backward, sharded_over
from ..core.units import LocalGradient, NotReduced
from ..patching.patcher import temporarily
from .param_groups import param_groups_of
from .unit import Fsdp2Unit


def local_gradients(unit: Fsdp2Unit, positions: list[int]) -> Iterator[LocalGradient]:
    fsdp_params = unit.fsdp_params()
    for position in positions:
        param = fsdp_params[position]
        unsharded_grad = getattr(param.__dict__.get("_unsharded_param"), "grad", None)
        if unsharded_grad is not None or param.unsharded_accumulated_grad is not None:
            raise NotReduced
        shard = param.sharded_param
        gradient = None if shard.grad is None else shard.grad._local_tensor  # type: ignore[attr-defined]
        yield LocalGradient(shard, gradient, sharded_over(shard))


def has_unreduced_gradients(unit: Fsdp2Unit) -> bool:
    for weight in unit.weights:
        unsharded = weight.param.__dict__.get("_unsharded_param")
        if unsharded is not None and unsharded.grad is not None:
            reduces = all(group.reduce_grads for group in param_groups_of(unit.state))
            return reduces and unit not in unit.tree.unsynced and not in_backward()
    return False


@contextlib.contextmanager
def no_sync(unit: Fsdp2Unit) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for param_group in param_groups_of(*(other.state for other in unit.subtree())):
            off = {"reduce_grads": False, "all_reduce_grads": False}
            stack.enter_context(
                temporarily(param_group, why="as set_requires_gradient_sync does", **off)
            )
        yield
