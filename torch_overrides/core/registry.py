"""Which modules are units, and which unit encloses each module.

Links point from a module up to its unit, weakly. A link is only a hint: modules get swapped,
wrapped and cut out after sharding, so each is checked against the module tree before it is used.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.distributed import fsdp
from torch.utils.weak import WeakIdKeyDictionary

from ..patching.activation import ACTIVATION, require_active, status
from .units import ParamInfo, Unit

Path = tuple[str, ...]
U = TypeVar("U", bound=Unit)
_WRAPPER_STEPS = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
_API_CLASS_NAMES = ("FullyShardedDataParallel", "FSDPModule")


class _Link(NamedTuple):
    top: weakref.ref[nn.Module]
    """The enclosing unit's module."""
    path: Path
    """The names of the submodules that lead from ``top`` down to the linked module."""


class Registry:
    """All live units of the process.

    Modules are compared by identity, because some, such as torchmetrics', redefine == and hash().
    """

    def __init__(self) -> None:
        self.epoch = 0
        """Rises whenever something cached about a tree of units may be out of date."""
        self.ignored = WeakIdKeyDictionary()
        """Maps a unit's module to the tensors that FSDP was told to ignore. The tensors are held
        strongly, because ``module.to()`` refuses a DTensor that has a weak reference."""
        self.listeners: list[Callable[[Unit], None]] = []
        self.fsdp2_class_listeners: list[Callable[[type], None]] = []
        """Called with each class that fully_shard makes, which it does after adding the unit."""
        self._units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
        self._links: dict[int, list[_Link]] = {}
        self._linked: dict[int, weakref.ref[nn.Module]] = {}
        self._unsearched: set[int] = set()
        """The ids of the units' modules that were added since all links were last renewed."""

    def __contains__(self, module: nn.Module) -> bool:
        return id(module) in self._units

    def __bool__(self) -> bool:
        return bool(self._units)

    def of(self, module: nn.Module) -> Unit | None:
        """Return the unit that ``module`` itself is, if any."""
        return self._units.get(id(module))

    def around(self, module: nn.Module) -> Unit | None:
        """Return the unit that ``module`` is or, failing that, the nearest that encloses it."""
        return self.of(module) or next(iter(self.parents(module)), None)

    def all(self, kind: type = object) -> list[Any]:
        # valuerefs() copies in one step, so another thread may be adding units meanwhile.
        units = dict.fromkeys(ref() for ref in self._units.valuerefs())
        return [unit for unit in units if unit is not None and isinstance(unit, kind)]

    def add(self, *units: Unit) -> None:
        self._units.update((id(module), unit) for unit in units for module in unit.modules)
        self._unsearched.update(id(module) for unit in units for module in unit.modules)
        self.epoch += 1
        for unit in units:
            self._link_regions(*unit.modules)
        for unit in units:
            for listener in self.listeners:
                listener(unit)

    def remove(self, unit: Unit) -> None:
        for module in unit.modules:
            del self._units[id(module)]
        self.epoch += 1

    def subscribe(self, listener: Callable[[Any], None], kind: type = object) -> Callable[[], None]:
        """Call ``listener`` with each existing and future unit of a kind.

        Return a function that unsubscribes.
        """

        def listen(unit: Unit) -> None:
            if isinstance(unit, kind):
                listener(unit)

        for unit in self.all(kind):
            listener(unit)
        self.listeners.append(listen)
        return partial(self.listeners.remove, listen)

    def subscribe_to_fsdp2_classes(self, listener: Callable[[type], None]) -> Callable[[], None]:
        """As ``subscribe``, for the classes that fully_shard makes and reuses."""
        classes: list[type] = [fsdp.FSDPModule] if hasattr(fsdp, "FSDPModule") else []
        for cls in classes:
            classes += cls.__subclasses__()
            listener(cls)
        self.fsdp2_class_listeners.append(listener)
        return partial(self.fsdp2_class_listeners.remove, listener)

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
            for name, child in list(module._modules.items())[::-1]:
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    stack.append(((*path, name), child))

    def plain(self, top: nn.Module) -> list[nn.Module]:
        """Return ``top`` and the modules below it that are in no further unit."""
        return [top, *(module for _, module in self.region(top) if module not in self)]

    def outermost(self, top: nn.Module) -> list[nn.Module]:
        """Return the modules of the outermost units in ``top``, which may be ``top`` itself."""
        if top in self:
            return [top]
        return [module for _, module in self.region(top) if module in self]

    def within(self, *tops: nn.Module) -> list[Unit]:
        """Return every unit in ``tops``, including any that is one of ``tops`` itself."""
        units = dict.fromkeys(self.of(module) for top in tops for module in walk(top))
        return [unit for unit in units if unit is not None]

    def parents(self, module: nn.Module) -> list[Unit]:
        """Return the nearest enclosing units: several if trees share ``module``."""
        if not (links := self._verified_links(module)) and id(module) in self._unsearched:
            # A new unit may have been attached to a tree that was wrapped before it.
            self._unsearched.clear()
            self._link_regions(*(top for unit in self.all() for top in unit.modules))
            links = self._verified_links(module)
        return [self._units[id(link.top())] for link in links]

    def ancestors(self, *modules: nn.Module) -> list[Unit]:
        """Return every enclosing unit, nearest first."""
        found = list(dict.fromkeys(unit for module in modules for unit in self.parents(module)))
        for unit in found:
            found += [up for top in unit.modules for up in self.parents(top) if up not in found]
        return found

    def owners_outside(self, part: nn.Module) -> list[tuple[Unit, list[ParamInfo]]]:
        """Return each unit outside ``part`` that owns weights of it, with those weights."""
        inside = {id(module): module for module in walk(part)}
        around = [
            module
            for key, module in inside.items()
            if key in self._links
            and any(id(link.top()) not in inside for link in self._verified_links(module))
        ]
        outside = [unit for unit in self.ancestors(*around) if id(unit.modules[0]) not in inside]
        owned = (
            (unit, [info for info in unit.param_infos() if id(info.module) in inside])
            for unit in outside
        )
        return [(unit, infos) for unit, infos in owned if infos]

    def owners(self, part: nn.Module) -> list[tuple[Unit, list[ParamInfo]]]:
        """Return each unit in or around ``part`` that owns weights of it, with those weights."""
        inside = {id(module) for module in walk(part)}
        owned = {
            unit: [info for info in unit.param_infos() if id(info.module) in inside]
            for unit in self.within(part)
        }
        owned.update(self.owners_outside(part))
        return [(unit, infos) for unit, infos in owned.items() if infos]

    def path(self, module: nn.Module) -> str:
        """Name ``module`` as the unwrapped model does, starting from the model's class."""
        steps: list[str] = []
        while (parents := self.parents(module)) and not parents[0].is_hidden_root:
            link = self._links[id(module)][0]
            steps[:0], module = link.path, link.top() or module
        if parents:  # the path from a hidden root leads through its child ``model``
            path = self._links[id(module)][0].path
            steps[:0] = path[path.index("model") + 1 :]
            module = parents[0].module.get_submodule("model")
        unit = self.of(module)
        name = type(module if unit is None else unit.module).__name__.removeprefix("FSDP")
        return ".".join([name, *unwrapped_path(steps)])

    def _link_regions(self, *tops: nn.Module) -> None:
        """Link each module in the ``region`` of each of ``tops`` up to that top."""
        for top in tops:
            for path, module in self.region(top):
                if id(module) not in self._links:
                    self._linked[id(module)] = weakref.ref(
                        module, partial(self._forget, id(module))
                    )
                links = self._links.setdefault(id(module), [])
                links[:] = [link for link in links if link.top() is not top]
                links.append(_Link(weakref.ref(top), path))

    def _forget(self, key: int, _ref: object) -> None:
        del self._links[key], self._linked[key]

    def _verified_links(self, module: nn.Module) -> list[_Link]:
        """Return the links of ``module``, after dropping those that no longer lead to it."""
        links = self._links.get(id(module), [])
        for link in list(links):
            top = link.top()
            if top is None or top not in self or _follow(top, link.path) is not module:
                links[:] = [other for other in links if other is not link]
                self.epoch += 1
                if top is not None and top in self:
                    self._link_regions(top)  # it may only have moved, as under a checkpoint wrapper
        return links


