"""Let a loss use the tensors that a forward hook was shown.

FSDP prepares a unit's backward from hooks on the unit's outputs, which the gradient of such a
tensor may never pass. So that gradient prepares every unit whose forward was running when the hook
saw the tensor, as a gradient for the units' own outputs would.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..core.backward import prepare_on_gradient
from ..core.compile import is_tracing, traced
from ..core.module_hooks import has_users_forward_hooks
from ..core.registry import UNITS
from ..core.tensors import in_backward
from ..core.unit import Unit
from ..patching.patcher import Function, Patcher
from .calls import intercept_call
from .interception import AROUND_HOOKS


def install(patcher: Patcher) -> None:
    for name in ("register_forward_hook", "register_forward_pre_hook"):
        patcher.wrap(nn.Module, name, _intercept_when_hooked)
    AROUND_HOOKS.append(_call_hooked_module)
    patcher.on_revert(AROUND_HOOKS.clear)
    patcher.on_revert(UNITS.subscribe(_intercept_hooked_modules))


def _intercept_when_hooked(original: Function) -> Function:
    """Only modules with sharded weights have an interceptor, but a hook may go on any module."""

    @traced
    def register_hook(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        handle = original(self, *args, **kwargs)
        if not is_tracing() and UNITS.was_enclosed(self) and has_users_forward_hooks(self):
            intercept_call(self)
        return handle

    return register_hook


def _intercept_hooked_modules(unit: Unit) -> None:
    for top in unit.modules:
        for _, module in UNITS.region(top):
            if has_users_forward_hooks(module):
                intercept_call(module)


def _call_hooked_module(
    module: nn.Module, call: Callable[..., Any], is_compiled: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """Run ``call``, and put a backward hook on each tensor that the user's forward hooks see."""
    if not torch.is_grad_enabled() or in_backward() or not has_users_forward_hooks(module):
        return call(*args, **kwargs)
    # Outermost first, as in a backward from the model's output.
    units = [*reversed(UNITS.ancestors(module)), *filter(None, [UNITS.of(module)])]
    hooked_nodes: set[torch.autograd.graph.Node] = set()

    def hook_tensors(_module: nn.Module, *shown: object) -> None:
        running = [unit for unit in units if unit.forward.is_running()]
        prepare_on_gradient(running, list(shown), hooked_nodes)

    hook_tensors(module, args, kwargs)
    with contextlib.ExitStack() as stack:
        if not is_compiled:
            # Go before the user's hooks: one may keep the output that it got, and return another.
            stack.enter_context(module.register_forward_hook(hook_tensors, prepend=True))
        output = call(*args, **kwargs)
    hook_tensors(module, output)
    return output
