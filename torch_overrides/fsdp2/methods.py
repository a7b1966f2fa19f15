"""Run a function other than ``forward`` as an FSDP2 unit's forward."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .._hierarchy import path_of, walk
from .._meeting import meet
from .._patching import lent
from .._torch_helpers import in_backward
from .units import (
    WEIGHT_HOOKS,
    State,
    cast_inputs,
    discard_failed_backward,
    finish_interrupted,
    groups_of,
    is_in,
    must_gather,
    put_in,
    state_of,
    staying_gathered,
)


def run_as_forward(
    unit: nn.Module, function: Callable[[list[Any]], Any], tensors: list[Any]
) -> Any:
    """Call ``function`` on the prepared ``tensors``, with the unit's weights gathered."""
    state = state_of(unit)
    discard_failed_backward(state)
    if not is_in(state, "IDLE"):  # called from the unit's own forward, or recomputed
        for group in groups_of(state):
            group.unshard()
            group.wait_for_unshard()
        output = function(cast_inputs(state, tensors))
        with lent(state, _training_state=type(state._training_state).PRE_BACKWARD):
            return state._post_forward(unit, (), output)  # in that state it only casts
    try:
        (tensors,), _ = state._pre_forward(unit, (tensors,), {})
        try:
            output = function(tensors)
        finally:
            put_in(state, "FORWARD")
            state._modules_to_run_forward.clear()
        return state._post_forward(unit, (tensors,), output)
    except BaseException:
        if state._state_ctx.iter_forward_root in (state, None) and not in_backward():
            finish_interrupted(state)
        raise


def run_gathered(unit: nn.Module, function: Callable[[], Any], caller: str, override: str) -> Any:
    """Call ``function`` with the unit's weights gathered, and cast nothing."""
    state = state_of(unit)
    discard_failed_backward(state)
    if not is_in(state, "IDLE"):
        return function()
    missing = [group for group in groups_of(state) if must_gather(group)]
    sharded = [group for group in missing if hasattr(group.mesh_info, "shard_process_group")]
    process_groups = [group._all_gather_process_group for group in sharded]
    meet(process_groups, state._device, path_of(unit), caller, override)
    state._lazy_init()
    try:
        with _held(state):
            output = function()
    finally:
        for group in missing:
            if group.is_unsharded and is_in(group, "IDLE") and not in_backward():
                with group.use_training_state(type(group._training_state).FORWARD):
                    group.reshard()  # if reshard_after_forward says so
    return state._register_pre_backward_hook(output)


@contextlib.contextmanager
def _held(state: State) -> Iterator[None]:
    """Keep the weights gathered through the unit's own forwards, and through their backward."""
    with staying_gathered(state), contextlib.ExitStack() as stack:
        for group in groups_of(state):
            stack.enter_context(lent(group, _register_post_backward_hook=lambda *inputs: inputs))
            group.unshard()
            group.wait_for_unshard()
            with group.use_training_state(group._training_state):
                group.pre_forward(None, (), {})
        if torch.is_grad_enabled():
            _reduce_whenever_used(state)
        yield


def _reduce_whenever_used(state: State) -> None:
    """Have a backward reduce the gradients even if it comes through no output of any unit."""
    hooks = state._state_ctx.__dict__.setdefault(WEIGHT_HOOKS, {})
    hook = torch.utils.hooks.unserializable_hook(functools.partial(_join, weakref.ref(state)))
    for group in groups_of(state):
        for param in group.fsdp_params:
            if param not in hooks and param._unsharded_param.requires_grad:
                hooks[param] = param._unsharded_param.register_hook(hook)


def _join(state: weakref.ref[State], _gradient: torch.Tensor) -> None:
    if (alive := state()) is not None:
        alive._register_root_post_backward_final_callback()


def owns_weights_of(unit: nn.Module, part: nn.Module) -> bool:
    inside = {id(module) for module in walk(part)}
    return any(
        id(module) in inside
        for group in groups_of(state_of(unit))
        for param in group.fsdp_params
        for module in (param._module_info.module, *param._module_info.shared_modules)
    )
