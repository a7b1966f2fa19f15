"""Treat methods other than ``forward`` as forward passes, on both FSDP APIs."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch.distributed.fsdp as torch_fsdp
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from ._activation import require_working
from ._hierarchy import FSDP1_UNITS, FSDP2_UNITS
from ._patching import Function, Patcher
from ._torch_helpers import split_off_tensors
from .fsdp1 import methods as fsdp1_methods
from .fsdp1.ownership import outer_weights
from .fsdp2 import methods as fsdp2_methods

Runner = Callable[[Any, Callable[[list[Any]], Any], list[Any]], Any]
"""Called with a module, its method as a function of the tensor arguments, and those arguments."""


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Have FSDP gather ``module``'s weights around ``method_name``, as it does around ``forward``.

    Works on FSDP1 and FSDP2, for inference and training. Every rank must then
    call the method together. Does nothing if ``module`` is not sharded.
    """
    require_working("forward_methods", "register_fsdp_forward_method")
    if not _register(module, method_name) and hasattr(torch_fsdp, "register_fsdp_forward_method"):
        torch_fsdp.register_fsdp_forward_method(module, method_name)


def install_registration(patcher: Patcher) -> None:
    if hasattr(torch_fsdp, "register_fsdp_forward_method"):
        # Everywhere, because sorted imports put torch's name above `import torch_overrides`.
        patcher.wrap(
            torch_fsdp,
            "register_fsdp_forward_method",
            _registering_on_both_apis,
            takes=["module", "method_name"],
            rebind_in="",
        )


def install_generate(patcher: Patcher) -> None:
    patcher.on_revert(_unroute_all)
    for units in (FSDP1_UNITS, FSDP2_UNITS):
        patcher.on_revert(units.subscribe(_route_generate))


def route(module: nn.Module, name: str, runner: Runner) -> None:
    """Make ``module.name(...)`` go through ``runner``. Repeats are harmless."""
    previous = module.__dict__.get(name)
    if getattr(previous, "_overrides_runner", None) is runner:
        return

    # A method of this name pickles as the class's own, and deep-copies onto the copy.
    @functools.wraps(_as_function(getattr(module, name)))
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        inner = previous or inspect.getattr_static(type(self), name).__get__(self, type(self))
        tensors, merge = split_off_tensors(args, kwargs)

        def call(prepared: list[Any]) -> Any:
            merged_args, merged_kwargs = merge(prepared)
            return inner(*merged_args, **merged_kwargs)

        return runner(self, call, tensors)

    method.__name__ = name
    method.__dict__.update(_overrides_runner=runner, _overrides_previous=previous)
    module.__dict__[name] = types.MethodType(method, module)


def unroute(module: nn.Module, name: str, runner: Runner) -> None:
    method: Any = module.__dict__.get(name)
    if getattr(method, "_overrides_runner", None) is runner:
        del module.__dict__[name]
        if method._overrides_previous is not None:
            module.__dict__[name] = method._overrides_previous


def _as_function(method: Any) -> Function:
    """Return a function whose signature, once bound, is that of ``method``."""
    if inspect.ismethod(method):
        return method.__func__

    def unbound(self: nn.Module, /, *args: Any, **kwargs: Any) -> None: ...

    unbound.__doc__ = method.__doc__
    return unbound


def _registering_on_both_apis(original: Function) -> Function:
    def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
        if not _register(module, method_name):
            original(module, method_name)

    return register_fsdp_forward_method


def _register(module: nn.Module, name: str) -> bool:
    """Register the method if ``module`` is a unit, or what one directly wraps."""
    if module in FSDP2_UNITS:
        holder: nn.Module | None = module
    elif isinstance(module, FSDP) or any(
        unit.module is module for unit in FSDP1_UNITS.parents(module)
    ):
        holder = _holder_of(module, name)
    else:
        return False
    if holder is None or not callable(getattr(module, name, None)):
        raise ValueError(f"{type(module).__name__} does not have a method {name}")
    if module in FSDP2_UNITS and name != "generate":
        route(holder, name, fsdp2_methods.run_as_forward)  # as in torch, a root stays gathered
    elif not (isinstance(module, FSDP) and name == "forward"):
        route(holder, name, _run_in_owner)
    return True


def _holder_of(module: nn.Module, name: str) -> nn.Module | None:
    """Find the module that defines ``name``, behind wrappers that forward attribute look-ups."""
    method = getattr(module, name, None)
    holders = [
        inner for inner in module.modules() if not isinstance(inner, FSDP) and _defines(inner, name)
    ]
    bound_to = getattr(method, "__self__", None)
    return next((inner for inner in holders if inner is bound_to), holders[0] if holders else None)


def _defines(module: nn.Module, name: str) -> bool:
    return callable(module.__dict__.get(name) or getattr(type(module), name, None))


def _own_modules(unit: nn.Module) -> list[nn.Module]:
    units = FSDP2_UNITS if unit in FSDP2_UNITS else FSDP1_UNITS
    return [unit, *(module for _, module in units.region(unit) if module not in units)]


def _route_generate(unit: nn.Module) -> None:
    # On each module that defines it, so that unwrapped models and PEFT's layers reach it too.
    for module in _own_modules(unit):
        if not isinstance(module, FSDP) and _defines(module, "generate"):
            route(module, "generate", _run_in_owner)


def _unroute_all() -> None:
    for unit in (*FSDP1_UNITS.units(), *FSDP2_UNITS.units()):
        for module in _own_modules(unit):
            unroute(module, "generate", _run_in_owner)


def _run_in_owner(
    module: nn.Module, function: Callable[[list[Any]], Any], tensors: list[Any]
) -> Any:
    if module in FSDP2_UNITS:
        return fsdp2_methods.run_and_release(module, function, tensors)
    # A module with nothing sharded in it can run on one rank alone, and must stay that way.
    for owner in FSDP1_UNITS.parents(module):
        if owner.module is module or FSDP1_UNITS.outermost(module) or outer_weights(module):
            return fsdp1_methods.run_and_release(owner, function, tensors)
    for owner in FSDP2_UNITS.parents(module):
        if FSDP2_UNITS.outermost(module) or fsdp2_methods.owns_weights_of(owner, module):
            return fsdp2_methods.run_and_release(owner, function, tensors)
    return function(tensors)
