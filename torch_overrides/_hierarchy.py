"""Weak links from modules to the units that enclose them. Knows neither FSDP API.

A link is a hint. Modules get swapped, wrapped and cut out after sharding, so
each link is checked against the module tree before it is used.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

Path = tuple[str, ...]


class _Link(NamedTuple):
    unit: weakref.ref[nn.Module]
    path: Path


class Hierarchy:
    """The live units of one FSDP API, and how they nest."""

    def __init__(self) -> None:
        self.epoch = 0
        """Rises whenever something cached about a tree of units may be out of date."""
        self._units: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        # By identity, because modules such as torchmetrics' redefine == and hash().
        self._links: dict[int, list[_Link]] = {}
        self._linked: dict[int, weakref.ref[nn.Module]] = {}
        self.originals: Any = WeakIdKeyDictionary()
        """The parameters that units were built from, where something else still holds them."""
        self.ignored: Any = WeakIdKeyDictionary()
        """The parameters that the user told FSDP to leave alone, where torch keeps no record."""
        self._listeners: list[Callable[[Any], None]] = []
        self._searched = True

    def __contains__(self, module: nn.Module) -> bool:
        return id(module) in self._units

    def __bool__(self) -> bool:
        return bool(self._units)

    def units(self) -> list[Any]:
        # valuerefs() copies in one step, so another thread may be adding units meanwhile.
        return [unit for ref in self._units.valuerefs() if (unit := ref()) is not None]

    def reaches(self, top: nn.Module) -> bool:
        """Whether ``top`` holds a unit, or a module that has been inside one."""
        return any(id(module) in self._links or module in self for module in walk(top))

    def add(self, *units: nn.Module) -> None:
        self._units.update((id(unit), unit) for unit in units)
        self._searched = False
        self.changed()
        for unit in units:
            self._link_region(unit)
        for unit in units:
            for listener in self._listeners:
                listener(unit)

    def changed(self) -> None:
        self.epoch += 1

    def clear(self) -> None:
        self._units.clear()
        self._links.clear()
        self._linked.clear()
        self.changed()

    def subscribe(self, listener: Callable[[Any], None]) -> Callable[[], None]:
        """Call ``listener`` with every unit, present and future. Returns how to stop."""
        for unit in self.units():
            listener(unit)
        self._listeners.append(listener)
        return lambda: self._listeners.remove(listener)

    def region(self, top: nn.Module) -> Iterator[tuple[Path, nn.Module]]:
        """Yield the modules below ``top``, down to and including the nearest units."""
        seen = {id(top)}
        stack: list[tuple[Path, nn.Module]] = [((), top)]
        while stack:
            path, module = stack.pop()
            if path:
                yield path, module
                if module in self:
                    continue
            for name, child in reversed(module._modules.items()):
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    stack.append(((*path, name), child))

    def outermost(self, module: nn.Module) -> list[Any]:
        """Return the units in ``module``, itself included, that no other unit in it encloses."""
        if module in self:
            return [module]
        return [inner for _, inner in self.region(module) if inner in self]

    def parents(self, module: nn.Module) -> list[Any]:
        """Return the nearest enclosing units: several if trees share ``module``."""
        found = self._verified_parents(module)
        if not found and not self._searched:
            # A new unit may have been attached to a tree that was wrapped before it.
            self._searched = True
            for unit in self.units():
                self._link_region(unit)
            found = self._verified_parents(module)
        return found

    def ancestors(self, module: nn.Module) -> list[Any]:
        """Return every enclosing unit, nearest first."""
        found = self.parents(module)
        for unit in found:
            found += [up for up in self.parents(unit) if not any(up is known for known in found)]
        return found

    def owners_outside(self, part: nn.Module) -> list[Any]:
        """Return the units outside ``part`` that may own some of its weights."""
        inside = {id(module): module for module in walk(part)}
        owners: dict[int, nn.Module] = {}
        for module in inside.values():
            for parent in self._verified_parents(module):
                if id(parent) not in inside:
                    owners.update((id(unit), unit) for unit in (parent, *self.ancestors(parent)))
        return list(owners.values())

    def _link_region(self, unit: nn.Module) -> None:
        for path, module in self.region(unit):
            if id(module) not in self._links:
                self._linked[id(module)] = weakref.ref(module, partial(self._forget, id(module)))
            links = self._links.setdefault(id(module), [])
            links[:] = [link for link in links if link.unit() is not unit]
            links.append(_Link(weakref.ref(unit), path))

    def _forget(self, key: int, _ref: object) -> None:
        self._links.pop(key, None)
        self._linked.pop(key, None)

    def _verified_parents(self, module: nn.Module) -> list[Any]:
        links = self._links.get(id(module), [])
        for link in list(links):
            unit = link.unit()
            if unit is None or _follow(unit, link.path) is not module:
                links.remove(link)
                self.changed()
                if unit is not None:
                    self._link_region(unit)  # it may only have moved, as under a checkpoint wrapper
        return [unit for link in links if (unit := link.unit()) is not None]


def walk(top: nn.Module) -> list[nn.Module]:
    """As ``top.modules()``, which a model may have shadowed with an attribute of that name."""
    found: dict[int, nn.Module] = {}
    stack: list[Any] = [top]
    while stack:
        module = stack.pop()
        if module is not None and id(module) not in found:
            found[id(module)] = module
            if module._modules:
                stack += list(module._modules.values())[::-1]
    return list(found.values())


def path_of(module: nn.Module) -> str:
    """Name ``module`` as the unwrapped model does, and the top of a model by its class."""
    steps: list[str] = []
    for units in (FSDP1_UNITS, FSDP2_UNITS):
        while parents := units.parents(module):
            link = next(each for each in units._links[id(module)] if each.unit() is parents[0])
            steps[:0], module = link.path, parents[0]
    top = module._modules.get("_fsdp_wrapped_module", module)
    wrappers = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
    name = type(top).__name__.removeprefix("FSDP")
    return ".".join([name, *(step for step in steps if step not in wrappers)])


def _follow(module: Any, path: Path) -> nn.Module | None:
    for name in path:
        module = module._modules.get(name)
        if module is None:
            break
    return module


FSDP1_UNITS = Hierarchy()
FSDP2_UNITS = Hierarchy()
