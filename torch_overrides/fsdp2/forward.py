"""Let a forward enter through any unit. See [Note: Root and entry unit]."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from ..core.outputs import hook_hidden_outputs, next_node_number
from ..core.passes import ForwardPass, pause_watching
from ..core.registry import UNITS
from ..core.streams import order_streams
from ..core.tensors import copy_views_of, expects_backward, in_backward, tensors_in
from ..patching.patcher import Function, Patcher, require, temporarily
from . import backward, root
from .param_groups import FORWARD, PRE_BACKWARD, UNIT, param_groups_of, unshard_streams
from .unit import Fsdp2Unit


def install(patcher: Patcher) -> None:
    require(FSDPState, "_post_forward", takes=["self", "module", "input", "output"])
    root.install(patcher)
    backward.install(patcher)
    patcher.wrap(
        FSDPState, "_root_pre_forward", _begin_the_pass, takes=["self", "module", "args", "kwargs"]
    )
    # Not _post_forward: modules hold that as a hook from when they were wrapped.
    patcher.wrap(FSDPState, "_register_pre_backward_hook", _end_the_pass, takes=["self", "output"])
    patcher.wrap(
        FSDPParamGroup,
        "_prefetch_unshard",
        _skip_uninitialised,
        takes=["target_fsdp_param_group", "pass_type"],
    )
    patcher.wrap(FSDPParamGroup, "pre_forward", _note_the_first_node, takes=["self", "module"])
    pre_forward_names = inspect.unwrap(FSDPState._pre_forward).__code__.co_names
    torch_prepares_recomputation = (
        "is_unsharded" in pre_forward_names and "_cast_forward_inputs" in pre_forward_names
    )
    patcher.on_revert(
        UNITS.subscribe(functools.partial(_add_hooks, torch_prepares_recomputation), Fsdp2Unit)
    )


def _add_hooks(torch_prepares_recomputation: bool, unit: Fsdp2Unit) -> None:
    for module in unit.modules:
        if not torch_prepares_recomputation:
            hook = functools.partial(_prepare_recomputation, unit)
            unit.hooks.append(module.register_forward_pre_hook(hook, with_kwargs=True))
        if len(unit.modules) > 1:
            hook = functools.partial(_continue_open_forward, unit)
            unit.hooks.append(module.register_forward_pre_hook(hook, prepend=True))
            hook = functools.partial(_finish_single_module_call, unit)
            unit.hooks.append(module.register_forward_hook(hook, always_call=True))


def _begin_the_pass(original: Function) -> Function:
    """On stock torch, a part may prefetch a unit that never runs, whose weights then go stale."""

    def _root_pre_forward(self: FSDPState, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if (unit := self.__dict__.get(UNIT)) is None:
            return original(self, module, args, kwargs)
        if self._is_root is None:
            pause_watching(unit.subtree())  # initialising looks the weights up
        inputs = original(self, module, args, kwargs)
        forward = unit.tree.running_pass
        if forward is None or forward.entry is unit or forward.entry.is_idle():
            _begin(unit)
        return inputs

    return _root_pre_forward


def _begin(entry: Fsdp2Unit) -> None:
    if entry.tree.running_pass is not None:  # a recomputation stopped early
        entry.tree.running_pass.end(backward_follows=True)
    forward = ForwardPass(entry, is_recomputed=in_backward())
    forward.begin()
    if torch.is_inference_mode_enabled():
        for unit in entry.subtree():
            unit.keep_buffers_writable()
    if entry.state._state_ctx.iter_forward_root is not entry.state:
        # Torch takes this for a part of a forward that it has left open, and so waits for nothing.
        compute = entry.state._device_handle.current_stream()
        order_streams(first=[compute], then=unshard_streams(entry.state._comm_ctx))
    if len(entry.modules) > 1 and not _runs_alone_on_stock(entry):
        # In this state torch does not hook the inputs, so it reduces once for all the calls.
        for param_group in param_groups_of(entry.state):
            param_group._training_state = FORWARD
    if entry.has_always_been_root or forward.is_recomputed:
        return
    states = dict.fromkeys(unit.state for unit in entry.subtree())
    for state in states:
        if not state._states_to_forward_prefetch:
            continue
        inside = [target for target in state._states_to_forward_prefetch if target in states]
        why = "a unit outside the part may never run"
        forward.cleanup.enter_context(
            temporarily(state, why=why, _states_to_forward_prefetch=inside)
        )


def _end_the_pass(original: Function) -> Function:
    """On stock torch, if a part's forward gets no backward, the next one prefetches its units."""

    def _register_pre_backward_hook(self: FSDPState, output: Any) -> Any:
        if (unit := self.__dict__.get(UNIT)) is None:
            return original(self, output)
        if (forward := unit.tree.running_pass) is not None and forward.entry is unit:
            backward_follows = expects_backward(output)
            if unit.is_a_copy and not backward_follows:  # it is about to reshard
                output = copy_views_of(output, unit.params_on_modules())
            forward.end(backward_follows)
        output = original(self, output)
        if type(output) is not torch.Tensor or output._base is not None:
            hook_hidden_outputs(unit, output)
        return output

    return _register_pre_backward_hook


