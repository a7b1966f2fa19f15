"""Keep optimizers and the weights that a forward left gathered from missing each other.

A root stays gathered after its forward and skips the next gather. If no
backward freed the copy, as when validating between ``backward()`` and
``step()``, the next forward would run on the weights from before the step.
FSDP2 also shows that copy in ``parameters()``, and it never gets a gradient.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..core.compile import is_compiling, traced
from ..core.registry import UNITS
from ..core.tensors import in_backward
from ..core.unit import Unit
from ..patching.patcher import Function, Patcher


class _Owners:
    """Finds a parameter's unit by its id, so that an optimizer pays for its own parameters only."""

    def __init__(self) -> None:
        self._epoch = -1
        self._units: dict[int, weakref.ref[Unit]] = {}

    def current(self) -> dict[int, weakref.ref[Unit]]:
        if self._epoch != UNITS.epoch:
            self._epoch = UNITS.epoch
            self._units = {
                id(param): weakref.ref(unit) for unit in UNITS.all() for param in unit.parameters()
            }
        return self._units


_owners = _Owners()


def install(patcher: Patcher) -> None:
    patcher.on_revert(register_optimizer_step_post_hook(_after_step).remove)
    patcher.wrap(
        torch.optim.Optimizer,
        "add_param_group",
        _optimize_the_shards,
        takes=["self", "param_group"],
    )


def _optimize_the_shards(original: Function) -> Function:
    """After a forward, FSDP2's parameters() shows gathered copies, which never get a gradient."""

    def add_param_group(self: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
        original(self, param_group)
        *others, added = self.param_groups
        if is_compiling() or all(id(param) in _owners.current() for param in added["params"]):
            return
        shard_of = {
            key: shard for unit in UNITS.all() for key, shard in unit.gathered_copies().items()
        }
        if any(id(param) in shard_of for param in added["params"]):
            held = {id(param) for each in others for param in each["params"]}
            added["params"][:] = [shard_of.get(id(param), param) for param in added["params"]]
            is_new = [id(param) not in held for param in added["params"]]
            for key in {"params", "param_names"} & added.keys():
                added[key][:] = [each for each, keep in zip(added[key], is_new) if keep]

    return add_param_group


@traced
def _after_step(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
    if is_compiling() or in_backward():
        return
    owners = _owners.current()
    # By requires_grad, not by who has a gradient: that differs by rank.
    stepped = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    for unit in {owners[id(param)]() for param in stepped if id(param) in owners}:
        if unit is not None:
            unit.release()
