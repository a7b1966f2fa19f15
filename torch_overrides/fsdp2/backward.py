"""End an FSDP2 backward correctly when only some of the units took part."""

from __future__ import annotations

from typing import Any

from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from ..core.backward import GRAD_CALL
from ..core.passes import pause_watching, resume_watching
from ..core.streams import order_streams
from ..patching.patcher import Function, Patcher
from .param_groups import (
    IDLE,
    POST_BACKWARD,
    PRE_BACKWARD,
    UNIT,
    Group,
    State,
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


def _units_of(state: State) -> list[Any]:
    return [each.__dict__[UNIT] for each in state._state_ctx.all_states if UNIT in each.__dict__]


def _announce_the_backward(original: Function) -> Function:
    """A recomputed or compiled forward must find the classes that the first one did."""

    def _register_root_post_backward_final_callback(self: State) -> None:
        if GRAD_CALL.reached is not None and self._training_state is PRE_BACKWARD:
            unit = self.__dict__[UNIT]
            # A layer of an enclosing unit may have been called, with the weights that it kept.
            kept = [outer for outer in unit.ancestors() if not outer.unsharded.needs_unshard()]
            GRAD_CALL.reached.update(dict.fromkeys([*reversed(kept), unit]))
            if unit.tree.running_pass is not None:
                return  # torch's callback would reshard the units whose forward is still running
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

    def _root_post_backward_final_callback(self: State) -> None:
        unit, context = self.__dict__[UNIT], self._state_ctx
        units = _units_of(self)
        pause_watching(units)  # a pipeline schedule calls this outside any backward
        for each in units:
            each.backward.stop_keeping()
        if not getattr(context, "manual_backward_finalization", False):
            _reduce_left_behind(units[0])
        groups = param_groups_of(*context.all_states)
        _mark_what_is_left_to_reduce(groups)
        if not all(group.reduce_grads for group in groups):
            unit.tree.unsynced.update(dict.fromkeys(filter(_has_accumulated, units)))
        unused_prefetches = [group for group in groups if group._all_gather_result is not None]
        original(self)
        if unused_prefetches:  # torch has freed them, and the next gather may reuse the memory
            compute = self._device_handle.current_stream()
            order_streams(first=[compute], then=unshard_streams(self._comm_ctx))
        for group in groups if unit.tree.unsynced else ():
            _prepare_for_mixed_dtypes(group)
        if unit.tree.running_pass is not None and context.iter_forward_root is None:
            unit.tree.running_pass.end(backward_follows=True)
        unit.tree.awaiting.clear()
        resume_watching(units)
        for each in units:
            while each.calls.weight_hooks:
                each.calls.weight_hooks.pop().remove()

    return _root_post_backward_final_callback


def _has_accumulated(unit: Fsdp2Unit) -> bool:
    """A call of one of its layers leaves a kept unit idle, and hooks on its weights."""
    return any(
        not group.reduce_grads and (group._training_state is not IDLE or unit.calls.weight_hooks)
        for group in param_groups_of(unit.state)
    )


def _mark_what_is_left_to_reduce(groups: list[Group]) -> None:
    for group in groups:
        if "_unsharded_param" not in group.fsdp_params[0].__dict__:
            # It has never run, and torch would look for a gradient on the gathered parameter.
            group._training_state = POST_BACKWARD
        elif (
            group._sharded_state._name_ == "UNSHARDED"
            and group._training_state is POST_BACKWARD
            and any(param._unsharded_param.grad is not None for param in group.fsdp_params)
        ):
            group._training_state = PRE_BACKWARD  # a second reentrant checkpoint gave it more


def _prepare_for_mixed_dtypes(group: Group) -> None:
    """Torch refuses to reduce accumulated gradients beside fresh ones in a lower precision."""
    fresh = [p for p in group.fsdp_params if p.__dict__.get("unsharded_accumulated_grad") is None]

    def post_backward(*args: Any) -> None:
        del group.post_backward
        for param in fresh:
            param.to_accumulated_grad_if_needed()
        group.post_backward(*args)

    if 0 < len(fresh) < len(group.fsdp_params):  # only some of the unit's layers ran
        group.__dict__["post_backward"] = post_backward


def _reduce_left_behind(leader: Fsdp2Unit) -> None:
    """Reduce what parts of the model accumulated that this backward did not reach."""
    trees = [leader.tree]
    # Other parts of the model may have been initialised apart.
    if leader.nesting.is_nested and not leader.nesting.is_adopted:
        top = (leader, *leader.ancestors())[-1]
        trees = list(dict.fromkeys(unit.tree for unit in top.subtree()))
    for tree in trees:
        for unit in list(tree.unsynced):
            groups = param_groups_of(unit.state)
            if not all(group.reduce_grads for group in groups):
                continue
            if tree is not leader.tree:
                unit.state._register_root_post_backward_final_callback()
                continue
            del tree.unsynced[unit]
            for group in groups:
                has_run = "_unsharded_param" in group.fsdp_params[0].__dict__
                if has_run and group._training_state is IDLE:
                    group.post_backward()
