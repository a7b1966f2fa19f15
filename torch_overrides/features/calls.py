"""Put interceptors on a unit's modules, so that an inner call finds its weights unsharded.

Take ``model.head(h)``, where the root owns the head's weights. On stock torch only the root's
forward unshards them, so this call computes with shards. Here it goes through four files:

1. This file gave the head an interceptor when the root was built.
2. interception.py has the interceptor. Inside the root's forward it only passes the call on.
   Otherwise it hands the call to its handler.
3. inner_calls.py has that handler, which decides whether the call needs the unit at all.
4. running.py meets the other ranks if an all-gather is due, and pauses the watch. It then has
   ``unit.calls.run_inner`` unshard the weights and run the head, in the way of the unit's API.
"""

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
from .inner_calls import InnerCalls
from .interception import CALL, Handler, intercept, interceptor_at

_intercepted: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
"""The modules whose calls are intercepted, by id, so that ``revert()`` can find them."""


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
    """Send ``module(...)`` through ``handler``, except inside the forward of the unit ``owner``."""
    intercept(module, CALL, handler, owner)
    _intercepted[id(module)] = module


def _intercept_modules_of(unit: Unit) -> None:
    if not ACTIVATION.is_working(unit.calls.entry_override):
        return
    ids_with_weights = {id(info.module) for info in unit.params.infos()}
    # For FSDP1, ``unit.modules`` holds the wrapper, so start from the user's module inside it.
    top_modules = unit.modules if unit.module in unit.modules else (unit.module,)
    for top in top_modules:
        # FSDP2's own hooks handle a call of the unit's module, but not of its ``forward``.
        if _intercept_below(top, unit, ids_with_weights, has_fsdp_hooks=top in UNITS):
            intercept(top, "forward", InnerCalls(unit), unit.calls.unit_ref)


def _intercept_below(
    module: nn.Module, owner: Unit, ids_with_weights: set[int], has_fsdp_hooks: bool = False
) -> bool:
    """Intercept the call of each module, from here down, that contains weights of ``owner``.

    Return whether ``module`` contains any. Nested units are left out.
    """
    if isinstance(module, ParametrizationList):
        # It is called whenever the weight is read, so it gets no interceptor.
        return any(id(inner) in ids_with_weights for inner in walk(module))
    children = [
        child for child in module._modules.values() if child is not None and child not in UNITS
    ]
    intercepted = [child for child in children if _intercept_below(child, owner, ids_with_weights)]
    contains_weights = bool(intercepted) or id(module) in ids_with_weights
    if contains_weights and not has_fsdp_hooks:
        intercept_call(module, InnerCalls(owner), owner.calls.unit_ref)
    return contains_weights


def _remove_interceptors() -> None:
    for module in list(_intercepted.values()):
        if (call := interceptor_at(module, CALL)) is not None:
            call.remove_from(module)
    _intercepted.clear()
    for unit in UNITS.all():
        for module in (unit.module, *unit.modules):
            forward = interceptor_at(module, "forward")
            if forward is not None and isinstance(forward.handler, InnerCalls):
                forward.remove_from(module)


def _drop_what_belongs_to_another(module: nn.Module) -> None:
    """Remove the interceptors that ``module`` took along with another module's ``__dict__``.

    They are bound to that other module, and would run its forward.
    """
    for name in (CALL, "forward", "generate"):
        interceptor = interceptor_at(module, name)
        if interceptor is not None and interceptor.__self__ is not module:
            interceptor.remove_from(module)


@traced
def _when_attached(_parent: nn.Module, _name: str, module: nn.Module | None) -> None:
    if module is not None and not is_tracing():
        _drop_what_belongs_to_another(module)


def _leave_the_interceptor_behind(original: Function) -> Function:
    """``copy.copy`` of a module such as nn.LSTM takes its ``__dict__``, interceptors included."""

    def __setstate__(self: nn.Module, state: object) -> None:
        original(self, state)
        _drop_what_belongs_to_another(self)

    return __setstate__


def _intercept_after_compiling(original: Function) -> Function:
    """``module.compile()`` overwrites the interceptor, so put that back around the result."""

    def compile(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        call = interceptor_at(self, CALL)
        original(self, *args, **kwargs)
        if call is not None:
            call.previous, self.__dict__[CALL] = self.__dict__[CALL], call

    return compile


def _intercept_the_wrapper(original: Function) -> Function:
    """``torch.compile(module)`` traces the module's call, and so goes past its interceptor.

    The ``OptimizedModule`` that it returns therefore gets an interceptor with the same handler.
    """

    def __init__(self: nn.Module, mod: nn.Module, *args: Any, **kwargs: Any) -> None:
        forward: Any = interceptor_at(mod, "forward")
        with contextlib.ExitStack() as stack:
            if forward is not None and isinstance(forward.handler, InnerCalls):
                why = "dynamo decides how to compile a module by its forward's type and file"
                stack.enter_context(temporarily(mod, why=why, forward=forward.__wrapped__))
            original(self, mod, *args, **kwargs)
        if (call := interceptor_at(mod, CALL)) is not None:
            intercept_call(self, call.handler, call.owner)

    return __init__
