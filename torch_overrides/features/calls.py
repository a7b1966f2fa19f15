"""Let a module be called from outside the forward of the unit that owns its weights.

Take ``model.head(h)``, where the root owns the head's weights. On stock torch only the root's
forward unshards them. Here the head has an interceptor, which sends such an *inner call* to
``run_call``. Registered methods, ``generate()`` and ``get_full_parameter`` come there too.

- If the weights are whole already, the call is stock's. A backward through it gets hooks that do
  nothing unless FSDP's own would miss it.
- Otherwise the ranks meet, and FSDP's own pre-forward and post-forward run around the call.
"""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.fx import _symbolic_trace
from torch.nn.utils.parametrize import ParametrizationList

from ..core import rank_check
from ..core.casting import casting_where_refused
from ..core.interception import (
    ClassInterceptor,
    Handler,
    intercept,
    intercept_call,
    owner_of,
    set_owner,
)
from ..core.meeting import meet
from ..core.passes import refresh
from ..core.registry import UNITS, owns_weights_of, walk
from ..core.tensors import copy_views_of, in_backward, in_fake_mode, is_dtensor, tensors_in
from ..core.tracing import recorded
from ..core.unit import Unit
from ..core.unit.calls import Body, UnitRef
from ..patching.activation import ACTIVATION
from ..patching.patcher import Patcher, require

_is_fx_tracing = (
    getattr(_symbolic_trace, "is_fx_symbolic_tracing", None) or _symbolic_trace.is_fx_tracing
)


def install(patcher: Patcher) -> None:
    require(nn.Module, "_call_impl")  # interceptors look it up on a module's class
    patcher.on_revert(UNITS.subscribe(_intercept_modules_of))
    intercept_in_fsdp2_classes(patcher, "forward", _handle)


def intercept_in_fsdp2_classes(patcher: Patcher, name: str, handler: Handler) -> None:
    """Intercept a method in the classes that fully_shard makes, which leaves modules unmarked."""

    def intercept_in(cls: type) -> None:
        method = inspect.getattr_static(cls, name, None)
        if name not in vars(cls) and inspect.isfunction(method) and is_plain_function(method):
            setattr(cls, name, ClassInterceptor(cls, name, handler))
            patcher.on_revert(lambda: delattr(cls, name))

    patcher.on_revert(UNITS.subscribe_to_fsdp2_classes(intercept_in))


def is_plain_function(method: object) -> bool:
    """A generator has returned before it does anything, so there is no call to wrap."""
    return callable(method) and not inspect.isgeneratorfunction(inspect.unwrap(method))


def wrapper_of(module: nn.Module) -> nn.Module:
    """Return the FSDP1 wrapper that ``module`` keeps alive, or ``module`` if it has none."""
    return next(
        (unit.modules[0] for unit in UNITS.parents(module) if unit.module is module), module
    )


def _intercept_modules_of(unit: Unit) -> None:
    if not ACTIVATION.is_active(unit.calls.entry_override) or unit.nesting.is_stand_in:
        return
    with_weights = {id(info.module) for info in unit.params.infos()}
    if unit.module in unit.modules:  # FSDP2, whose own hooks handle a call of these modules
        for top in unit.modules:
            _intercept_children(top, unit.calls.unit_ref, with_weights)
            set_owner(top, _handle, unit.calls.unit_ref)
        return
    _intercept(unit.module, unit.calls.unit_ref, with_weights)
    if id(unit.module) in with_weights:  # otherwise its forward gets by with its layers' calls
        intercept(unit.module, "forward", _handle)


def _intercept(module: nn.Module, owner: UnitRef, with_weights: set[int]) -> bool:
    """Intercept each module from here down that contains weights, and return if this one does."""
    if isinstance(module, ParametrizationList):
        # It is called whenever the weight is read, so it gets no interceptor.
        return any(id(inner) in with_weights for inner in walk(module))
    if _intercept_children(module, owner, with_weights) or id(module) in with_weights:
        intercept_call(module, _handle, owner)
        return True
    return False


