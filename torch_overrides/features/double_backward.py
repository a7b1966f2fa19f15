"""Let a backward run through what ``torch.autograd.grad(..., create_graph=True)`` returned.

The first backward runs as on stock torch, and reshards. The graph that it builds has saved the
weights, and leads into the middle of each unit's forward, past FSDP's hooks. So a gradient for one
of its results all-gathers every unit that the first backward reached, and leaves them unsharded
until the second backward ends. If the graph is dropped, nothing is left behind.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd.graph import Node

from ..core.backward import GRAD_CALL, call_before, nodes_of
from ..core.registry import UNITS
from ..core.tensors import in_backward, tensors_in
from ..core.tracing import recorded
from ..core.unit import Unit
from ..patching.patcher import Function, Patcher

_BATCHED = torch._C._dispatch_key_parse("Batched")


def install(patcher: Patcher) -> None:
    # Where possible, wrap the function that torch.autograd.grad calls, since scripts import grad
    # itself under names of their own.
    if hasattr(torch.autograd, "_engine_run_backward"):
        patcher.wrap(torch.autograd, "_engine_run_backward", _hook_the_gradients)
    else:
        patcher.wrap(torch.autograd, "grad", _hook_the_gradients, rebind_in="")


def _hook_the_gradients(original: Function) -> Function:
    """On stock torch, the second backward reads weights that the first has resharded."""

    def grad(*args: Any, **kwargs: Any) -> Any:
        is_plain_backward = kwargs.get("accumulate_grad", False)
        if is_plain_backward or not UNITS or in_backward():
            return original(*args, **kwargs)
        if torch._C._are_functorch_transforms_active():
            return original(*args, **kwargs)
        reached: dict[Unit, None] = {}
        GRAD_CALL.reached, differentiable = reached, []
        try:
            # GRAD_CALL is thread-local, and autograd would run a GPU's hooks on another thread.
            with torch.autograd.set_multithreading_enabled(False):
                gradients = original(*args, **kwargs)
            differentiable = _nodes_of_all(gradients) if reached else []
        finally:
            GRAD_CALL.reached = None
            for unit in reached:
                if unit.tree.running_pass is not None and not unit.forward.is_running():
                    unit.backward.return_to_forward(backward_follows=bool(differentiable))
        for node in differentiable:
            call_before(node, _keep_unsharded, list(reached))
        return gradients

    return grad


def _nodes_of_all(gradients: object) -> list[Node]:
    """Return the autograd nodes of all tensors in ``gradients``."""
    nodes: list[Node] = []
    for tensor in tensors_in(gradients):
        # With is_grads_batched, as in a vectorised Jacobian, the graph is on the tensor inside.
        is_batched = torch._C._dispatch_keys(tensor).has(_BATCHED)
        nodes += nodes_of(torch._remove_batch_dim(tensor, 1, 1, 0) if is_batched else tensor)
    return nodes


def _keep_unsharded(unit: Unit) -> None:
    with recorded("all_gather_for_double_backward", unit.path):
        unit.backward.keep_unsharded()
