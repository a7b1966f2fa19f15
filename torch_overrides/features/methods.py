"""Treat methods other than ``forward`` as forward passes."""

from __future__ import annotations

from typing import Any

import torch.distributed.fsdp as torch_fsdp
from torch import nn

from ..core.registry import UNITS, walk
from ..core.unit.calls import Body
from ..patching.activation import ACTIVATION, require_working
from ..patching.patcher import Function, Patcher
from .generate import run_generate
from .interception import defines, intercept, is_wrapper, stop_intercepting
from .requirements import require_for
from .running import Caller, run_call


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Have FSDP gather ``module``'s weights around ``method_name``, as it does around ``forward``.

    Works on FSDP1 and FSDP2, for inference and training. Every rank must then
    call the method together. Does nothing if ``module`` is not sharded.
    """
    require_working("forward_methods", "register_fsdp_forward_method")
    require_for(module, "register_fsdp_forward_method", "fsdp1_entry", "fsdp2_entry")
    _register(module, method_name)


def install_registration(patcher: Patcher) -> None:
    if hasattr(torch_fsdp, "register_fsdp_forward_method"):
        # Everywhere, because sorted imports put torch's name above `import torch_overrides`.
        patcher.wrap(
            torch_fsdp,
            "register_fsdp_forward_method",
            _register_on_both_apis,
            takes=["module", "method_name"],
            rebind_in="",
        )


def _register_on_both_apis(original: Function) -> Function:
    """Stock torch ignores an FSDP1 module without a word, and the method then runs on shards."""

    def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
        if not _register(module, method_name):
            original(module, method_name)

    return register_fsdp_forward_method


def _register(module: nn.Module, name: str) -> bool:
    """Register the method if ``module`` is a unit, or what one directly wraps."""
    wrapping = (unit for unit in UNITS.parents(module) if unit.module is module)
    unit = UNITS.of(module) or next(wrapping, None)
    if unit is None or not ACTIVATION.is_working(unit.calls.entry_override):
        return False
    holder = module if unit.calls.torch_registers_methods else _holder_of(module, name)
    if holder is None or not callable(getattr(module, name, None)):
        raise ValueError(f"{type(module).__name__} does not have a method {name}")
    if name != "forward" or not is_wrapper(module):
        stop_intercepting(holder, name, run_generate)
        intercept(holder, name, run_registered)
    return True


def _holder_of(module: nn.Module, name: str) -> nn.Module | None:
    """Find the module that defines ``name``, behind wrappers that forward attribute look-ups."""
    holders = [each for each in walk(module) if defines(each, name)]
    bound_to = getattr(getattr(module, name, None), "__self__", None)
    return next((each for each in holders if each is bound_to), holders[0] if holders else None)


def run_registered(module: nn.Module, work: Body, tensors: list[Any]) -> Any:
    unit = UNITS.around(module)
    if unit is None or not (unit.module is module or module in UNITS or UNITS.owners(module)):
        return work(tensors)
    caller = (
        None if unit.calls.torch_registers_methods else Caller("A method of {}", "forward_methods")
    )
    return run_call(unit, unit.calls.run_as_forward, module, work, tensors, caller)