def _note_the_first_node(original: Function) -> Function:
    """Record the number of the first autograd node of the unit's forward, as torch does not.

    The nodes before that one cast and hook the inputs, and run when the unit's backward is over.
    """

    def pre_forward(self: FSDPParamGroup, *args: Any) -> Any:
        is_entering = self._training_state is not FORWARD
        inputs = original(self, *args)
        if is_entering and (unit := self.__dict__.get(UNIT)) is not None:
            unit.first_node = next_node_number()
            if len(unit.modules) > 1:
                unit.has_hooked_inputs = expects_backward(tensors_in(inputs))
        return inputs

    return pre_forward


def _skip_uninitialised(original: Function) -> Function:
    """On stock torch, a part's prefetch of a unit that has no streams yet raises AttributeError."""

    def _prefetch_unshard(target_fsdp_param_group: FSDPParamGroup, pass_type: str) -> None:
        if "all_gather_stream" in target_fsdp_param_group.comm_ctx.__dict__:
            original(target_fsdp_param_group, pass_type)

    return _prefetch_unshard


def _prepare_recomputation(unit: Fsdp2Unit, _module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Older releases leave a recomputed unit's inputs uncast, and may leave it resharded."""
    if unit.state._training_state is not PRE_BACKWARD:
        return None
    unit.unshard()
    return unit.cast_inputs((args, kwargs))


def _runs_alone_on_stock(unit: Fsdp2Unit) -> bool:
    """Return whether torch can call one module of this unit of several, as for a chunked loss.

    It then leaves the unit's forward open, and reduces from a hook on the module's inputs.
    """
    return unit.is_adopted and hasattr(unit.state, "_force_complete_incomplete_states")


def _continue_open_forward(unit: Fsdp2Unit, _module: nn.Module, _args: Any) -> None:
    """Begin a pass for a further call in a forward that torch has left open, as torch does not."""
    if unit.is_left_open():
        _begin(unit)


def _finish_single_module_call(unit: Fsdp2Unit, module: nn.Module, args: Any, output: Any) -> Any:
    """End the pass of a unit of several modules when one of them was called on its own."""
    state, forward = unit.state, unit.tree.running_pass
    if state._training_state is not FORWARD:
        return None
    if state._is_root is None:  # its initialisation raised
        unit.after_forward()
    if forward is None or forward.entry is not unit:
        return None
    if _runs_alone_on_stock(unit):
        awaits_backward = any(outer in unit.tree.awaiting_backward for outer in unit.ancestors())
        if torch.is_grad_enabled() and not (
            unit.has_hooked_inputs or awaits_backward or unit.needs_unshard()
        ):
            unit.join_on_gradient()  # no hook of torch's would
        forward.leave()
        return None
    if in_backward():
        return None
    state._modules_to_run_forward.clear()
    with unit.not_resharding("as on stock, for a head that is called in chunks"):
        return state._post_forward(module, args, output)
