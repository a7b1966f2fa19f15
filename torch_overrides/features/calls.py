"""Gather the owner when a module whose weights it owns is called outside the owner's forward.

Each such module gets a guard in ``_compiled_call_impl``, the attribute through which nn.Module
lets its whole call be replaced. That covers the module's hooks too, and neither dynamo nor a copy
of the module sees it.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any

from torch import nn
from torch.jit import _recursive
from torch.nn.modules.module import _global_forward_hooks, register_module_module_registration_hook
from torch.nn.utils.parametrize import ParametrizationList

from ..core.compile import is_tracing, traced
from ..core.registry import UNITS, walk
from ..core.tensors import (
    call_with_tensors_apart,
)
from ..core.unit import Unit
from ..patching.activation import ACTIVATION
from ..patching.patcher import Function, Patcher, lend
from .outside_calls import OutsideCalls
from .routing import Routed, route, unroute

_CALL = "_compiled_call_impl"
AROUND_HOOKS: list[Function] = []
"""What runs the call of a module that has forward hooks; see hooked_activations.py."""
_guarded: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


class _Guard:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.outside: OutsideCalls | None = None
        """None if the module is guarded only because it has hooks."""
        self.compiled = module.__dict__.get(_CALL)

    @traced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, outside = self.module, self.outside
        call = self.compiled or module._call_impl
        if is_tracing():
            return call(*args, **kwargs)
        if module._forward_hooks or module._forward_pre_hooks or _global_forward_hooks:
            for around in AROUND_HOOKS:
                call = functools.partial(around, module, call, self.compiled is not None)
        if outside is None or (owner := outside.owner.unit) is None or owner.needs_no_help():
            return call(*args, **kwargs)
        return call_with_tensors_apart(outside, module, lambda: call, args, kwargs)

    def __bool__(self) -> bool:
        """PEFT reads this attribute's truth to tell whether the module is compiled."""
        return self.compiled is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # for modules such as nn.RNN, which copy this attribute too


def wrapper_of(module: nn.Module) -> nn.Module:
    """Return the FSDP1 wrapper that ``module`` keeps alive, or ``module`` if it has none."""
    return next(
        (unit.modules[0] for unit in UNITS.parents(module) if unit.module is module), module
    )


def install(patcher: Patcher) -> None:
    patcher.wrap(nn.Module, "compile", _guard_after_compiling)
    patcher.wrap(nn.Module, "__setstate__", _leave_the_guard_behind)
    patcher.on_revert(register_module_module_registration_hook(_when_attached).remove)
    # TorchScript would try to give the guard a type.
    _recursive.ignored_attributes.append(_CALL)
    patcher.on_revert(functools.partial(_recursive.ignored_attributes.remove, _CALL))
    patcher.on_revert(_remove_guards)
    patcher.on_revert(UNITS.subscribe(_add_guards))


def install_for_dynamo(patcher: Patcher) -> None:
    from torch._dynamo.eval_frame import OptimizedModule

    patcher.wrap(OptimizedModule, "__init__", _guard_the_compiled_wrapper, takes=["self", "mod"])


def _add_guards(unit: Unit) -> None:
    if not ACTIVATION.is_working(unit.entry_override):
        return
    holders = {id(weight.holder) for weight in unit.weights()}
    for top in unit.modules if unit.module in unit.modules else (unit.module,):
        if _guard(top, unit, holders, is_called_by_torch=top in UNITS):
            route(top, "forward", OutsideCalls(unit), unit.anchor)


def _guard(module: Any, owner: Unit, holders: set[int], is_called_by_torch: bool = False) -> bool:
    """Guard ``module`` and those below it that hold weights of ``owner``; say whether any does."""
    if isinstance(module, ParametrizationList):  # it is called whenever the weight is read
        return any(id(each) in holders for each in walk(module))
    children = [each for each in module._modules.values() if each is not None and each not in UNITS]
    guarded_children = [child for child in children if _guard(child, owner, holders)]
    holds = bool(guarded_children) or id(module) in holders
    if holds and not is_called_by_torch and guard_of(module).outside is None:
        guard_of(module).outside = OutsideCalls(owner)
    return holds


def guard_of(module: nn.Module) -> _Guard:
    """Return the module's guard, after giving it one if it had none."""
    if not isinstance(module.__dict__.get(_CALL), _Guard):
        module.__dict__[_CALL] = _Guard(module)
        _guarded[id(module)] = module
    return module.__dict__[_CALL]


def _remove(guard: _Guard, module: nn.Module) -> None:
    del module.__dict__[_CALL]
    if guard.compiled is not None:
        module.__dict__[_CALL] = guard.compiled


def _remove_guards() -> None:
    for module in list(_guarded.values()):
        if isinstance(guard := module.__dict__.get(_CALL), _Guard):
            _remove(guard, module)
    _guarded.clear()
    for module in (top for unit in UNITS.all() for top in (unit.module, *unit.modules)):
        forward = module.__dict__.get("forward")
        if isinstance(forward, Routed) and isinstance(forward.runner, OutsideCalls):
            unroute(module, "forward", forward.runner)


def _drop_what_belongs_to_another(module: nn.Module) -> None:
    """A module that was made from another's ``__dict__`` would run that one's forward."""
    own = module.__dict__
    if isinstance(guard := own.get(_CALL), _Guard) and guard.module is not module:
        _remove(guard, module)
    for name in ("forward", "generate"):
        if isinstance(method := own.get(name), Routed) and method.__self__ is not module:
            unroute(module, name, method.runner)


@traced
def _when_attached(_parent: nn.Module, _name: str, module: nn.Module | None) -> None:
    if module is not None and not is_tracing():
        _drop_what_belongs_to_another(module)


def _leave_the_guard_behind(original: Function) -> Function:
    """``copy.copy`` of a module such as nn.LSTM takes the whole ``__dict__`` along."""

    def __setstate__(self: nn.Module, state: Any) -> None:
        original(self, state)
        _drop_what_belongs_to_another(self)

    return __setstate__


def _guard_after_compiling(original: Function) -> Function:
    """``module.compile()`` writes to the attribute that holds the guard."""

    def compile(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        guard = self.__dict__.get(_CALL)
        original(self, *args, **kwargs)
        if isinstance(guard, _Guard):
            guard.compiled, self.__dict__[_CALL] = self.__dict__[_CALL], guard

    return compile


def _guard_the_compiled_wrapper(original: Function) -> Function:
    """``torch.compile(module)`` traces the module's call, and so goes past its guard."""

    def __init__(self: nn.Module, mod: nn.Module, *args: Any, **kwargs: Any) -> None:
        forward, guard = mod.__dict__.get("forward"), mod.__dict__.get(_CALL)
        with contextlib.ExitStack() as stack:
            if isinstance(forward, Routed) and isinstance(forward.runner, OutsideCalls):
                why = "dynamo decides how to compile a module by its forward's type and file"
                stack.enter_context(lend(mod, why=why, forward=forward.__wrapped__))
            original(self, mod, *args, **kwargs)
        if isinstance(guard, _Guard):
            guard_of(self).outside = guard.outside

    return __init__
