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
from ...core.tensors import is_dtensor
from ...core.unit.weights import weight_of
from ..make_root.root import root_of
from ..make_root.survey import managed_elsewhere, tensors_of
from .models import PLAIN_MODELS, Place

_WAIT_SECONDS = 2.0
"""Ranks that have just finished a backward together come within a moment of each other."""


class Suspect(NamedTuple):
    key: str
    """The same on all ranks."""
    place: Place
    param: torch.Tensor
    model: nn.Module


def unowned(optimizer: Optimizer) -> list[torch.Tensor]:
    params = (param for group in optimizer.param_groups for param in group["params"])
    return [param for param in params if weight_of(param) is None and not is_dtensor(param)]


def inside_units(optimizer: Optimizer) -> list[Suspect]:
    trained = {id(param) for param in unowned(optimizer) if param.grad is not None}
    return [
        suspect
        for unit in (UNITS.all() if trained else ())
        for top in (() if unit.nesting.is_stand_in else unit.modules)
        for suspect in _suspects_in(top, trained)
    ]


def outside_units(optimizer: Optimizer) -> list[Suspect]:
    trained = {id(param) for param in unowned(optimizer) if param.grad is not None}
    if not trained or read_switch("TORCH_OVERRIDES_LIGHTNING") is False:
        return []
    return [suspect for model in PLAIN_MODELS.find() for suspect in _suspects_in(model, trained)]


def _suspects_in(top: nn.Module, trained: set[int]) -> Iterator[Suspect]:
    modules = [((), top), *(pair for pair in UNITS.region(top) if pair[1] not in UNITS)]
    found = [
        Suspect(".".join([UNITS.path(top), *path, name]), (module, name), param, top)
        for path, module in modules
        for name, param in module._parameters.items()
        if param is not None and id(param) in trained
    ]
    if found:
        outermost = (top, *(unit.modules[0] for unit in UNITS.ancestors(top)))[-1]
        made_roots = [root for _, each in modules if (root := root_of(each)) is not None]
        excused = [*managed_elsewhere(outermost), *(root.model for root in made_roots)]
        tensors = tensors_of(excused)
        skipped = set(map(id, tensors))
        # to_empty() has replaced the ignored parameters of a model that was built on meta.
        replaced = {tensor.shape for tensor in tensors if tensor.is_meta}
        for suspect in found:
            if id(suspect.param) not in skipped and suspect.param.shape not in replaced:
                yield suspect


def drifting(suspects: list[Suspect]) -> list[Place]:
    """Return those whose gradients differ by rank. The program may be averaging them itself.

    The ranks compare one number for each gradient, on the store. A rank that does not come, or
    lacks a weight, proves nothing.
    """
    if not suspects or not (layouts := data_parallel_around(suspects[0].model)):
        return []
    for group in layouts[0].process_groups:
        if group.size() == 1 or dist.get_backend(group) == "fake" or is_fake(suspects[0].param):
            continue
        sums = {each.key: _magnitude(each.param) for each in suspects}
        _, notes = attend(group, "gradients", _WAIT_SECONDS, "", Note(json.dumps(sums), ""))
        ranks = [json.loads(each.compared) for each in notes.values()]
        differing = {key for rank in ranks for key in sums if rank.get(key, sums[key]) != sums[key]}
        if differing:
            return [each.place for each in suspects if each.key in differing]
    return []


@torch.no_grad()
def _magnitude(param: torch.Tensor) -> str:
    assert param.grad is not None
    # As text, since NaN is not equal to itself.
    return repr(param.grad.abs().sum(dtype=torch.float32).item())
