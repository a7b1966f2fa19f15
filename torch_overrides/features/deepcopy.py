"""Have ``copy.deepcopy`` hand us the modules that it cannot copy by itself.

They are found by class, in the table that ``copy`` consults first. A ``__deepcopy__`` method would
not do: wrappers that forward attributes, such as ``checkpoint_wrapper``, would find it on the
module inside, and be left out of their own copies.
"""

from __future__ import annotations

import copy
import copyreg

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from ..core.registry import UNITS, is_wrapper, unwrapped
from ..core.units import Memo, Unit
from ..patching.activation import ACTIVATION
from ..patching.patcher import Patcher
from .make_root import CLASS_LISTENERS, root_of
from .model_copy import ModelCopy

_COPIERS: dict[type, object] = copy._deepcopy_dispatch  # type: ignore[attr-defined]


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
