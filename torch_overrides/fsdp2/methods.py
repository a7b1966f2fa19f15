"""Run a function other than ``forward`` as an FSDP2 unit's forward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from .._torch_helpers import method_expects_backward
from .units import Footprint, abandon_forward, groups_of, is_in, put_in, state_of, states_in


def run_as_forward(
    unit: nn.Module, function: Callable[[list[Any]], Any], tensors: list[Any], hold: bool = False
) -> Any:
    """Call ``function`` on the prepared ``tensors``, with the unit's weights gathered.

    With ``hold``, they stay gathered although ``function`` calls the unit itself.
    """
    state = state_of(unit)
    if not is_in(state, "IDLE"):
        return function(tensors)  # called from the unit's own forward, or recomputed
    try:
        (tensors,), _ = state._pre_forward(unit, (tensors,), {})
        if hold:
            put_in(state, "PRE_BACKWARD")  # in this state the unit's hooks neither gather nor free
        try:
            output = function(tensors)
        finally:
            put_in(state, "FORWARD")
            state._modules_to_run_forward.clear()
        return state._post_forward(unit, (tensors,), output)
    except BaseException:
        if state._state_ctx.iter_forward_root in (state, None):
            abandon_forward(state)
        raise


def run_and_release(
    unit: nn.Module, function: Callable[[list[Any]], Any], tensors: list[Any]
) -> Any:
    """Gather the unit's weights once, and free what was gathered unless a backward will follow."""
    state = state_of(unit)
    if not is_in(state, "IDLE"):
        return function(tensors)
    state._lazy_init()
    footprint = Footprint(states_in(*state._modules))
    output = None
    try:
        output = run_as_forward(unit, function, tensors, hold=True)
        return output
    finally:
        if not method_expects_backward(output):
            footprint.erase()


def owns_weights_of(unit: nn.Module, part: nn.Module) -> bool:
    inside = {id(module) for module in part.modules()}
    return any(
        id(module) in inside
        for group in groups_of(state_of(unit))
        for param in group.fsdp_params
        for module in (param._module_info.module, *param._module_info.shared_modules)
    )
