"""Give a library's own saving function whole weights, on the one rank that writes."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import nn

from ..core.meeting import CalledOff
from ..core.ranks import meeting_key_around
from ..core.registry import UNITS, walk
from ..core.tensors import is_dtensor
from .summon.context import whole_on_the_cpu

_saves_seen: collections.Counter[str] = collections.Counter()


class Save:
    """One call that saves ``model``."""

    def __init__(self, model: nn.Module, writes: bool, shared_path: object | None) -> None:
        """Give ``shared_path`` if the writer may have a state dict that the other ranks lack."""
        self._model, self._writes = model, writes
        self._key = (
            f"torch_overrides/saved/{meeting_key_around(model)}/{shared_path}"
            if shared_path
            else ""
        )

    def needs_no_help(self) -> None:
        """Tell the other ranks not to wait for this one. This waits for none of them."""
        if self._key:
            _saves_seen[self._key] += 1
            self._count_unhelped(add=int(self._writes))

    @contextlib.contextmanager
    def whole_weights(self, name: str, override: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(
                    whole_on_the_cpu(self._model, self._writes, name, override, self._is_needless)
                )
            except CalledOff:
                _saves_seen[self._key] += 1
            yield

    def _is_needless(self) -> bool:
        if not self._key or self._writes:
            return False
        return self._count_unhelped(add=0) > _saves_seen[self._key]

    def _count_unhelped(self, add: int) -> int:
        return dist.distributed_c10d._get_default_store().add(self._key, add)


def has_sharded_weights_under(model: nn.Module, names: list[str]) -> bool:
    """Whether any step in the path of a sharded weight is one of ``names``."""
    weights = [weight for _, weights in UNITS.owners(model) for weight in weights]
    steps = {step for each in weights for step in (*UNITS.path(each.module).split("."), each.name)}
    return not steps.isdisjoint(names)


def state_gathered_by_hooks(model: nn.Module) -> dict[str, Any] | None:
    """On FSDP2, users get whole weights with a state-dict hook that calls full_tensor()."""
    has_hooks = any(module._state_dict_hooks for module in walk(model))
    if not has_hooks or not all(unit.params.are_dtensors for unit, _ in UNITS.owners(model)):
        return None
    state = model.state_dict()
    return None if any(map(is_dtensor, state.values())) else state
