"""Find weights that were one parameter before sharding, and are now in different units."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ...core.originals import original_at
from ...core.registry import UNITS
from ...core.unit import Unit
from ...core.unit.calls import Body
from ...core.unit.params import ParamInfo
from ...core.unit.weights import weight_of
from ..interception import intercept
from .models import Location, are_in_one_model, name_of


def tie_message(*locations: Location) -> str:
    names = " and ".join(sorted(name_of(*location) for location in locations))
    return (
        f"{names} are tied, but are in different FSDP units, which cannot share a weight: two "
        "copies train apart, or the forward fails. Leave both modules out of the wrap policy, so "
        "that one unit owns the weight."
    )


def shard_at(module: nn.Module, name: str) -> torch.Tensor | None:
    """Return what an optimizer must hold to train this weight; None if no unit has it now."""
    if (unit := UNITS.around(module)) is not None:
        for info in unit.params.infos():
            if info.module is module and info.name == name:
                return unit.params.weights[info.position].parameter
    return None


def tied_weight_in_another_unit(unit: Unit, info: ParamInfo) -> Location | None:
    """Return where another unit of the same model trains a weight that was tied to ``info``."""
    original = original_at(info.module, info.name)
    if original is None or not unit.params.weights[info.position].parameter.requires_grad:
        return None
    shown = info.module._parameters.get(info.name)
    for module, name in original.locations():
        was_tied_again = shown is not None and shown is module._parameters.get(name)
        if module is not info.module and UNITS.around(module) is not unit and not was_tied_again:
            shard = shard_at(module, name)
            if shard is not None and shard.requires_grad and are_in_one_model(info.module, module):
                return module, name
    return None


def tied_to_flat_shards(unit: Unit) -> Iterator[tuple[Location, Location]]:
    """Yield each parameter in ``unit`` that is another FSDP1 unit's shard, and its location there.

    With ``use_orig_params``, the first unit takes a tied weight, and the modules of the next are
    left with its flat shard.
    """
    if unit.params.are_dtensors or unit.nesting.is_stand_in:
        return
    for module in UNITS.plain(unit.modules[0]):
        for name, param in module._parameters.items():
            weight = None if param is None else weight_of(param)
            if weight is not None and weight.unit is not unit and weight.unit.params.are_flat():
                position = weight.unit.params.weights.index(weight)
                in_owner = next(
                    info for info in weight.unit.params.infos() if info.position == position
                )
                yield (module, name), (in_owner.module, in_owner.name)


def explain_failures_of_ties(unit: Unit) -> None:
    """Add the explanation to the error that a forward with such a shard raises.

    Torch's own error, such as "mat2 must be a matrix", names neither weight nor cause.
    """
    for location, other in tied_to_flat_shards(unit):
        handler = functools.partial(_explaining, tie_message(location, other))
        intercept(location[0], "forward", handler)


def _explaining(message: str, _module: nn.Module, body: Body, tensors: list[Any]) -> Any:
    try:
        return body(tensors)
    except RuntimeError as error:
        raise RuntimeError(f"{error}\ntorch_overrides: {message}") from error
