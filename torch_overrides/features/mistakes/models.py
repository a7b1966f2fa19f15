"""Find the plain modules that hold units, and name weights from there."""

from __future__ import annotations

import weakref

from torch import nn

from ...core.registry import UNITS, existing_instances, unwrapped, unwrapped_path, walk
from ...core.unit import Unit

Place = tuple[nn.Module, str]
"""A module, and the name of one of its parameters."""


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
        units = [unit for unit in UNITS.all() if not unit.ancestors()]
        tops = [top for unit in units for top in unit.modules]
        parents: dict[int, list[nn.Module]] = {}
        for module in existing_instances(nn.Module, older=units[0].module) if units else ():
            for child in vars(module).get("_modules", {}).values():
                parents.setdefault(id(child), []).append(module)
        around = {id(each): each for top in tops for each in parents.get(id(top), ())}
        climbing = list(around.values())
        for module in climbing:
            new = [each for each in parents.get(id(module), ()) if id(each) not in around]
            around.update((id(each), each) for each in new)
            climbing += new
        return [each for each in climbing if id(each) not in parents and each not in UNITS]


PLAIN_MODELS = _PlainModels()


def name_of(module: nn.Module, name: str) -> str:
    """Return a weight's path in the unwrapped model, also if no unit is on top of that."""
    roots = [unit.modules[0] for unit in UNITS.all() if _is_real_root(unit)]
    for model in (*PLAIN_MODELS.find(), *roots):
        for path, each in model.named_modules():
            if each is module:
                steps = unwrapped_path(filter(None, path.split(".")))
                top = type(unwrapped(model)).__name__.removeprefix("FSDP")
                return ".".join([top, *steps, name])
    return f"{UNITS.path(module)}.{name}"


def _is_real_root(unit: Unit) -> bool:
    return not unit.nesting.is_stand_in and all(up.nesting.is_stand_in for up in unit.ancestors())


def name_all(places: list[Place]) -> str:
    others = len(places) - 1
    return name_of(*places[0]) + (f" (and {others} more)" if others else "")


def are_in_one_model(first: nn.Module, second: nn.Module) -> bool:
    around = [*(unit.modules[0] for unit in UNITS.ancestors(first)), *PLAIN_MODELS.find()]
    return any({id(first), id(second)} <= set(map(id, walk(model))) for model in around)
