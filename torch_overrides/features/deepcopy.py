"""Let ``copy.deepcopy`` copy a sharded model.

The modules that it cannot copy by itself are found by class, in the table that ``copy`` consults
first. A ``__deepcopy__`` method would not do: wrappers that forward attributes, such as
``checkpoint_wrapper``, would find it on the module inside, and be left out of their own copies.

Each unit's module is first given an empty copy, so that whatever refers to it finds that. Then the
attributes are copied, with shards in the place of weights and without FSDP's hooks. Last, the
copies are made units, the innermost first.
"""

from __future__ import annotations

import contextlib
import copy
import copyreg
import dis
import functools
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from ..core.entry import is_between_passes
from ..core.interception import (
    FORWARD_TABLES,
    function_of,
    intercept,
    interceptors_of,
    remove_interceptors,
    sharding_hooks,
)
from ..core.registry import UNITS, is_wrapper, unwrapped, unwrapped_path, walk
from ..core.units import Memo, Unit, UnitCopy
from ..patching.activation import ACTIVATION
from ..patching.patcher import Patcher
from .calls import run_registered
from .make_root import CLASS_LISTENERS, ROOT, root_of

_COPIERS: dict[type, object] = copy._deepcopy_dispatch  # type: ignore[attr-defined]
_SHARDING_MARKS = ("__composable_api", "_is_fsdp_managed_module", "_fsdp_use_orig_params")
"""The prefixes of the attributes that FSDP puts on the user's modules."""
_copies_made: weakref.WeakKeyDictionary[Unit, int] = weakref.WeakKeyDictionary()


def install(patcher: Patcher) -> None:
    patcher.on_revert(UNITS.subscribe_to_fsdp2_classes(_register_copier))
    CLASS_LISTENERS.append(_register_copier)
    patcher.on_revert(CLASS_LISTENERS.clear)
    patcher.on_revert(_unregister_copiers)
    patcher.on_revert(UNITS.subscribe(_register_copiers_for))


def _register_copier(cls: type) -> None:
    _COPIERS.setdefault(cls, _deepcopy)


def _register_copiers_for(unit: Unit) -> None:
    if unit.module not in unit.modules:  # an FSDP1 wrapper
        _register_copier(type(unit.modules[0]))
        if UNITS.outermost(unit.module):
            # The user may copy the module inside the wrapper, which has further units in it.
            _register_copier(type(unit.module))


def _unregister_copiers() -> None:
    for cls in [cls for cls, copier in _COPIERS.items() if copier is _deepcopy]:
        del _COPIERS[cls]


def _deepcopy(module: nn.Module, memo: Memo) -> nn.Module:
    # Without its API's entry override, nothing would notice an edit of the copy.
    unit = UNITS.around(module)
    is_off = unit is not None and not ACTIVATION.is_active(unit.calls.entry_override)
    if is_off or _forwards_to_the_users_method(module):
        return _copy_as_usual(module, memo)
    if module in UNITS or root_of(module) is not None:
        return ModelCopy.of(memo).copy(module)
    wrapping = [unit for unit in UNITS.parents(module) if unit.module is module]
    if wrapping and id(wrapping[0].modules[0]) not in memo and UNITS.outermost(module):
        # An unwrapped model needs its wrapper's shards, and keeps that wrapper alive.
        return ModelCopy.of(memo).copy(module, inside=wrapping[0].modules[0])
    return _copy_as_usual(module, memo)


def _forwards_to_the_users_method(module: nn.Module) -> bool:
    """On stock torch, an FSDP1 wrapper finds the ``__deepcopy__`` of the model inside it."""
    has_method = getattr(module, "__deepcopy__", None) is not None
    return has_method and is_wrapper(module) and not is_parametrized(unwrapped(module))


