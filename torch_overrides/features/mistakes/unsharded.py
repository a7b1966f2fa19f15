"""Find the weights of a sharded model that an optimizer trains and no unit owns."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.optim import Optimizer

from _torch_overrides_switch import read_switch

from ...core.meeting import attend
from ...core.ranks import data_parallel_around
from ...core.registry import UNITS
from ...core.rendezvous import Note
from ...core.tensors import is_dtensor, parameters_of
from ...core.unit.weights import weight_of
from ..make_root.root import root_of
from ..make_root.survey import managed_elsewhere, tensors_of
from .models import PLAIN_MODELS, Location

_WAIT_SECONDS = 2.0
"""Ranks that have just finished a backward together come within a moment of each other."""


class Suspect(NamedTuple):
    """A parameter that has a gradient, and that nothing is known to average."""

    key: str
    """Its path, which is the same on all ranks."""
    location: Location
    param: torch.Tensor
    model: nn.Module


def _unowned_with_gradients(optimizer: Optimizer) -> set[int]:
    """Return the ids of the optimizer's plain parameters that train, and that no unit owns."""
    params = parameters_of(optimizer)
    unowned = (param for param in params if weight_of(param) is None and not is_dtensor(param))
    return {id(param) for param in unowned if param.grad is not None}


def inside_units(optimizer: Optimizer) -> list[Suspect]:
    """Return the optimizer's suspects that a unit encloses but does not own."""
    trained = _unowned_with_gradients(optimizer)
    if not trained:
        return []
    suspects: list[Suspect] = []
    for unit in UNITS.all():
        if not unit.nesting.is_stand_in:
            for top in unit.modules:
                suspects += _suspects_in(top, trained)
    return suspects


def outside_units(optimizer: Optimizer) -> list[Suspect]:
    """Return the optimizer's suspects that are in a model with units, but outside all of those."""
    trained = _unowned_with_gradients(optimizer)
    # That switch is how a program says that these weights are meant to differ by rank.
    if not trained or read_switch("TORCH_OVERRIDES_LIGHTNING") is False:
        return []
    return [suspect for model in PLAIN_MODELS.find() for suspect in _suspects_in(model, trained)]


def _suspects_in(top: nn.Module, trained: set[int]) -> Iterator[Suspect]:
    """Yield the parameters under ``top`` whose ids are in ``trained``, leaving out nested units.

    Parameters that something else manages, such as ``make_root``, are left out too.
    """
    modules = [((), top), *(pair for pair in UNITS.region(top) if pair[1] not in UNITS)]
    found = [
        Suspect(".".join([UNITS.path(top), *path, name]), (module, name), param, top)
        for path, module in modules
        for name, param in module._parameters.items()
        if param is not None and id(param) in trained
    ]
    if found:
        outermost = (top, *(unit.modules[0] for unit in UNITS.ancestors(top)))[-1]
        made_roots = [root for _, module in modules if (root := root_of(module)) is not None]
        excused = [*managed_elsewhere(outermost), *(root.model for root in made_roots)]
        tensors = tensors_of(excused)
        skipped = set(map(id, tensors))
        # to_empty() has replaced the ignored parameters of a model that was built on meta.
        replaced = {tensor.shape for tensor in tensors if tensor.is_meta}
        for suspect in found:
            if id(suspect.param) not in skipped and suspect.param.shape not in replaced:
                yield suspect


def drifting(suspects: list[Suspect]) -> list[Location]:
    """Return the suspects whose gradients differ by rank. The program may average them itself.

    The ranks compare one number for each gradient, on the store. A rank that does not come, or
    lacks a weight, proves nothing.
    """
    if not suspects or not (data_parallels := data_parallel_around(suspects[0].model)):
        return []
    for process_group in data_parallels[0].process_groups:
        if (
            process_group.size() == 1
            or dist.get_backend(process_group) == "fake"
            or is_fake(suspects[0].param)
        ):
            continue
        sums = {suspect.key: _magnitude(suspect.param) for suspect in suspects}
        _, notes = attend(process_group, "gradients", _WAIT_SECONDS, "", Note(json.dumps(sums), ""))
        ranks = [json.loads(note.compared) for note in notes.values()]
        differing = {key for rank in ranks for key in sums if rank.get(key, sums[key]) != sums[key]}
        if differing:
            return [suspect.location for suspect in suspects if suspect.key in differing]
    return []


@torch.no_grad()
def _magnitude(param: torch.Tensor) -> str:
    assert param.grad is not None
    # As text, since NaN is not equal to itself.
    return repr(param.grad.abs().sum(dtype=torch.float32).item())
