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

import torch
import torch.distributed as dist
import torch.distributed.fsdp as torch_fsdp
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.fx import _symbolic_trace
from torch.nn.utils.parametrize import ParametrizationList

from ..core.casting import casting_where_refused
from ..core.entry import not_watching, refresh
from ..core.interception import (
    ALWAYS_HANDLED,
    ClassInterceptor,
    Handler,
    intercept,
    intercept_call,
    owner_of,
    set_owner,
)
from ..core.meeting import checks_ranks, compare_ranks, meet, meet_to_look_up
from ..core.registry import (
    UNITS,
    defines,
    is_wrapper,
    owns_weights_of,
    require_for,
    unwrapped,
    walk,
)
from ..core.tensors import (
    copy_views_of,
    full_tensor,
    in_backward,
    in_fake_mode,
    is_dtensor,
    tensors_in,
)
from ..core.tracing import recorded
from ..core.units import Body, DataParallel, Unit, UnitRef
from ..patching.activation import ACTIVATION, require_active
from ..patching.patcher import Function, Patcher, require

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
    if not ACTIVATION.is_active(unit.calls.entry_override) or unit.is_hidden_root:
        return
    with_weights = {id(info.module) for info in unit.param_infos()}
    if unit.module in unit.modules:  # FSDP2, whose own hooks handle a call of these modules
        for top in unit.modules:
            _intercept_children(top, unit.unit_ref, with_weights)
            set_owner(top, _handle, unit.unit_ref)
        return
    _intercept(unit.module, unit.unit_ref, with_weights)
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


def _handle(module: nn.Module, body: Body, tensors: list[object]) -> object:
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
    shards: list[Any] = unit.sharded_params()
    if not shards or _is_fx_tracing() or (in_fake_mode() and not is_fake(shards[0])):
        return True
    meshes = [tensor.device_mesh for tensor in inputs if is_dtensor(tensor)]
    return getattr(shards[0], "device_mesh", None) in meshes


def run_call(unit: Unit, module: nn.Module, body: Body, tensors: list[object], caller: str) -> Any:
    """Run ``body(tensors)``, a call of ``module``, with the weights of ``unit`` whole."""
    prepare_for_call(unit)
    unit.calls.has_had_inner_calls = True

    def with_casts(tensors: list[object]) -> object:
        with casting_where_refused(unit, module, tensors):
            return body(tensors)

    def without_views(tensors: list[object]) -> object:
        output = with_casts(tensors)
        if unit.calls.scope and unit.filter_kept([unit]):
            return output  # generate() keeps that memory until it returns
        return copy_views_of(output, unit.params_on_modules())

    with _meeting_if_needed(unit, module, caller, "calls"):
        if unit.calls.can_run_as_on_stock():
            # As in a forward, what a layer does to its own weights, such as max_norm, is no edit.
            with not_watching(unit):
                output = unit.calls.run_as_on_stock(with_casts, tensors)
        else:
            output = unit.calls.run_inner(module, without_views, tensors)
    return _announce_output(unit, output)


def prepare_for_call(unit: Unit) -> None:
    unit.recover()
    if unit.is_idle() and not in_backward():
        refresh([unit], "a call in {}")


def _announce_output(unit: Unit, output: object) -> object:
    """Show ``output`` to the hooks that would have seen the output of the unit's forward."""
    for hook in unit.calls.output_hooks:
        hook(output)
    return output


def _meeting_if_needed(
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
    if checks_ranks():
        compare_ranks(unit, f"in {caller}".replace("in Calling", "calling"), process_groups)
    else:
        ranks = DataParallel(tuple(process_groups), unit.data_parallel()[0].device)
        meet(ranks, unit.meeting_key, caller, override)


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


def run_registered(module: nn.Module, body: Body, tensors: list[object]) -> object:
    """The handler of a registered method, which runs it as a forward of the nearest unit."""
    unit = UNITS.around(module)
    if unit is None or not (unit.module is module or module in UNITS or UNITS.owners(module)):
        return body(tensors)
    if unit.is_summoned_as_plain:
        return body(tensors)
    if unit.calls.torch_registers_methods:  # stock torch all-gathers too, so there is no meeting
        return _announce_output(unit, unit.calls.run_as_forward(body, tensors))
    prepare_for_call(unit)
    with _meeting_if_needed(unit, module, f"A method of {UNITS.path(module)}", "forward_methods"):
        return _announce_output(unit, unit.calls.run_as_forward(body, tensors))


ALWAYS_HANDLED.append(run_registered)


def get_full_parameter(model: nn.Module, name: str) -> torch.Tensor:
    """Return the whole parameter ``name`` of ``model``, as the model's forward would use it.

    Every rank must call this. Its gradient reaches the shards, averaged as FSDP's
    others are. ``name`` is as in the unwrapped model; an unknown one raises
    ``ValueError`` on all ranks. A sharded weight comes as a new tensor, in the dtype that the
    forward uses, and any other as itself. This works inside a forward too.
    """
    require_for(model, "get_full_parameter", "fsdp1_summon", "fsdp2_entry")
    if UNITS.within(model) or UNITS.ancestors(model):
        require_active("stale_weights", "get_full_parameter")  # it may leave a unit kept
    *steps, attribute = name.split(".")
    module: Any = model
    for step in steps:
        module = getattr(module, step, None)
    owner, is_known = None, False
    if isinstance(module, nn.Module):
        module = unwrapped(module)
        owner = _owner_of(module, attribute)
        is_known = owner is not None or module._parameters.get(attribute) is not None
    problem = None if is_known else f"{UNITS.path(model)} has no parameter {name!r}"
    meet_to_look_up("get_full_parameter", model, name, problem)
    if owner is None:
        return full_tensor(module._parameters[attribute])

    def clone_parameter(_: list[object]) -> torch.Tensor:
        # A reshard will free the unsharded parameter, so clone it. Under tensor parallelism it is
        # still a DTensor, so make it a full tensor first.
        return full_tensor(getattr(module, attribute)).clone()

    if owner.calls.can_run_directly():
        return clone_parameter([])
    return run_call(
        owner, module, clone_parameter, [], f"get_full_parameter of {UNITS.path(module)}"
    )


def _owner_of(module: nn.Module, attribute: str) -> Unit | None:
    for unit, infos in UNITS.owners(module):
        if any(info.module is module and info.name == attribute for info in infos):
            return unit
    return None