UNITS = Registry()


class RegisteredUnit(Unit):
    """The methods of ``Unit`` that the registry can answer for both APIs."""

    @property
    def path(self) -> str:
        return UNITS.path(self.modules[0])

    def ancestors(self: U) -> list[U]:
        return [unit for unit in UNITS.ancestors(*self.modules) if isinstance(unit, type(self))]

    def subtree(self: U) -> list[U]:
        return [unit for unit in UNITS.within(*self.modules) if isinstance(unit, type(self))]


def owns_weights_of(unit: Unit, module: nn.Module) -> bool:
    """Return whether ``module`` has weights of ``unit``, and the user has replaced none."""
    inside = {id(inner) for inner in UNITS.plain(module)}
    infos = [info for info in unit.param_infos() if id(info.module) in inside]
    return bool(infos) and all(map(unit.still_owns, infos))


def is_wrapper(module: nn.Module) -> bool:
    """Return whether ``module`` is an FSDP1 wrapper."""
    unit = UNITS.of(module)
    return unit is not None and unit.module is not module and len(unit.modules) == 1


def defines(module: nn.Module, name: str) -> bool:
    """Return whether ``module`` has the method itself. An FSDP1 wrapper only forwards look-ups."""
    method = module.__dict__.get(name) or getattr(type(module), name, None)
    return callable(method) and not is_wrapper(module)


