"""Unshard a unit when a module whose weights it owns is called outside the unit's forward."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any

from torch import nn
from torch.jit import _recursive
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.utils.parametrize import ParametrizationList

from ..core.compile import is_tracing, traced
from ..core.registry import UNITS, walk
from ..core.unit import Unit
from ..core.unit.calls import UnitRef
from ..patching.activation import ACTIVATION
from ..patching.patcher import Function, Patcher, temporarily
from .interception import CALL, Handler, intercept, interceptor_at
from .outside_calls import OutsideCalls

_intercepted: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def wrapper_of(module: nn.Module) -> nn.Module:
    """Return the FSDP1 wrapper that ``module`` keeps alive, or ``module`` if it has none."""
    return next(
        (unit.modules[0] for unit in UNITS.parents(module) if unit.module is module), module
    )


def install(patcher: Patcher) -> None:
    patcher.wrap(nn.Module, "compile", _intercept_after_compiling)
    patcher.wrap(nn.Module, "__setstate__", _leave_the_interceptor_behind)
    patcher.on_revert(register_module_module_registration_hook(_when_attached).remove)
    # TorchScript would try to give the interceptor a type.
    _recursive.ignored_attributes.append(CALL)
    patcher.on_revert(functools.partial(_recursive.ignored_attributes.remove, CALL))
    patcher.on_revert(_remove_interceptors)
    patcher.on_revert(UNITS.subscribe(_intercept_modules_of))


def install_for_dynamo(patcher: Patcher) -> None:
    from torch._dynamo.eval_frame import OptimizedModule

    patcher.wrap(OptimizedModule, "__init__", _intercept_the_wrapper, takes=["self", "mod"])


def intercept_call(
    module: nn.Module, handler: Handler | None = None, owner: UnitRef | None = None
) -> None:
    intercept(module, CALL, handler, owner)
    _intercepted[id(module)] = module


def _intercept_modules_of(unit: Unit) -> None:
    if not ACTIVATION.is_working(unit.calls.entry_override):
        return
    with_weights = {id(weight.module) for weight in unit.params.infos()}
    for top in unit.modules if unit.module in unit.modules else (unit.module,):
        # FSDP2's own hooks handle a call of the unit's module, but not of its ``forward``.
        if _intercept_below(top, unit, with_weights, is_called_by_torch=top in UNITS):
            intercept(top, "forward", OutsideCalls(unit), unit.calls.unit_ref)


def _intercept_below(
    module: Any, owner: Unit, with_weights: set[int], is_called_by_torch: bool = False
) -> bool:
    """Intercept each module from here down that holds weights of ``owner``; say if any does."""
    if isinstance(module, ParametrizationList):  # it is called whenever the weight is read
        return any(id(each) in with_weights for each in walk(module))
    children = [each for each in module._modules.values() if each is not None and each not in UNITS]
    intercepted = [child for child in children if _intercept_below(child, owner, with_weights)]
    holds = bool(intercepted) or id(module) in with_weights
    if holds and not is_called_by_torch:
        intercept_call(module, OutsideCalls(owner), owner.calls.unit_ref)
    return holds


def _remove_interceptors() -> None:
    for module in list(_intercepted.values()):
        if (call := interceptor_at(module, CALL)) is not None:
            call.remove_from(module)
    _intercepted.clear()
    for module in (top for unit in UNITS.all() for top in (unit.module, *unit.modules)):
        forward = interceptor_at(module, "forward")
        if forward is not None and isinstance(forward.handler, OutsideCalls):
            forward.remove_from(module)


def _drop_what_belongs_to_another(module: nn.Module) -> None:
    """A module that was made from another's ``__dict__`` would run that one's forward."""
    for name in (CALL, "forward", "generate"):
        found = interceptor_at(module, name)
        if found is not None and found.__self__ is not module:
            found.remove_from(module)


@traced
def _when_attached(_parent: nn.Module, _name: str, module: nn.Module | None) -> None:
    if module is not None and not is_tracing():
        _drop_what_belongs_to_another(module)


def _leave_the_interceptor_behind(original: Function) -> Function:
    """``copy.copy`` of a module such as nn.LSTM takes the whole ``__dict__`` along."""

    def __setstate__(self: nn.Module, state: Any) -> None:
        original(self, state)
        _drop_what_belongs_to_another(self)

    return __setstate__


def _intercept_after_compiling(original: Function) -> Function:
    """``module.compile()`` writes to the attribute that holds the interceptor."""

    def compile(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        call = interceptor_at(self, CALL)
        original(self, *args, **kwargs)
        if call is not None:
            call.previous, self.__dict__[CALL] = self.__dict__[CALL], call

    return compile


def _intercept_the_wrapper(original: Function) -> Function:
    """``torch.compile(module)`` traces the module's call, and so goes past its interceptor."""

    def __init__(self: nn.Module, mod: nn.Module, *args: Any, **kwargs: Any) -> None:
        forward: Any = interceptor_at(mod, "forward")
        with contextlib.ExitStack() as stack:
            if forward is not None and isinstance(forward.handler, OutsideCalls):
                why = "dynamo decides how to compile a module by its forward's type and file"
                stack.enter_context(temporarily(mod, why=why, forward=forward.__wrapped__))
            original(self, mod, *args, **kwargs)
        if (call := interceptor_at(mod, CALL)) is not None:
            intercept_call(self, call.handler, call.owner)

    return __init__
