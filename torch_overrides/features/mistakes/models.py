"""Find the plain modules that hold units, and name weights from there."""

from __future__ import annotations

import weakref

from torch import nn

from ...core.instances import existing_instances
from ...core.registry import UNITS, unwrapped, unwrapped_path, walk
from ...core.unit import Unit

Location = tuple[nn.Module, str]
"""A module, and the name of one of its parameters."""


class _PlainModels:
    """Finds the outermost modules that contain units but are not units themselves.

    No module knows its parent, so this searches all modules in the process.
    """

    def __init__(self) -> None:
        self._found: list[weakref.ref[nn.Module]] = []
        self._epoch = -1

    def find(self) -> list[nn.Module]:
        # The search is slow, so its result is cached: an unrelated optimizer must not repeat it.
        if self._epoch != UNITS.epoch:
            self._found, self._epoch = list(map(weakref.ref, self._search())), UNITS.epoch
        return [model for ref in self._found if (model := ref()) is not None]

    def note_attached(self, module: nn.Module | None) -> None:
        """Drop the cached result if a module that contains units has got a new parent."""
        if module is not None and self._epoch != -1 and UNITS.outermost(module):
            self._epoch = -1

    def _search(self) -> list[nn.Module]:
        units = [unit for unit in UNITS.all() if not unit.ancestors()]
        if not units:
            return []
        tops = [top for unit in units for top in unit.modules]
        parents: dict[int, list[nn.Module]] = {}
        for module in existing_instances(nn.Module, older=units[0].module):
            for child in vars(module).get("_modules", {}).values():
                parents.setdefault(id(child), []).append(module)
        seen = {id(parent): parent for top in tops for parent in parents.get(id(top), ())}
        ancestors = list(seen.values())
        for module in ancestors:  # the list grows as the loop climbs
            new = [parent for parent in parents.get(id(module), ()) if id(parent) not in seen]
            seen.update((id(parent), parent) for parent in new)
            ancestors += new
        return [module for module in ancestors if id(module) not in parents and module not in UNITS]


PLAIN_MODELS = _PlainModels()


def name_of(module: nn.Module, name: str) -> str:
    """Return a weight's path in the unwrapped model, also if no unit is on top of that."""
    roots = [unit.modules[0] for unit in UNITS.all() if _is_real_root(unit)]
    for model in (*PLAIN_MODELS.find(), *roots):
        for path, candidate in model.named_modules():
            if candidate is module:
                steps = unwrapped_path(filter(None, path.split(".")))
                top = type(unwrapped(model)).__name__.removeprefix("FSDP")
                return ".".join([top, *steps, name])
    return f"{UNITS.path(module)}.{name}"


def _is_real_root(unit: Unit) -> bool:
    return not unit.nesting.is_stand_in and all(up.nesting.is_stand_in for up in unit.ancestors())


def name_all(locations: list[Location]) -> str:
    """Name the first weight, and say how many more there are."""
    others = len(locations) - 1
    return name_of(*locations[0]) + (f" (and {others} more)" if others else "")


def are_in_one_model(first: nn.Module, second: nn.Module) -> bool:
    around = [*(unit.modules[0] for unit in UNITS.ancestors(first)), *PLAIN_MODELS.find()]
    return any({id(first), id(second)} <= set(map(id, walk(model))) for model in around)