def _intercept_children(module: nn.Module, owner: UnitRef, with_weights: set[int]) -> bool:
    children = [each for each in module._modules.values() if each is not None and each not in UNITS]
    return sum(_intercept(child, owner, with_weights) for child in children) > 0


def _handle(module: nn.Module, body: Body, tensors: list[Any]) -> Any:
    """Handle a call of ``module`` while the unit that owns its weights is not in its forward."""
    unit = owner_of(module)
    if unit is None:
        return body(tensors)
    if "_orig_mod" in module._modules:  # torch.compile's wrapper
        module = module._orig_mod  # type: ignore[assignment]
    if in_backward() and not (unit.is_idle() or unit.calls.has_had_inner_calls):
        # Activation checkpointing is repeating a part of the unit's own forward.
        if not unit.tree.has_cast_where_refused:
            return body(tensors)
        with casting_where_refused(unit, module, tensors):
            return body(tensors)
    if _needs_no_weights(unit, tensors_in(tensors)) or not owns_weights_of(unit, module):
        return body(tensors)
    return run_call(unit, module, body, tensors, f"Calling {UNITS.path(module)}")


def _needs_no_weights(unit: Unit, inputs: list[Any]) -> bool:
    """Return whether FX or torch.export is tracing, or the inputs are sharded as the weights are.

    A model that was built in fake mode, for a memory estimate, runs there like a real one.
    """
    shards: list[Any] = unit.params.sharded()
    if not shards or _is_fx_tracing() or (in_fake_mode() and not is_fake(shards[0])):
        return True
    meshes = [tensor.device_mesh for tensor in inputs if is_dtensor(tensor)]
    return getattr(shards[0], "device_mesh", None) in meshes


def run_call(unit: Unit, module: nn.Module, body: Body, tensors: list[Any], caller: str) -> Any:
    """Run ``body(tensors)``, a call of ``module``, with the weights of ``unit`` whole."""
    prepare_for_call(unit)
    unit.calls.has_had_inner_calls = True

    def with_casts(tensors: list[Any]) -> Any:
        with casting_where_refused(unit, module, tensors):
            return body(tensors)

    def without_views(tensors: list[Any]) -> Any:
        output = with_casts(tensors)
        return output if unit.calls.scope else copy_views_of(output, unit.params.on_modules())

    with meeting_if_needed(unit, module, caller, "calls"):
        if unit.calls.can_run_as_on_stock():
            output = unit.calls.run_as_on_stock(with_casts, tensors)
        else:
            output = unit.calls.run_inner(module, without_views, tensors)
    return announce_output(unit, output)


def prepare_for_call(unit: Unit) -> None:
    unit.backward.recover()
    if unit.is_idle() and not in_backward():
        refresh([unit], "a call in {}")


def announce_output(unit: Unit, output: Any) -> Any:
    """Show ``output`` to the hooks that would have seen the output of the unit's forward."""
    for hook in unit.calls.output_hooks:
        hook(output)
    return output


def meeting_if_needed(
    unit: Unit, module: nn.Module, caller: str, override: str
) -> contextlib.AbstractContextManager[None]:
    """Meet the other ranks if a call of ``module`` will all-gather, and record that call."""
    process_groups = [] if in_backward() else unit.calls.process_groups_to_unshard_on(module)
    if not process_groups:
        return contextlib.nullcontext()
    if unit.calls.scope is None:
        meet_for(unit, caller, override, process_groups)
    else:
        unit.calls.scope.meet_once(process_groups)
    return recorded("all_gather_and_call", UNITS.path(module))


def meet_for(
    unit: Unit, caller: str, override: str, process_groups: list[dist.ProcessGroup]
) -> None:
    """Wait until all ranks of ``process_groups`` make this call, or raise."""
    if rank_check.is_on():
        rank_check.compare(unit, f"in {caller}".replace("in Calling", "calling"), process_groups)
    else:
        device = unit.params.data_parallel()[0].device
        meet(process_groups, device, unit.meeting_key, caller, override)