def _copy_as_usual(module: nn.Module, memo: Memo) -> nn.Module:
    """Do what ``copy.deepcopy`` would: a class with our copier may have unsharded instances too."""
    if (own := getattr(module, "__deepcopy__", None)) is not None:
        return own(memo)
    reducer = copyreg.dispatch_table.get(type(module))
    reduced = reducer(module) if reducer else module.__reduce_ex__(4)
    return copy._reconstruct(module, memo, *reduced)  # type: ignore[attr-defined]


class ModelCopy:
    """The state of one ``copy.deepcopy`` call.

    It is stored in the memo, because a plain container hands us its units one at a time.
    """

    @classmethod
    def of(cls, memo: Memo) -> ModelCopy:
        if cls not in memo:
            memo[cls] = cls(memo)
        return memo[cls]

    def __init__(self, memo: Memo) -> None:
        self._memo = memo
        self._copies: dict[Unit, UnitCopy] = {}
        self._unlinked: list[UnitCopy] = []
        """The finished copies that refer to units which have not been copied yet."""
        self._reached: dict[int, nn.Module] = {}
        """The modules whose copies are yet to be finished."""
        self._empty: list[nn.Module] = []
        """The modules whose copies have no attributes yet."""
        self._is_running = False
        self._is_checked_as_a_whole = _check_when_finished(memo)
        # The copy shares the process groups with the original.
        process_groups = dist.distributed_c10d._world.pg_map
        memo.update((id(process_group), process_group) for process_group in process_groups)

    def copy(self, module: nn.Module, inside: nn.Module | None = None) -> nn.Module:
        """Copy ``module``, together with the wrapper that it is ``inside``."""
        self._start(module if inside is None else inside)
        if id(module) not in self._memo:
            self._make_empty_copy(module)
        # In a nested call, a module that is being filled refers to this one. The empty copy will do
        # for that, and the outer call fills it later.
        if not self._is_running:
            self._is_running = True
            while self._empty:
                self._fill(self._empty.pop())
            self._finish()
            self._is_running = False
            if not self._is_checked_as_a_whole:
                _refuse_closures(self._memo[id(module)], self._memo)
        return self._memo[id(module)]

    def _start(self, top: nn.Module) -> None:
        """Put empty copies of the units in ``top`` in the memo, and begin to copy their weights."""
        modules = [module for module in walk(top) if id(module) not in self._memo]
        self._reached.update((id(module), module) for module in modules)
        units = [unit for unit in map(UNITS.of, modules) if unit and unit not in self._copies]
        is_plain = all(unit.is_summoned_as_plain for unit in units)
        if not is_plain:
            self._refuse_what_cannot_be_copied(top, units)
        for module in modules:
            for table, key in sharding_hooks(module):
                self._memo[id(table[key])] = table[key]  # not copied; _finish drops the hook
            if is_plain and is_wrapper(module):
                self._memo[id(module)] = self._unwrapped_copy(module)
            elif module in UNITS or root_of(module) is not None:
                self._make_empty_copy(module, is_plain)
        if not is_plain:
            for unit in dict.fromkeys(units):
                self._start_unit(unit)

    def _start_unit(self, unit: Unit) -> None:
        unit.write_back()
        with torch.inference_mode(False), torch.no_grad():
            self._copies[unit] = unit.start_copy(self._memo)
        for sibling in unit.modules:  # fully_shard([a, b]) makes one unit of both
            if id(sibling) not in self._memo:
                self._start(sibling)

    def _refuse_what_cannot_be_copied(self, top: nn.Module, units: list[Unit]) -> None:
        name = UNITS.path(top)
        for unit in units:
            unit.recover()
            if unit.is_summoned_as_plain:
                raise RuntimeError(
                    f"torch_overrides: cannot copy {name} while only a part of it is summoned. "
                    "Summon all of it for a plain copy, or none for a sharded one."
                )
            if not (unit.is_unsharded_by_user or is_between_passes(unit)):
                raise RuntimeError(
                    f"torch_overrides: cannot copy {name} during a forward or a backward through "
                    f"{unit.path}. Copy it before or after."
                )
        outer_units = [unit for unit in UNITS.parents(top) if unit not in self._copies]
        around = [module for unit in outer_units for module in UNITS.plain(unit.modules[0])]
        for part in (top, *(module for module in around if id(module) in self._memo)):
            for owner, infos in UNITS.owners_outside(part):
                if owner not in self._copies:
                    raise RuntimeError(
                        f"torch_overrides: cannot copy {UNITS.path(part)}, because "
                        f"{UNITS.path(infos[0].module)}.{infos[0].name} is sharded by "
                        f"{owner.path}, which is outside it. Copy {owner.path} and take the part "
                        "from that, or copy the part inside torch_overrides.summon_full_params "
                        "for a plain copy."
                    )

    def _make_empty_copy(self, module: nn.Module, is_plain: bool = False) -> None:
        self._memo[id(module)] = object.__new__(_plain_class(module) if is_plain else type(module))
        self._empty.append(module)

    def _unwrapped_copy(self, wrapper: Any) -> nn.Module:
        """Return the copy of the module inside an FSDP1 wrapper, which a plain copy leaves out."""
        inner = wrapper._fsdp_wrapped_module
        if inner in UNITS:
            return self._unwrapped_copy(inner)
        if id(inner) not in self._memo:
            self._make_empty_copy(inner)
        return self._memo[id(inner)]

    def _fill(self, module: nn.Module) -> None:
        """Give the empty copy of ``module`` deep copies of its attributes, except FSDP's own."""
        # A parametrized module refuses to be pickled, but not to be copied.
        state = dict(vars(module) if is_parametrized(module) else module.__getstate__())
        unit = UNITS.of(module)
        left_out = self._copies[unit].attributes_to_leave_out if unit in self._copies else ()
        if unit is not None and unit.is_summoned_as_plain:
            left_out = tuple(name for name in state if name.startswith(_SHARDING_MARKS))
        for name in (*left_out, ROOT):
            state.pop(name, None)
        self._memo[id(module)].__setstate__(copy.deepcopy(state, self._memo))

    def _finish(self) -> None:
        """Make units of the filled copies, and give them their own hooks and interceptors."""
        reached, self._reached = self._reached.values(), {}
        # An FSDP1 wrapper has no copy of its own in a plain model.
        pairs = [
            (old, new)
            for old in reached
            if (new := self._memo.get(id(old))) is not None
            and (old not in UNITS or isinstance(new, type(old)) or isinstance(old, type(new)))
        ]
        for old, new in pairs:
            _drop_what_sharding_added(new, is_plain=_is_summoned(old))
        units = dict.fromkeys(UNITS.of(old) for old, _ in pairs)
        sharded = [unit for unit in units if unit is not None and unit in self._copies]
        with torch.inference_mode(False):
            for unit in sorted(sharded, key=lambda unit: -len(unit.ancestors())):
                self._finish_unit(unit)
        copies = (*self._unlinked, *(self._copies[unit] for unit in sharded))
        self._unlinked = [each for each in copies if not each.link_to_other_copies()]
        for old, new in pairs:
            if not _is_summoned(old):
                self._copy_registered_methods_and_root(old, new)
        for old, new in pairs:
            _order_hooks_alike(old, new)

    def _finish_unit(self, unit: Unit) -> None:
        _copies_made[unit] = _copies_made.get(unit, 0) + 1
        copied = self._copies[unit].finish(f"{unit.number}.{_copies_made[unit]}")
        copied.is_a_copy = True

    def _copy_registered_methods_and_root(self, old: nn.Module, new: nn.Module) -> None:
        for name, method in interceptors_of(vars(old)).items():
            if method.handler is run_registered:
                intercept(new, name, run_registered)
        if (root := root_of(old)) is not None:
            root.copy_to(new, copy.deepcopy(root.ignored, self._memo))


