"""End an FSDP2 backward correctly when only some of the units took part."""

from __future__ import annotations

import functools
from typing import Any

from torch.autograd import Variable
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from ..core.meeting import compare_notes
from ..core.passes import pause_watching, resume_watching
from ..core.registry import UNITS
from ..core.streams import order_streams
from ..core.tensors import in_autograd_grad
from ..patching.patcher import Function, Patcher
from .param_groups import (
    FORWARD,
    IDLE,
    POST_BACKWARD,
    PRE_BACKWARD,
    UNIT,
    param_groups_of,
    unshard_streams,
)
from .unit import Fsdp2Unit


def install(patcher: Patcher) -> None:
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

    def post_backward(self: FSDPParamGroup, *args: Any, **kwargs: Any) -> Any:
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

    def post_backward(*args: Any) -> None:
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
    if outermost.is_nested and not outermost.is_adopted:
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
