"""Find the weights of a sharded model that an optimizer trains and no unit owns."""

from __future__ import annotations

import json
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from _torch_overrides_switch import read_switch

from ...core.meeting import attend
from ...core.ranks import layouts_around
from ...core.registry import UNITS, existing_instances, unwrapped_path
from ...core.rendezvous import Note
from ...core.tensors import is_dtensor
from ...core.weights import weight_of
from ..make_root.root import root_of
from ..make_root.survey import managed_elsewhere, tensors_of

_WAIT_SECONDS = 2.0
"""Ranks that have just averaged their gradients by hand come within a moment of each other."""


class Suspect(NamedTuple):
    name: str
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
        for top in (() if unit.stands_in else unit.modules)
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
        Suspect(".".join([UNITS.path(top), *unwrapped_path(path), name]), param, top)
        for path, module in modules
        for name, param in module._parameters.items()
        if param is not None and id(param) in trained
    ]
    if found:
        outermost = (top, *(unit.modules[0] for unit in UNITS.ancestors(top)))[-1]
        made_roots = [root for _, each in modules if (root := root_of(each)) is not None]
        excused = [*managed_elsewhere(outermost), *(root.model for root in made_roots)]
        skipped = set(map(id, tensors_of(excused)))
        yield from (suspect for suspect in found if id(suspect.param) not in skipped)


def drifting(suspects: list[Suspect]) -> list[str]:
    """Name those whose gradients differ by rank. The program may be averaging them itself.

    The ranks compare one number for each gradient, on the store.
    """
    if not suspects or not (layouts := layouts_around(suspects[0].model)):
        return []
    sums = {each.name: _magnitude(each.param) for each in suspects}
    for group in layouts[0].groups:
        note = Note(json.dumps(sums), "")
        missing, notes = attend(group, "gradients", _WAIT_SECONDS, "", note)
        others = [json.loads(each.compared) for each in notes.values()]
        differ = [name for name in sums if any(each.get(name) != sums[name] for each in others)]
        if missing or differ:
            return differ or list(sums)
    return []


@torch.no_grad()
def _magnitude(param: torch.Tensor) -> str:
    assert param.grad is not None
    # As text, since NaN is not equal to itself.
    return repr(param.grad.abs().sum(dtype=torch.float32).item())


class _PlainModels:
    """The outermost modules that hold units and are none. No module knows its parent."""

    def __init__(self) -> None:
        self._found: list[weakref.ref[nn.Module]] = []
        self._epoch = -1

    def find(self) -> list[nn.Module]:
        if (
            self._epoch != UNITS.epoch
        ):  # the search is slow, so an unrelated optimizer must not repeat it
            self._found, self._epoch = list(map(weakref.ref, self._search())), UNITS.epoch
        return [model for ref in self._found if (model := ref()) is not None]

    def note_attached(self, module: nn.Module | None) -> None:
        if module is not None and self._epoch != -1 and UNITS.outermost(module):
            self._epoch = -1

    def _search(self) -> list[nn.Module]:
        parents: dict[int, list[nn.Module]] = {}
        for module in existing_instances(nn.Module):
            for child in vars(module).get("_modules", {}).values():
                parents.setdefault(id(child), []).append(module)
        tops = [top for unit in UNITS.all() if not unit.ancestors() for top in unit.modules]
        around = {id(each): each for top in tops for each in parents.get(id(top), ())}
        climbing = list(around.values())
        for module in climbing:
            new = [each for each in parents.get(id(module), ()) if id(each) not in around]
            around.update((id(each), each) for each in new)
            climbing += new
        return [each for each in climbing if id(each) not in parents and each not in UNITS]


PLAIN_MODELS = _PlainModels()