def _is_summoned(module: nn.Module) -> bool:
    units = UNITS.within(module) if root_of(module) else [UNITS.around(module)]
    return all(unit is not None and unit.is_summoned_as_plain for unit in units)


def _plain_class(module: nn.Module) -> type:
    """Return the class that ``module`` had before ``fully_shard`` changed it."""

    def is_sharded(cls: type) -> bool:
        return any(base.__name__ == "FSDPModule" for base in cls.__mro__)

    return next(cls for cls in type(module).__mro__ if not is_sharded(cls))


def _drop_what_sharding_added(new: nn.Module, is_plain: bool) -> None:
    for table, key in sharding_hooks(new):
        del table[key]
    remove_interceptors(vars(new))  # a class that copies its own ``__dict__`` has kept them
    if is_plain:
        for name in [name for name in vars(new) if name.startswith(_SHARDING_MARKS)]:
            del vars(new)[name]


def _order_hooks_alike(old: nn.Module, new: nn.Module) -> None:
    """Put the forward hooks of ``new`` in the order that those of ``old`` have.

    Whether a user's hook sees unsharded weights and cast tensors depends on whether it runs before
    or after FSDP's. FSDP's hooks have new keys in the copy, so they are matched by name.
    """
    for name in FORWARD_TABLES:
        table = getattr(new, name)
        fsdp_keys = {
            function_of(table[key]).__qualname__: key for _, key in sharding_hooks(new, (name,))
        }
        if not fsdp_keys:
            continue
        for old_key, hook in getattr(old, name).items():
            new_key = fsdp_keys.get(getattr(function_of(hook), "__qualname__", ""), old_key)
            if new_key in table:
                table.move_to_end(new_key)


