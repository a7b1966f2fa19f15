"""Keep optimizers and gradients on the shards while ``parameters()`` yields unsharded ones."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ...core.meeting import meet
from ...core.tensors import is_dtensor, parameters_of
from ...core.tracing import log_once
from ...core.unit import Unit
from ...core.unit.weights import weight_of
from .operation import observer_of
from .unit_watch import WATCHES, WATCHES_OF_KEPT_UNITS
from .unsharded import UnshardedParam

_SHARDS_INSTEAD = (
    "an optimizer was given weights that a forward had left gathered, and holds their shards "
    "instead: it trains the model, with gradients averaged over the ranks. To fit a layer on each "
    "rank apart, train a plain copy of it."
)


def shard_behind(tensor: Any) -> Any:
    """Return the shard of a watched unsharded parameter, and anything else as it is."""
    observer = observer_of(tensor)
    shard = observer.weight.shard if type(observer) is UnshardedParam else None
    return tensor if shard is None else shard


def hidden_shards(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return the shards of the watched unsharded parameters among ``parameters``."""
    return [shard for param in parameters if (shard := shard_behind(param)) is not param]


def parameters_to_clip(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """Replace each unsharded parameter that has no gradient of its own with its shard."""
    shards = list(map(shard_behind, parameters))
    hidden = [shard for shard, param in zip(shards, parameters) if shard is not param]
    if not hidden:
        return parameters
    has_dtensors = any(map(is_dtensor, parameters))
    for unit in dict.fromkeys(weight.unit for weight in map(weight_of, hidden) if weight):
        # With no DTensor in the list and no backward awaited, one rank alone may be clipping its
        # own unsharded parameters, and must not wait for the others.
        if has_dtensors or unit.tree.awaiting_backward:
            reduce_unnoticed_gradients(unit, "Clipping")
    return [
        param if param.is_leaf and param.grad is not None else shard
        for shard, param in zip(shards, parameters)
    ]


def reduce_unnoticed_gradients(unit: Unit, action: str) -> None:
    """Reduce the gradients that a backward left on the unit's unsharded parameters.

    FSDP does not notice a backward that reaches such a parameter but no output of any unit. The
    reduction waits for a step or for clipping, because until then the gradient may be meant for one
    rank alone, as for a saliency map, or be one chunk of a loss whose other backwards are to come.
    """
    if unit.gradients.are_unreduced():
        data_parallel = unit.params.data_parallel()[0]
        caller = f"{action} of {unit.path}"
        meet(
            data_parallel.process_groups,
            data_parallel.device,
            f"reduce/{unit.meeting_key}",
            caller,
            "stale_weights",
        )
        unit.gradients.reduce()


def put_shards_in_param_group(
    optimizer: torch.optim.Optimizer, param_group: dict[str, Any]
) -> None:
    """Replace unsharded parameters, which never get the reduced gradient, with their shards.

    Leave out any whose shard the optimizer already holds.
    """
    params = param_group["params"]
    if isinstance(params, set):
        return  # torch refuses it
    entries = param_group["params"] = [params] if isinstance(params, torch.Tensor) else list(params)
    unsharded = _unsharded_on_request()
    held: set[int] | None = None
    replaced = []
    for entry in entries:
        *name, param = entry if isinstance(entry, tuple) else (entry,)
        shard = unsharded.get(id(param), shard_behind(param))
        if shard is not param and held is None:
            held = set(map(id, parameters_of(optimizer)))
        if shard is param or id(shard) not in (held or ()):
            replaced.append((*name, shard) if name else shard)
            if shard is not param:
                log_once(_SHARDS_INSTEAD)
        elif name:
            param_group.setdefault("param_names", [])  # in case no named entry is left
    param_group["params"] = replaced


def _unsharded_on_request() -> dict[int, torch.Tensor]:
    """Return the shard for the id of each parameter from ``unshard()``, which is not watched."""
    return {
        id(unsharded): weight.parameter
        for watch in WATCHES
        if watch.unit.unsharded.user_asked_for_them
        for unsharded, weight in zip(watch.unit.unsharded.params(), watch.unit.params.weights)
    }


def _kept_units(optimizer: torch.optim.Optimizer) -> dict[Unit, list[torch.Tensor]]:
    """Return the optimizer's parameters that belong to kept units, by unit."""
    found: dict[Unit, list[torch.Tensor]] = {}
    if not WATCHES_OF_KEPT_UNITS:
        return found
    for weight in filter(None, map(weight_of, parameters_of(optimizer))):
        watch = weight.unit.unsharded.watch
        if watch is not None and watch.shard_edits is not None:
            found.setdefault(weight.unit, []).append(weight.parameter)
    return found


def before_step(optimizer: torch.optim.Optimizer) -> None:
    """Bring the shards of kept units, and their gradients, up to date for the step."""
    for unit in _kept_units(optimizer):
        unit.unsharded.watch.write_back()
        reduce_unnoticed_gradients(unit, "An optimizer step")


def after_step(optimizer: torch.optim.Optimizer) -> None:
    """Make the kept units that the step has changed stale, on all ranks alike.

    Version counters cannot tell: a fused step changes none, and a rank with no gradients steps
    nothing.
    """
    for unit, params in _kept_units(optimizer).items():
        if any(param.grad is not None for param in params) or (
            any(param.requires_grad for param in params) and unit.gradients.may_be_on_other_ranks()
        ):
            unit.unsharded.watch.note_edit()
