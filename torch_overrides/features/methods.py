"""Treat methods other than ``forward`` as forward passes."""

from __future__ import annotations

from typing import Any

import torch.distributed.fsdp as torch_fsdp
from torch import nn

from ..core.interception import ALWAYS_HANDLED, intercept
from ..core.registry import UNITS, defines, is_wrapper, walk
from ..core.unit.calls import Body
from ..patching.activation import ACTIVATION, require_active
from ..patching.patcher import Function, Patcher
from .calls import announce_output, meeting_if_needed, prepare_for_call
from .requirements import require_for


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Have FSDP unshard ``module``'s weights around ``method_name``, as around ``forward``.

    Works on FSDP1 and FSDP2, for inference and training. Every rank must then
    call the method together. Does nothing if ``module`` is not sharded.
    """
    require_active("forward_methods", "register_fsdp_forward_method")
    require_for(module, "register_fsdp_forward_method", "fsdp1_entry", "fsdp2_entry")
    _register(module, method_name)


def install_registration(patcher: Patcher) -> None:
    if hasattr(torch_fsdp, "register_fsdp_forward_method"):
        # Rebind the name in every module that has imported it, because sorted imports put
        # torch's name above `import torch_overrides`.
        patcher.wrap(
            torch_fsdp,
            "register_fsdp_forward_method",
            _register_on_both_apis,
            takes=["module", "method_name"],
            rebind_in="",
        )


def _register_on_both_apis(original: Function) -> Function:
    """Stock torch silently ignores an FSDP1 module, and the method then runs on shards."""

    def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
        if not _register(module, method_name):
            original(module, method_name)

    return register_fsdp_forward_method


def _register(module: nn.Module, name: str) -> bool:
    """Register the method if ``module`` is a unit or directly inside an FSDP1 wrapper.

    Return whether it was registered.
    """
    wrapping = (unit for unit in UNITS.parents(module) if unit.module is module)
    unit = UNITS.of(module) or next(wrapping, None)
    if unit is None or not ACTIVATION.is_active(unit.calls.entry_override):
        return False
    defining_module = (
        module if unit.calls.torch_registers_methods else _module_defining(module, name)
    )
    if defining_module is None or not callable(getattr(module, name, None)):
        raise ValueError(f"{type(module).__name__} does not have a method {name}")
    if name != "forward" or not is_wrapper(module):
        intercept(defining_module, name, run_registered)
    return True


def _module_defining(module: nn.Module, name: str) -> nn.Module | None:
    """Find the module that defines ``name``, behind wrappers that forward attribute look-ups."""
    candidates = [inner for inner in walk(module) if defines(inner, name)]
    bound_to = getattr(getattr(module, name, None), "__self__", None)
    fallback = candidates[0] if candidates else None
    return next((candidate for candidate in candidates if candidate is bound_to), fallback)


def run_registered(module: nn.Module, body: Body, tensors: list[Any]) -> Any:
    """The handler of a registered method, which runs it as a forward of the nearest unit."""
    unit = UNITS.around(module)
    if unit is None or not (unit.module is module or module in UNITS or UNITS.owners(module)):
        return body(tensors)
    if unit.full_params.are_summoned_as_plain:
        return body(tensors)
    if unit.calls.torch_registers_methods:  # stock torch all-gathers too, so there is no meeting
        return announce_output(unit, unit.calls.run_as_forward(body, tensors))
    prepare_for_call(unit)
    with meeting_if_needed(unit, module, f"A method of {UNITS.path(module)}", "forward_methods"):
        return announce_output(unit, unit.calls.run_as_forward(body, tensors))


ALWAYS_HANDLED.append(run_registered)