# Refuse a copy that would still call into the original.
#
# Functions are not copied. If a trainer has set ``model.forward`` to a closure over the model, the
# copy's ``forward`` is that same closure, and computes with the original's weights.


def _refuse_closures(copied: nn.Module, memo: Memo) -> None:
    """Raise RuntimeError if a function in an attribute or a hook refers to what was copied."""
    seen: set[int] = set()
    for path, module in copied.named_modules():
        for name, value in vars(module).items():
            if _refers_to_an_original(value, memo, seen):
                attribute = ".".join([*unwrapped_path(path.split(".")), name]).lstrip(".")
                raise RuntimeError(
                    f"torch_overrides: cannot copy {UNITS.path(copied)}, because its attribute "
                    f"{attribute!r} holds a function that refers to the model, so the copy would "
                    "compute with the original's weights. Copy the model before that function is "
                    "set, or have the function take the module as an argument, as a hook or a "
                    "types.MethodType does."
                )


def _check_when_finished(memo: Memo) -> bool:
    """Have the plain module whose copy has led to a unit, if any, checked once it is complete."""
    unfinished = (new for new in memo.values() if isinstance(new, nn.Module) and not vars(new))
    if (top := next(unfinished, None)) is None:
        return False

    def __setstate__(state: dict[str, Any]) -> None:
        del vars(top)["__setstate__"]
        top.__setstate__(state)
        _refuse_closures(top, memo)

    vars(top)["__setstate__"] = __setstate__
    return True


def _refers_to_an_original(value: object, memo: Memo, seen: set[int]) -> bool:
    stack = [value]
    while stack:
        value = stack.pop()
        if isinstance(value, (nn.Module, nn.Parameter)):
            if memo.get(id(value), value) is not value:
                return True
        elif id(value) not in seen:
            seen.add(id(value))
            stack += _held_by(value)
    return False


def _held_by(value: Any) -> list[object]:
    """Return what a container or a callable holds. Other objects are taken to be only data."""
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, (list, tuple)):
        return list(value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.FunctionType):
        return [value.__defaults__, value.__kwdefaults__, *_variables_of(value)]
    if callable(value) and not isinstance(value, type):
        return list(getattr(value, "__dict__", {}).values())
    return []


def _variables_of(function: types.FunctionType) -> Iterator[object]:
    """Yield the function's closure, and its globals apart from what other files define."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents
    for name in _names_in(function.__code__):
        value = function.__globals__.get(name)
        if not isinstance(value, types.FunctionType) or value.__globals__ is function.__globals__:
            yield value


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)
