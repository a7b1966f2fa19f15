"""End an FSDP2 backward correctly when only some of the units took part."""

from __future__ import annotations

import weakref

from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from .._hierarchy import FSDP2_UNITS as UNITS
from .._patching import Function, Patcher
from .units import WEIGHT_HOOKS, State, groups_of, is_in, put_in

_AWAITING = "_overrides_awaiting"

# States whose accumulated gradient is not reduced yet, in an order that all ranks share.
_unsynced: weakref.WeakKeyDictionary[State, None] = weakref.WeakKeyDictionary()


def install(patcher: Patcher) -> None:
    patcher.wrap(
        FSDPState,
        "_root_post_backward_final_callback",
        _finishing_parts,
        takes=["self"],
        uses=["all_states", "post_backward"],
    )


def expect(entry: State) -> None:
    entry._state_ctx.__dict__.setdefault(_AWAITING, set()).add(entry)


def is_expected(entry: State) -> bool:
    return entry in entry._state_ctx.__dict__.get(_AWAITING, ())


def _finishing_parts(original: Function) -> Function:
    def _root_post_backward_final_callback(self: State) -> None:
        context = self._state_ctx
        if _unsynced:
            _reduce_left_behind(self)
        _mark_what_is_left_to_reduce(self)
        original(self)
        context.__dict__.pop(_AWAITING, None)
        for handle in context.__dict__.pop(WEIGHT_HOOKS, {}).values():
            handle.remove()

    return _root_post_backward_final_callback


def _mark_what_is_left_to_reduce(member: State) -> None:
    states = member._state_ctx.all_states
    groups = groups_of(*states)
    for group in groups:
        if "_unsharded_param" not in group.fsdp_params[0].__dict__:
            put_in(
                group, "POST_BACKWARD"
            )  # torch would look for a gradient on the gathered parameter
        elif (
            group._sharded_state._name_ == "UNSHARDED"
            and is_in(group, "POST_BACKWARD")
            and any(param._unsharded_param.grad is not None for param in group.fsdp_params)
        ):
            put_in(group, "PRE_BACKWARD")  # a second reentrant checkpoint gave it more gradient
    if [group for group in groups if not group.reduce_grads]:
        for state in states:
            if any(
                not group.reduce_grads and not is_in(group, "IDLE") for group in groups_of(state)
            ):
                _unsynced[state] = None


def _reduce_left_behind(current: State) -> None:
    """Reduce what parts of the model accumulated that this backward did not reach."""
    context = current._state_ctx
    if getattr(context, "manual_backward_finalization", False):
        return
    top = _top(current)
    for state in list(_unsynced):
        groups = groups_of(state)
        if not all(group.reduce_grads for group in groups):
            continue
        if state._state_ctx is context:
            del _unsynced[state]
            for group in groups:
                if is_in(group, "IDLE") and "_unsharded_param" in group.fsdp_params[0].__dict__:
                    group.post_backward()
        elif _top(state) is top:  # initialised apart, so its own callback must do it
            state._register_root_post_backward_final_callback()


def _top(state: State) -> object:
    return (state._modules[0], *UNITS.ancestors(state._modules[0]))[-1]
