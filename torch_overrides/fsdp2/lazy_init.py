"""Let a nested FSDP2 unit initialise its subtree alone, and an enclosing unit adopt it later."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.fsdp._fully_shard._fully_shard import FSDPModule

from .._hierarchy import FSDP2_UNITS as UNITS
from .._patching import Function, Patcher
from .units import Group, State, discard_failed_backward, groups_of, sees, state_of, states_in

LEADS_PART = "_overrides_leads_part"
"""Set on a nested state that initialised itself, until it is adopted."""


def install(patcher: Patcher) -> None:
    patcher.wrap(
        FSDPState,
        "_lazy_init",
        _initialising_by_structure,
        takes=["self"],
        uses=["_is_root", "_modules", "all_states", "post_forward_mesh_info", "_init_shared_state"],
    )
    patcher.wrap(FSDPModule, "_apply", _following_conversion)
    for owner, name in (
        (FSDPState, "_reset_iter_state"),
        (FSDPState, "_validate_finalize_backward"),
        (FSDPModule, "set_manual_backward_finalization"),
    ):
        if hasattr(owner, name):
            patcher.wrap(owner, name, _allowed_on_unadopted_parts)
    patcher.on_revert(UNITS.subscribe(_demote_children))


def _reshard_after_forward_again(state: State) -> None:
    """Take back a root's default of staying gathered between forward and backward."""
    if getattr(state, "_auto_reshard_after_forward", True):
        for group in groups_of(state):
            group.post_forward_mesh_info = group.fsdp_params[0].post_forward_mesh_info


def _initialising_by_structure(original: Function) -> Function:
    def _lazy_init(self: State) -> None:
        if self._is_root is None:
            _initialise(self, original)

    return _lazy_init


def _initialise(leader: State, stock_lazy_init: Function) -> None:
    states = [each for each in states_in(*leader._modules) if sees(leader, each._modules[0])]
    states = states or [leader]
    nested = any(
        sees(state_of(outer), module)
        for module in leader._modules
        for outer in UNITS.ancestors(module)
    )
    for state in states:
        discard_failed_backward(state)
    before = [(state, state._is_root, state._state_ctx, state._comm_ctx) for state in states]
    for state in states:
        if state._is_root is not None:
            _prepare_for_adoption(state)
    try:
        stock_lazy_init(_common_parent(leader) if nested and len(leader._modules) > 1 else leader)
    except BaseException:
        leader._state_ctx.all_states.clear()
        for state, is_root, context, comm in before:
            state._is_root, state._state_ctx, state._comm_ctx = is_root, context, comm
            for group in groups_of(state):
                group.comm_ctx = comm
        raise
    for state in states:
        state.__dict__.pop(LEADS_PART, None)
    if nested:
        _demote(leader)


def _prepare_for_adoption(state: State) -> None:
    if state._is_root or LEADS_PART in state.__dict__:
        _reshard_after_forward_again(state)
        # Its streams are about to be dropped, perhaps with reductions in flight.
        for stream in (state._comm_ctx.reduce_scatter_stream, state._comm_ctx.all_reduce_stream):
            state._device_handle.current_stream().wait_stream(stream)
    state._is_root = None
    for group in groups_of(state):
        group._module_fqn = None
        group._post_forward_indices.clear()


def _common_parent(grouped: State) -> State:
    """Make a throwaway root above a grouped unit, since torch initialises from one module only."""
    parent = type(grouped)()
    parent._modules = (nn.ModuleList(grouped._modules),)
    parent._device = grouped._device
    parent._state_ctx, parent._comm_ctx = grouped._state_ctx, grouped._comm_ctx
    return parent


def _demote(state: State) -> None:
    state._is_root = False
    state.__dict__[LEADS_PART] = True


def _demote_children(unit: nn.Module) -> None:
    for _, module in UNITS.region(unit):
        if module in UNITS and state_of(module)._is_root and sees(state_of(unit), module):
            _demote(state_of(module))


def _allowed_on_unadopted_parts(original: Function) -> Function:
    def root_only_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = state_of(self) if isinstance(self, nn.Module) else self
        if LEADS_PART not in state.__dict__:
            return original(self, *args, **kwargs)
        state._is_root = True
        try:
            return original(self, *args, **kwargs)
        finally:
            state._is_root = False

    return root_only_call


def _following_conversion(original: Function) -> Function:
    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        for group in groups_of(state_of(self)):
            _drop_buffers_of_old_dtype(group)
        return result

    return _apply


def _drop_buffers_of_old_dtype(group: Group) -> None:
    """torch allocates the gather buffers once, in the dtype of the first forward."""
    converted = [
        param
        for param in group.fsdp_params
        if getattr(param, "orig_dtype", param.sharded_param.dtype) != param.sharded_param.dtype
    ]
    for param in converted:
        param.all_gather_outputs = []
        param.__dict__.pop("_unsharded_param", None)
    if converted:
        group._init_mp_dtypes()
