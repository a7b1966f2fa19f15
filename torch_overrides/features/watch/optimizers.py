"""Optimizers and gradients belong to the shards, also while ``parameters()`` shows copies."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ...core.meeting import meet
from ...core.tensors import is_dtensor
from ...core.tracing import log_once
from ...core.unit import Unit
from ...core.unit.weights import weight_of
from .copies import Copy
from .operation import observer_of
from .unit_watch import WATCHES

_SHARDS_INSTEAD = (
    "an optimizer was given weights that a forward had left gathered, and holds their shards "
    "instead: it trains the model, with gradients averaged over the ranks. To fit a layer on each "
    "rank apart, train a plain copy of it."
)


def shard_behind(tensor: Any) -> Any:
    """Return the shard of a watched copy, and anything else as it is."""
    observer = observer_of(tensor)
    shard = observer.weight.shard if type(observer) is Copy else None
    return tensor if shard is None else shard


def hidden_shards(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [shard for param in parameters if (shard := shard_behind(param)) is not param]


def parameters_to_clip(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """Put its shard in the place of each copy that has no gradient of its own."""
    shards = list(map(shard_behind, parameters))
    hidden = [shard for shard, param in zip(shards, parameters) if shard is not param]
    if not hidden:
        return parameters
    has_dtensors = any(map(is_dtensor, parameters))
    for unit in dict.fromkeys(weight.unit for weight in map(weight_of, hidden) if weight):
        if has_dtensors or unit.tree.awaiting:  # else one rank may be clipping its own copies
            reduce_unnoticed_gradients(unit, "Clipping")
    return [
        param if param.is_leaf and param.grad is not None else shard
        for shard, param in zip(shards, parameters)
    ]


def reduce_unnoticed_gradients(unit: Unit, action: str) -> None:
    """A backward that reaches a copy and no output of any unit leaves its gradient there.

    Until a step, that may be one rank's own business, such as a saliency map, or one chunk of a
    loss whose other backwards are yet to come.
    """
    if unit.gradients.are_unreduced():
        layout, caller = unit.params.data_parallel()[0], f"{action} of {unit.path}"
        meet(
            layout.process_groups,
            layout.device,
            f"reduce/{unit.meeting_key}",
            caller,
            "stale_weights",
        )
        unit.gradients.reduce()


def put_shards_in_group(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> None:
    """A copy never gets the reduced gradient. Leave out those whose shards it has already."""
    params = group["params"]
    if isinstance(params, set):
        return  # torch refuses it
    entries = group["params"] = [params] if isinstance(params, torch.Tensor) else list(params)
    unsharded = _unsharded_on_request()
    held: set[int] | None = None
    replaced = []
    for entry in entries:
        *name, param = entry if isinstance(entry, tuple) else (entry,)
        shard = unsharded.get(id(param), shard_behind(param))
        if shard is not param and held is None:
            held = {id(each) for other in optimizer.param_groups for each in other["params"]}
        if shard is param or id(shard) not in (held or ()):
            replaced.append((*name, shard) if name else shard)
            if shard is not param:
                log_once(_SHARDS_INSTEAD)
        elif name:
            group.setdefault("param_names", [])  # in case no entry is left to show that
    group["params"] = replaced


def _unsharded_on_request() -> dict[int, torch.Tensor]:
    """After ``unshard()`` the copies are not watched."""
    return {
        id(copy): weight.parameter
        for watch in WATCHES
        if watch.unit.unsharded.is_on_request
        for copy, weight in zip(watch.unit.unsharded.params(), watch.unit.params.weights)
    }


def _kept_units(optimizer: torch.optim.Optimizer) -> dict[Unit, list[torch.Tensor]]:
    """Return the kept units whose weights the optimizer holds, each with those."""
    found: dict[Unit, list[torch.Tensor]] = {}
    for group in optimizer.param_groups:
        for weight in filter(None, map(weight_of, group["params"])):
            if (
                weight.unit.unsharded.watch is not None
                and weight.unit.unsharded.watch.shard_edits is not None
            ):
                found.setdefault(weight.unit, []).append(weight.parameter)
    return found


def before_step(optimizer: torch.optim.Optimizer) -> None:
    for unit in _kept_units(optimizer):
        unit.unsharded.watch.write_back()
        reduce_unnoticed_gradients(unit, "An optimizer step")


def after_step(optimizer: torch.optim.Optimizer) -> None:
    """Fused steps change no version counter, and a rank with no gradients steps nothing."""
    for unit, params in _kept_units(optimizer).items():
        if any(param.grad is not None for param in params) or (
            any(param.requires_grad for param in params) and unit.gradients.may_be_on_other_ranks()
        ):
            unit.unsharded.watch.note_edit()
