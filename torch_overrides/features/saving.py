"""Give a library's own saving function whole weights, on the one rank that writes."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import nn

from ..core.meeting import CalledOff, meeting_key_around
from ..core.registry import UNITS, walk
from ..core.tensors import is_dtensor
from .summon import full_on_the_cpu

_solo_saves_seen: collections.Counter[str] = collections.Counter()
"""By store key, how many saves without an all-gather this rank knows of. The writer counts its own
on the store, so a higher count there means that it has gone ahead without this rank."""


class Save:
    """One call that saves ``model``."""

    def __init__(self, model: nn.Module, writes: bool, shared_path: object | None) -> None:
        """``writes`` says whether this rank writes the files.

        Give ``shared_path`` if the writer may have a state dict that the other ranks lack. It then
        needs no all-gather, and tells them so under a store key that includes this path.
        """
        self._model, self._writes = model, writes
        self._key = (
            f"torch_overrides/saved/{meeting_key_around(model)}/{shared_path}"
            if shared_path
            else ""
        )

    def announce_own_state_dict(self) -> None:
        """Note that this rank saves without an all-gather, so that none waits for the writer.

        This does not wait for any other rank.
        """
        if self._key:
            _solo_saves_seen[self._key] += 1
            self._count_solo_saves(add=int(self._writes))

    @contextlib.contextmanager
    def full_weights(self, name: str, override: str) -> Iterator[None]:
        """Give the writer full weights on the CPU, unless it turns out to have saved alone."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(
                    full_on_the_cpu(
                        self._model, self._writes, name, override, self._has_writer_saved_alone
                    )
                )
            except CalledOff:
                _solo_saves_seen[self._key] += 1
            yield

    def _has_writer_saved_alone(self) -> bool:
        if not self._key or self._writes:
            return False
        return self._count_solo_saves(add=0) > _solo_saves_seen[self._key]

    def _count_solo_saves(self, add: int) -> int:
        """Add to the writer's count on the store, and return the new count."""
        return dist.distributed_c10d._get_default_store().add(self._key, add)


def has_sharded_weights_under(model: nn.Module, names: list[str]) -> bool:
    """Whether any step in the path of a sharded weight is one of ``names``."""
    infos = [info for _, owned in UNITS.owners(model) for info in owned]
    steps = {step for info in infos for step in (*UNITS.path(info.module).split("."), info.name)}
    return not steps.isdisjoint(names)


def state_gathered_by_hooks(model: nn.Module) -> dict[str, Any] | None:
    """Return the state dict if the user's own hooks make all its values full tensors, else None.

    On FSDP2, users get full weights with a state-dict hook that calls ``full_tensor()``.
    """
    has_hooks = any(module._state_dict_hooks for module in walk(model))
    if not has_hooks or not all(unit.has_dtensors for unit, _ in UNITS.owners(model)):
        return None
    state = model.state_dict()
    return None if any(map(is_dtensor, state.values())) else state
