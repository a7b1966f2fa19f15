"""Treat methods other than ``forward`` as forward passes, on both FSDP APIs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed.fsdp as torch_fsdp
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from ._activation import is_working, require_working
from ._groups import require_for
from ._hierarchy import FSDP1_UNITS, FSDP2_UNITS, path_of, walk
from ._patching import Function, Patcher, lent
from ._routing import Routed, TracedThrough, route, unroute
from .fsdp1 import methods as fsdp1_methods
from .fsdp1.ownership import outer_weights
from .fsdp2 import methods as fsdp2_methods
from .fsdp2.units import state_of


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Have FSDP gather ``module``'s weights around ``method_name``, as it does around ``forward``.

    Works on FSDP1 and FSDP2, for inference and training. Every rank must then
    call the method together. Does nothing if ``module`` is not sharded.
    """
    require_working("forward_methods", "register_fsdp_forward_method")
    require_for(module, "register_fsdp_forward_method", "fsdp1_entry", "fsdp2_entry")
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
    for units, needed in ((FSDP1_UNITS, "fsdp1_entry"), (FSDP2_UNITS, "fsdp2_entry")):
        if is_working(needed):
            patcher.on_revert(units.subscribe(_route_generate))


def _registering_on_both_apis(original: Function) -> Function:
    def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
        if not _register(module, method_name):
            original(module, method_name)

    return register_fsdp_forward_method


def _register(module: nn.Module, name: str) -> bool:
    """Register the method if ``module`` is a unit, or what one directly wraps."""
    if module in FSDP2_UNITS:
        holder: nn.Module | None = module
    elif is_working("fsdp1_entry") and (
        isinstance(module, FSDP)
        or any(unit.module is module for unit in FSDP1_UNITS.parents(module))
    ):
        holder = _holder_of(module, name)
    else:
        return False
    if holder is None or not callable(getattr(module, name, None)):
        raise ValueError(f"{type(module).__name__} does not have a method {name}")
    unroute(holder, name, _run_generate)
    if module in FSDP2_UNITS:
        runner = _run_registered_generate if name == "generate" else fsdp2_methods.run_as_forward
        route(holder, name, runner)
    elif not (isinstance(module, FSDP) and name == "forward"):
        route(holder, name, _run_registered_in_fsdp1)
    return True


def _holder_of(module: nn.Module, name: str) -> nn.Module | None:
    """Find the module that defines ``name``, behind wrappers that forward attribute look-ups."""
    method = getattr(module, name, None)
    holders = [
        inner for inner in walk(module) if not isinstance(inner, FSDP) and _defines(inner, name)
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
            is_registered = isinstance(module.__dict__.get("generate"), Routed)
            if not is_registered and _holds_weights_of(unit, module):
                route(module, "generate", _run_generate, TracedThrough)


def _holds_weights_of(unit: nn.Module, module: nn.Module) -> bool:
    if unit in FSDP1_UNITS:
        return any(owner is unit for owner, _ in outer_weights(module))
    # A new FSDP2 unit has not taken its parameters yet.
    inside = (module, *(each for _, each in FSDP2_UNITS.region(module) if each not in FSDP2_UNITS))
    return any(
        param is not None and param not in FSDP2_UNITS.ignored
        for each in inside
        for param in each._parameters.values()
    )


def _unroute_all() -> None:
    for unit in (*FSDP1_UNITS.units(), *FSDP2_UNITS.units()):
        for module in _own_modules(unit):
            unroute(module, "generate", _run_generate)


def _run_generate(
    module: nn.Module, function: Callable[[list[Any]], Any], tensors: list[Any]
) -> Any:
    caller = f"{path_of(module)}.generate()"
    # A module with nothing sharded in it can run on one rank alone, and must stay that way.
    for owner in FSDP1_UNITS.parents(module):
        if outer_weights(module) and not fsdp1_methods.works_as_it_is(owner):
            return fsdp1_methods.run_method(owner, function, tensors, caller, "generate")
    for owner in [module] if module in FSDP2_UNITS else FSDP2_UNITS.parents(module):
        if fsdp2_methods.owns_weights_of(owner, module):
            return fsdp2_methods.run_gathered(owner, lambda: function(tensors), caller, "generate")
    return function(tensors)


def _run_registered_generate(
    unit: nn.Module, function: Callable[[list[Any]], Any], tensors: list[Any]
) -> Any:
    def holding(prepared: list[Any]) -> Any:
        state = state_of(unit)
        # In this state the unit's own hooks cast, but neither gather nor free.
        with lent(state, _training_state=type(state._training_state).PRE_BACKWARD):
            return function(prepared)

    return fsdp2_methods.run_as_forward(unit, holding, tensors)


def _run_registered_in_fsdp1(
    module: nn.Module, function: Callable[[list[Any]], Any], tensors: list[Any]
) -> Any:
    for owner in FSDP1_UNITS.parents(module):
        if owner.module is module or FSDP1_UNITS.outermost(module) or outer_weights(module):
            caller = f"A registered method of {path_of(module)}"
            return fsdp1_methods.run_method(owner, function, tensors, caller, "forward_methods")
    return function(tensors)
