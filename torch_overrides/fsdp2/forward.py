"""Let a forward enter through any unit. See [Note: Root and entry unit]."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from ..core.backward import hook_hidden_outputs, next_node_number
from ..core.passes import ForwardPass
from ..core.registry import UNITS
from ..core.tensors import expects_backward, in_backward, tensors_in
from ..patching.patcher import Function, Patcher, require, temporarily
from . import backward, root
from .param_groups import FORWARD, PRE_BACKWARD, UNIT, Group, State, param_groups_of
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
    names = inspect.unwrap(FSDPState._pre_forward).__code__.co_names
    prepares = "is_unsharded" in names and "_cast_forward_inputs" in names
    patcher.on_revert(UNITS.subscribe(functools.partial(_add_hooks, prepares), Fsdp2Unit))


def _add_hooks(torch_prepares_recomputation: bool, unit: Fsdp2Unit) -> None:
    for module in unit.modules:
        if not torch_prepares_recomputation:
            hook = functools.partial(_prepare_recomputation, unit)
            unit.hooks.append(module.register_forward_pre_hook(hook, with_kwargs=True))
        if len(unit.modules) > 1:
            hook = functools.partial(_complete_lone_member, unit)
            unit.hooks.append(module.register_forward_hook(hook, always_call=True))


def _begin_the_pass(original: Function) -> Function:
    """A stock part may prefetch a unit that never runs, whose gathered weights then go stale."""

    def _root_pre_forward(self: State, module: nn.Module, args: Any, kwargs: Any) -> Any:
        inputs = original(self, module, args, kwargs)
        if self._state_ctx.iter_forward_root is self:
            _begin(self.__dict__[UNIT])
        return inputs

    return _root_pre_forward


def _begin(entry: Fsdp2Unit) -> None:
    if entry.tree.running_pass is not None:  # a grouped unit was left open
        entry.tree.running_pass.end(backward_follows=True)
    forward = ForwardPass(entry, is_recomputed=in_backward())
    forward.begin()
    for unit in entry.subtree() if torch.is_inference_mode_enabled() else ():
        unit.unsharded.keep_buffers_writable()
    if len(entry.modules) > 1:
        # torch then adds no hook to the inputs, and reduces once for all such calls.
        for group in param_groups_of(entry.state):
            group._training_state = FORWARD
    if entry.nesting.has_always_been_root or forward.is_recomputed:
        return
    states = dict.fromkeys(unit.state for unit in entry.subtree())
    for state in (each for each in states if each._states_to_forward_prefetch):
        inside = [each for each in state._states_to_forward_prefetch if each in states]
        why = "a unit outside the part may never run"
        forward.cleanup.enter_context(
            temporarily(state, why=why, _states_to_forward_prefetch=inside)
        )


def _end_the_pass(original: Function) -> Function:
    """On stock, the next backward prefetches the units of a part's forward that had none."""

    def _register_pre_backward_hook(self: State, output: Any) -> Any:
        if self._state_ctx.iter_forward_root is self:
            forward = self.__dict__[UNIT].tree.running_pass
            if forward is not None:
                forward.end(expects_backward(output))
        output = original(self, output)
        if type(output) is not torch.Tensor or output._base is not None:
            hook_hidden_outputs(self.__dict__[UNIT], output)
        return output

    return _register_pre_backward_hook


def _note_the_first_node(original: Function) -> Function:
    """The nodes before it, which cast and hook the inputs, run when the unit's backward is over."""

    def pre_forward(self: Group, *args: Any) -> Any:
        is_entering = self._training_state is not FORWARD
        inputs = original(self, *args)
        if is_entering and (unit := self.__dict__.get(UNIT)) is not None:
            unit.backward.first_node = next_node_number()
        return inputs

    return pre_forward


def _skip_uninitialised(original: Function) -> Function:
    """A part's prefetch of a unit that has no streams yet raises AttributeError on stock."""

    def _prefetch_unshard(target_fsdp_param_group: Group, pass_type: str) -> None:
        if "all_gather_stream" in target_fsdp_param_group.comm_ctx.__dict__:
            original(target_fsdp_param_group, pass_type)

    return _prefetch_unshard


def _prepare_recomputation(unit: Fsdp2Unit, _module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Older releases leave a recomputed unit's inputs uncast, and may leave its weights freed."""
    if unit.state._training_state is not PRE_BACKWARD:
        return None
    unit.unsharded.unshard()
    return unit.forward.cast_inputs((args, kwargs))


def _complete_lone_member(unit: Fsdp2Unit, module: nn.Module, args: Any, output: Any) -> Any:
    """End the pass of a grouped unit when one of its modules was called on its own."""
    state = unit.state
    if state._training_state is not FORWARD or in_backward():
        return None
    if state._is_root is None:  # its initialisation raised
        unit.forward.after()
    if state._state_ctx.iter_forward_root is not state or _is_chunked_loss(unit, args):
        return None
    state._modules_to_run_forward.clear()
    with unit.unsharded.not_resharding("as on stock, for a head that is called in chunks"):
        return state._post_forward(module, args, output)


def _is_chunked_loss(unit: Fsdp2Unit, args: Any) -> bool:
    """Whether torch keeps this group open on purpose, until the enclosing unit's backward."""
    return (
        hasattr(unit.state, "_force_complete_incomplete_states")
        and expects_backward(tensors_in(args))
        and any(outer in outer.tree.awaiting for outer in unit.ancestors())
    )
