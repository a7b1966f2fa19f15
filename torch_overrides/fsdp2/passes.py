"""Let a forward enter, and a backward end, anywhere. See [Note: Root and entry unit]."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import nn
from torch.autograd import Variable
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from ..core.entry import ForwardPass, pause_watching, resume_watching
from ..core.meeting import compare_notes
from ..core.outputs import hook_hidden_outputs, next_node_number
from ..core.registry import UNITS
from ..core.tensors import (
    copy_views_of,
    expects_backward,
    in_autograd_grad,
    in_backward,
    order_streams,
    tensors_in,
)
from ..core.units import Role
from ..patching.patcher import Function, Patcher, require, temporarily
from .root import install_adoption
from .unit import Fsdp2Unit
from .weights import (
    FORWARD,
    IDLE,
    POST_BACKWARD,
    PRE_BACKWARD,
    UNIT,
    param_groups_of,
    unshard_streams,
)


def install(patcher: Patcher) -> None:
    require(FSDPState, "_post_forward", takes=["self", "module", "input", "output"])
    install_adoption(patcher)
    _install_backward(patcher)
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
            hook: Function = functools.partial(_prepare_recomputation, unit)
            unit.hooks.append(module.register_forward_pre_hook(hook, with_kwargs=True))
        if len(unit.modules) > 1:
            hook = functools.partial(_continue_open_forward, unit)
            unit.hooks.append(module.register_forward_pre_hook(hook, prepend=True))
            hook = functools.partial(_finish_single_module_call, unit)
            unit.hooks.append(module.register_forward_hook(hook, always_call=True))


def _begin_the_pass(original: Function) -> Function:
    """On stock torch, a part may prefetch a unit that never runs, whose weights then go stale."""

    def _root_pre_forward(self: FSDPState, module: nn.Module, args: Any, kwargs: Any) -> object:
        if (unit := self.__dict__.get(UNIT)) is None:
            return original(self, module, args, kwargs)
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
    if entry.role is Role.ROOT or forward.is_recomputed:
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

    def _register_pre_backward_hook(self: FSDPState, output: object) -> object:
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

    def pre_forward(self: FSDPParamGroup, *args: object) -> object:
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


def _prepare_recomputation(unit: Fsdp2Unit, _module: nn.Module, args: Any, kwargs: Any) -> object:
    """Older releases leave a recomputed unit's inputs uncast, and may leave it resharded."""
    if unit.state._training_state is not PRE_BACKWARD:
        return None
    unit.unshard()
    return unit.cast_inputs((args, kwargs))


def _runs_alone_on_stock(unit: Fsdp2Unit) -> bool:
    """Return whether torch can call one module of this unit of several, as for a chunked loss.

    It then leaves the unit's forward open, and reduces from a hook on the module's inputs.
    """
    return unit.role is Role.ADOPTED and hasattr(unit.state, "_force_complete_incomplete_states")


def _continue_open_forward(unit: Fsdp2Unit, _module: nn.Module, _args: object) -> None:
    """Begin a pass for a further call in a forward that torch has left open, as torch does not."""
    if unit.is_left_open():
        _begin(unit)


def _finish_single_module_call(
    unit: Fsdp2Unit, module: nn.Module, args: Any, output: object
) -> object:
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


# The end of a backward in which only some of the units took part


def _install_backward(patcher: Patcher) -> None:
    patcher.wrap(
        FSDPState,
        "_root_post_backward_final_callback",
        _finalise_every_unit,
        takes=["self"],
        uses=["all_states", "post_backward"],
    )
    patcher.wrap(FSDPState, "_register_root_post_backward_final_callback", _announce_the_backward)
    patcher.wrap(FSDPParamGroup, "post_backward", _compare_after_inner_calls)


def _units_of(state: FSDPState) -> list[Fsdp2Unit]:
    """Return the units that were initialised together with ``state``, outermost first."""
    return [other.__dict__[UNIT] for other in state._state_ctx.all_states if UNIT in other.__dict__]


def _announce_the_backward(original: Function) -> Function:
    """On stock, a gradient inside a forward reshards the units whose forward is still running."""

    def _register_root_post_backward_final_callback(self: FSDPState) -> None:
        if (unit := self.__dict__.get(UNIT)) is None:
            original(self)
            return
        forward = unit.tree.running_pass
        if forward is not None and not forward.is_recomputed and in_autograd_grad():
            Variable._execution_engine.queue_callback(functools.partial(_return_to_forward, unit))
            return
        if not self._state_ctx.post_backward_final_callback_queued:
            try:
                pause_watching(_units_of(self))
            except RuntimeError:  # the backward is refused before it has begun
                self._training_state = IDLE
                raise
        original(self)

    return _register_root_post_backward_final_callback


