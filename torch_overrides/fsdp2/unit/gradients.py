"""The gradients of an FSDP2 unit."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...core.tensors import in_backward, sharded_over
from ...core.unit.gradients import Gradients, LocalGradient, NotReduced
from ...patching.patcher import temporarily
from ..param_groups import param_groups_of

if TYPE_CHECKING:
    from . import Fsdp2Unit


class Fsdp2Gradients(Gradients):
    def __init__(self, unit: Fsdp2Unit) -> None:
        super().__init__()
        self._unit, self._state = unit, unit.state

    def may_be_on_other_ranks(self) -> bool:
        return False

    def are_unreduced(self) -> bool:
        unit = self._unit
        for weight in unit.params.weights:
            unsharded = weight.param.__dict__.get("_unsharded_param")
            if unsharded is not None and unsharded.grad is not None:
                reduces = all(group.reduce_grads for group in param_groups_of(self._state))
                return reduces and unit not in unit.tree.unsynced and not in_backward()
        return False

    def local_shards(self, positions: list[int]) -> Iterator[LocalGradient]:
        fsdp_params = self._unit.params.fsdp_params()
        for position in positions:
            param = fsdp_params[position]
            unsharded_grad = getattr(param.__dict__.get("_unsharded_param"), "grad", None)
            if unsharded_grad is not None or param.unsharded_accumulated_grad is not None:
                raise NotReduced
            shard = param.sharded_param
            gradient = None if shard.grad is None else shard.grad._local_tensor  # type: ignore[attr-defined]
            yield LocalGradient(shard, gradient, sharded_over(shard))

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for param_group in param_groups_of(*(unit.state for unit in self._unit.subtree())):
                off = {"reduce_grads": False, "all_reduce_grads": False}
                stack.enter_context(
                    temporarily(param_group, why="as set_requires_gradient_sync does", **off)
                )
            yield
