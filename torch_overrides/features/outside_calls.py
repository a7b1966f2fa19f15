"""Run a module's call that comes from outside the forward of the unit that owns its weights."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from torch.fx import _symbolic_trace

from ..core.registry import owns_weights_of
from ..core.tensors import copy_views_of, in_backward, is_dtensor, tensors_in
from ..core.unit import Unit
from ..core.unit.calls import Body
from .running import Caller, run_call

_is_fx_tracing = (
    getattr(_symbolic_trace, "is_fx_symbolic_tracing", None) or _symbolic_trace.is_fx_tracing
)


class OutsideCalls:
    """Runs one module's calls that come from outside its owner's forward."""

    def __init__(self, owner: Unit) -> None:
        self._owner = owner.calls.unit_ref
        self._input_dtypes: set[tuple[torch.dtype, ...]] = set()

    def __call__(self, module: nn.Module, work: Body, tensors: list[Any]) -> Any:
        owner, inputs = self._owner.unit, tensors_in(tensors)
        assert owner is not None  # or the interceptor would have skipped this
        dtypes = tuple(tensor.dtype for tensor in inputs)
        # Checkpointing also repeats calls that were made inside the forward, and need nothing.
        is_repeat_from_inside = (
            in_backward() and not owner.is_idle() and dtypes not in self._input_dtypes
        )
        is_symbolic = _is_fx_tracing()  # it computes nothing, on any one rank
        if is_repeat_from_inside or is_symbolic or _computes_on_shards(owner, inputs):
            return work(tensors)
        if not owns_weights_of(owner, module):
            return work(tensors)
        self._input_dtypes.add(dtypes)
        if not owner.calls.has_whole_weights():
            work = functools.partial(_without_views_of_weights, owner, work)
        how = functools.partial(owner.calls.run_inner, module)
        return run_call(owner, how, module, work, tensors, Caller("Calling {}", "calls"))


def _without_views_of_weights(owner: Unit, work: Body, tensors: list[Any]) -> Any:
    return copy_views_of(work(tensors), owner.params.on_modules())


def _computes_on_shards(owner: Unit, inputs: list[Any]) -> bool:
    """FSDP2's shards work as they are with inputs that are DTensors on the same mesh."""
    meshes = [tensor.device_mesh for tensor in inputs if is_dtensor(tensor)]
    return bool(meshes) and getattr(owner.params.sharded()[0], "device_mesh", None) in meshes