def _finalise_every_unit(original: Function) -> Function:
    """Stock torch expects each unit to have run, and loses what the others have accumulated."""

    def _root_post_backward_final_callback(self: FSDPState) -> None:
        if (unit := self.__dict__.get(UNIT)) is None:
            original(self)
            return
        state_ctx, units = self._state_ctx, _units_of(self)
        pause_watching(units)  # a pipeline schedule calls this outside any backward
        if not getattr(state_ctx, "manual_backward_finalization", False):
            _reduce_left_behind(units[0])
        param_groups = param_groups_of(*state_ctx.all_states)
        _mark_what_is_left_to_reduce(param_groups)
        if not all(param_group.reduce_grads for param_group in param_groups):
            unit.tree.unsynced.update(dict.fromkeys(filter(_has_accumulated, units)))
        unused_prefetches = [
            param_group
            for param_group in param_groups
            if param_group._all_gather_result is not None
        ]
        original(self)
        if unused_prefetches:  # torch has freed them, and the next all-gather may reuse the memory
            compute_stream = self._device_handle.current_stream()
            order_streams(first=[compute_stream], then=unshard_streams(self._comm_ctx))
        if unit.tree.unsynced:
            for param_group in param_groups:
                _prepare_for_mixed_dtypes(param_group)
        if unit.tree.running_pass is not None and state_ctx.iter_forward_root is None:
            unit.tree.running_pass.end(backward_follows=True)
        unit.tree.awaiting_backward.clear()
        resume_watching(units)
        for tree_unit in units:
            tree_unit.backward_has_an_inner_call = False
            while tree_unit.weight_hooks:
                tree_unit.weight_hooks.pop().remove()

    return _root_post_backward_final_callback


def _compare_after_inner_calls(original: Function) -> Function:
    """Ranks that called different layers would add up the gradients of different weights."""

    def post_backward(self: FSDPParamGroup, *args: object, **kwargs: object) -> object:
        unit = self.__dict__.get(UNIT)
        if unit is not None and unit.backward_has_an_inner_call and self.reduce_grads:
            _compare_gradients(unit, self)
        return original(self, *args, **kwargs)

    return post_backward


def _has_accumulated(unit: Fsdp2Unit) -> bool:
    """Return whether the unit took part in this backward with gradient synchronisation off.

    An inner call leaves a kept unit idle, so the hooks on its weights count as taking part.
    """
    return any(
        not param_group.reduce_grads
        and (param_group._training_state is not IDLE or unit.weight_hooks)
        for param_group in param_groups_of(unit.state)
    )


def _mark_what_is_left_to_reduce(param_groups: list[FSDPParamGroup]) -> None:
    for param_group in param_groups:
        if "_unsharded_param" not in param_group.fsdp_params[0].__dict__:
            # It has never run, so it has no unsharded parameter for torch to take a gradient from.
            param_group._training_state = POST_BACKWARD
        elif (
            param_group._sharded_state._name_ == "UNSHARDED"
            and param_group._training_state is POST_BACKWARD
            and any(param._unsharded_param.grad is not None for param in param_group.fsdp_params)
        ):
            # A second reentrant checkpoint gave it more gradients after its reduction.
            param_group._training_state = PRE_BACKWARD


def _prepare_for_mixed_dtypes(param_group: FSDPParamGroup) -> None:
    """Have the next post-backward convert new gradients to the dtype of the accumulated ones.

    Torch refuses to reduce accumulated gradients together with new ones in a lower precision.
    """
    not_accumulated = [
        param
        for param in param_group.fsdp_params
        if param.__dict__.get("unsharded_accumulated_grad") is None
    ]

    def post_backward(*args: object) -> None:
        del param_group.post_backward
        for param in not_accumulated:
            param.to_accumulated_grad_if_needed()
        param_group.post_backward(*args)

    if (
        0 < len(not_accumulated) < len(param_group.fsdp_params)
    ):  # only some of the unit's layers ran
        param_group.__dict__["post_backward"] = post_backward


def _reduce_left_behind(outermost: Fsdp2Unit) -> None:
    """Reduce the gradients that no_sync left in units that this backward did not reach."""
    trees = [outermost.tree]
    # Other parts of the model may have been initialised separately, each as a tree of its own.
    if outermost.role is Role.PART:
        top = (outermost, *outermost.ancestors())[-1]
        trees = list(dict.fromkeys(unit.tree for unit in top.subtree()))
    for tree in trees:
        for unit in list(tree.unsynced):
            param_groups = param_groups_of(unit.state)
            if not all(param_group.reduce_grads for param_group in param_groups):
                continue
            if tree is not outermost.tree:
                unit.state._register_root_post_backward_final_callback()
                continue
            del tree.unsynced[unit]
            for param_group in param_groups:
                has_run = "_unsharded_param" in param_group.fsdp_params[0].__dict__
                if has_run and param_group._training_state is IDLE:
                    param_group.post_backward()


def _compare_gradients(unit: Fsdp2Unit, param_group: FSDPParamGroup) -> None:
    """Raise on all ranks unless they have gradients for the same weights of the group."""
    if getattr(param_group, "reduce_scatter_unused_params", False):
        return
    names = [
        f"{UNITS.path(param._module_info.module)}.{param._module_info.param_name}"
        for param in param_group.fsdp_params
        if param._unsharded_param.grad is not None or param.unsharded_accumulated_grad is not None
    ]
    caller = f"A backward through a layer of {unit.path}"
    if differing := compare_notes(unit, caller, names):
        raise RuntimeError(
            f"torch_overrides: only some ranks have a gradient for {differing}, and FSDP2 "
            "would add it to another weight's. Call the same layers on every rank, or have "
            "FSDP2 send zeros with set_reduce_scatter_unused_params(True)."
        )


def _return_to_forward(unit: Fsdp2Unit) -> None:
    """Make the unit idle after a ``torch.autograd.grad`` inside another unit's forward."""
    if unit.state._training_state is not PRE_BACKWARD:
        return
    unit.state._training_state = IDLE
    for param_group in param_groups_of(unit.state):
        if param_group.is_unsharded:
            param_group._training_state = FORWARD
            param_group.reshard()  # does nothing unless reshard_after_forward is set
        param_group._training_state = IDLE