def walk(top: nn.Module) -> list[nn.Module]:
    """Return what ``top.modules()`` yields. A model may have shadowed that method."""
    found: dict[int, nn.Module] = {}
    stack: list[nn.Module | None] = [top]
    while stack:
        module = stack.pop()
        if module is not None and id(module) not in found:
            found[id(module)] = module
            stack += list(module._modules.values())[::-1]
    return list(found.values())


def unwrapped_path(steps: Iterable[str]) -> list[str]:
    return [step for step in steps if step not in _WRAPPER_STEPS]


def unwrapped(module: nn.Module) -> nn.Module:
    """Look through the wrappers of FSDP1, activation checkpointing and torch.compile."""
    inner = next(
        (module._modules[step] for step in _WRAPPER_STEPS if step in module._modules), None
    )
    return module if inner is None else unwrapped(inner)


def _follow(module: Any, path: Path) -> nn.Module | None:
    for name in path:
        module = module._modules[name] if name in module._modules else None  # noqa: SIM401 (TorchScript)
        if module is None:
            break
    return module


def require_for(model: nn.Module, caller: str, fsdp1: str, fsdp2: str) -> None:
    """Raise unless the overrides that the public function ``caller`` needs for ``model`` work.

    ``fsdp1`` and ``fsdp2`` name the override that it needs on each API.
    """
    if not isinstance(model, nn.Module):
        return
    units = [*UNITS.within(model), *UNITS.ancestors(model)]
    needed = {fsdp2 if unit.has_dtensors else fsdp1 for unit in units}
    # Tell the API by class, since the registry has no units that were made with the overrides off.
    unknown = [module for module in UNITS.plain(model) if module not in UNITS]
    classes = {base.__name__ for module in unknown for base in type(module).__mro__}
    missed = [name for name, cls in zip((fsdp1, fsdp2), _API_CLASS_NAMES) if cls in classes]
    is_missed = missed or (not units and vars(model).get("_is_fsdp_managed_module"))
    if not units and not missed and (is_missed or not ACTIVATION.is_active(fsdp2)):
        needed = {name for name in (fsdp1, fsdp2) if status()[name].state != "absent"}
    for name in sorted({*needed, *missed}):
        require_active(name, caller)
    if is_missed:
        raise RuntimeError(
            f"torch_overrides.{caller} cannot take this {type(model).__name__}, which was sharded "
            "while the overrides were off. Import torch_overrides before sharding it."
        )


# The parameters that FSDP replaced with shards, of which stock torch keeps no record


class Original:
    """A record of one parameter before sharding. It does not keep the parameter alive."""

    def __init__(self) -> None:
        self._locations: list[tuple[weakref.ref[nn.Module], str]] = []

    def locations(self) -> list[tuple[nn.Module, str]]:
        """Return each module that held it, with its name there. A tied weight has several."""
        return [(module, name) for ref, name in self._locations if (module := ref()) is not None]


_originals_by_parameter = WeakIdKeyDictionary()
_originals_by_module = WeakIdKeyDictionary()


def record_originals(modules: Iterable[nn.Module], params: Iterable[torch.Tensor]) -> None:
    """Call just before FSDP takes ``params`` from ``modules``."""
    taken = set(map(id, params))
    for module in modules:
        for name, param in module._parameters.items():
            if param is not None and id(param) in taken:
                if param not in _originals_by_parameter:
                    _originals_by_parameter[param] = Original()
                original = _originals_by_parameter[param]
                original._locations.append((weakref.ref(module), name))
                _originals_by_module.setdefault(module, {})[name] = original


def original_of(param: torch.Tensor) -> Original | None:
    """Return the record of a parameter that, say, an optimizer has held since before sharding."""
    return _originals_by_parameter.get(param)


def original_at(module: nn.Module, name: str) -> Original | None:
    """Return the record of the parameter that was ``module``'s ``name`` before sharding."""
    return _originals_by_module.get(module, {}).get(name)


def gradient_hook_tables(tensor: torch.Tensor) -> list[Sized]:
    """Return the tensor's non-empty tables of gradient hooks.

    They are not copies, so a hook that the user removes later disappears from them too.
    """
    tables = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    return [table for table in tables if table]
