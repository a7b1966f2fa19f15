"""Handle an inner call: one from outside the forward of the unit that owns the module's weights.

calls.py gives an overview. The module's interceptor sends the call here. Those calls that need no
unsharding run as they are, and the others go on to running.py.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.fx import _symbolic_trace

from ..core.registry import owns_weights_of
from ..core.tensors import copy_views_of, in_backward, in_fake_mode, is_dtensor, tensors_in
from ..core.unit import Unit
from ..core.unit.calls import Body
from .running import Caller, run_call

_is_fx_tracing = (
    getattr(_symbolic_trace, "is_fx_symbolic_tracing", None) or _symbolic_trace.is_fx_tracing
)


class InnerCalls:
    """The handler of one module's inner calls. ``owner`` is the unit that owns its weights."""

    def __init__(self, owner: Unit) -> None:
        self._owner = owner.calls.unit_ref
        self._input_dtypes: set[tuple[torch.dtype, ...]] = set()
        """The input dtypes of the inner calls so far, by which to recognise their recomputation."""

    def __call__(self, module: nn.Module, body: Body, tensors: list[Any]) -> Any:
        owner, inputs = self._owner.unit, tensors_in(tensors)
        assert owner is not None  # otherwise the interceptor would have skipped its handler
        dtypes = tuple(tensor.dtype for tensor in inputs)
        # Activation checkpointing also recomputes calls that were made inside the owner's forward.
        # Those are no inner calls, and need nothing from us.
        is_recomputing_the_forward = (
            in_backward() and not owner.is_idle() and dtypes not in self._input_dtypes
        )
        if is_recomputing_the_forward or _is_symbolic(owner) or _computes_on_shards(owner, inputs):
            return body(tensors)
        if not owns_weights_of(owner, module):  # the user has replaced weights since sharding
            return body(tensors)
        self._input_dtypes.add(dtypes)
        if not owner.calls.has_full_weights():
            body = functools.partial(_without_views_of_weights, owner, body)
        run_in_unit = functools.partial(owner.calls.run_inner, module)
        return run_call(owner, run_in_unit, module, body, tensors, Caller("Calling {}", "calls"))


def _is_symbolic(owner: Unit) -> bool:
    """Return whether FX or torch.export is tracing, which one rank may do alone.

    A model that was built in fake mode, for a memory estimate, runs there like a real one.
    """
    return _is_fx_tracing() or (in_fake_mode() and not is_fake(owner.params.sharded()[0]))


def _without_views_of_weights(owner: Unit, body: Body, tensors: list[Any]) -> Any:
    """Run ``body``, and clone the outputs that are views of weights, which a reshard would free."""
    return copy_views_of(body(tensors), owner.params.on_modules())


def _computes_on_shards(owner: Unit, inputs: list[torch.Tensor]) -> bool:
    """Return whether an input is a DTensor on the mesh of FSDP2's shards, which then suffice."""
    meshes = [tensor.device_mesh for tensor in inputs if is_dtensor(tensor)]  # type: ignore[attr-defined]
    return bool(meshes) and getattr(owner.params.sharded()[0], "device_mesh", None) in meshes
