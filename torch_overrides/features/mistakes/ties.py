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
from .models import Place, are_in_one_model, name_of


def tie_message(*places: Place) -> str:
    names = " and ".join(sorted(name_of(*place) for place in places))
    return (
        f"{names} are tied, but are in different FSDP units, which cannot share a weight: two "
        "copies train apart, or the forward fails. Leave both modules out of the wrap policy, so "
        "that one unit owns the weight."
    )


def shard_at(holder: nn.Module, name: str) -> torch.Tensor | None:
    """Return what an optimizer must hold to train this weight; None if no unit has it now."""
    if (unit := UNITS.around(holder)) is not None:
        for place in unit.params.infos():
            if place.module is holder and place.name == name:
                return unit.params.weights[place.position].parameter
    return None


def trained_copy_of(unit: Unit, place: ParamInfo) -> Place | None:
    original = original_at(place.module, place.name)
    if original is None or not unit.params.weights[place.position].parameter.requires_grad:
        return None
    shown = place.module._parameters.get(place.name)
    for holder, name in original.places():
        was_tied_again = shown is not None and shown is holder._parameters.get(name)
        if holder is not place.module and UNITS.around(holder) is not unit and not was_tied_again:
            shard = shard_at(holder, name)
            if shard is not None and shard.requires_grad and are_in_one_model(place.module, holder):
                return holder, name
    return None


def tied_to_flat_shards(unit: Unit) -> Iterator[tuple[Place, Place]]:
    """With ``use_orig_params``, the first unit takes the weight, and the next shows its shard."""
    for holder in (
        () if unit.params.are_dtensors or unit.nesting.is_stand_in else UNITS.plain(unit.modules[0])
    ):
        for name, param in holder._parameters.items():
            weight = None if param is None else weight_of(param)
            if weight is not None and weight.unit is not unit and weight.unit.params.are_flat():
                position = weight.unit.params.weights.index(weight)
                owners = next(
                    each for each in weight.unit.params.infos() if each.position == position
                )
                yield (holder, name), (owners.module, owners.name)


def explain_failures_of_ties(unit: Unit) -> None:
    """Torch's own error, such as "mat2 must be a matrix", names neither weight nor cause."""
    for place, other in tied_to_flat_shards(unit):
        intercept(place[0], "forward", functools.partial(_explaining, tie_message(place, other)))


def _explaining(message: str, _module: nn.Module, work: Body, tensors: list[Any]) -> Any:
    try:
        return work(tensors)
    except RuntimeError as error:
        raise RuntimeError(f"{error}\ntorch_overrides: {message}") from error
