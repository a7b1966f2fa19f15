"""Let the module tree decide the root. See [Note: Adoption]."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.fsdp._fully_shard._fully_shard import FSDPModule

from ..core.registry import UNITS
from ..core.tracing import recording_adoption
from ..core.unit.tree import Tree
from ..patching.patcher import Function, Patcher, temporarily
from .param_groups import UNIT, Group, State, param_groups_of, wait_for_reductions
from .unit import Fsdp2Unit


def install(patcher: Patcher) -> None:
    patcher.wrap(
        FSDPState,
        "_lazy_init",
        _initialise_by_structure,
        takes=["self"],
        uses=["_is_root", "_modules", "all_states", "post_forward_mesh_info", "_init_shared_state"],
    )
    patcher.wrap(FSDPModule, "_apply", _follow_conversion)
    for owner, name in (
        (FSDPState, "_reset_iter_state"),
        (FSDPState, "_validate_finalize_backward"),
        (FSDPModule, "set_manual_backward_finalization"),
    ):
        if hasattr(owner, name):
            patcher.wrap(owner, name, _allow_on_a_leader)
    for state in (unit.state for unit in UNITS.all(Fsdp2Unit)):
        if state._state_ctx.all_states[:1] == [state]:  # initialised before we applied
            leader, *members = (each.__dict__[UNIT] for each in state._state_ctx.all_states)
            _assign_roles(leader, members)
    patcher.on_revert(UNITS.subscribe(_demote_children, Fsdp2Unit))


def _initialise_by_structure(original: Function) -> Function:
    """Stock torch makes the first unit to run the root, and refuses any that encloses it."""

    def _lazy_init(self: State) -> None:
        if self._is_root is None:
            with torch.inference_mode(False):  # it may replace the shards, which outlive the call
                _initialise(self.__dict__[UNIT], original)

    return _lazy_init


def _is_nested(unit: Fsdp2Unit) -> bool:
    return any(outer.nesting.can_adopt(unit) for outer in unit.ancestors())


def _initialise(leader: Fsdp2Unit, stock_lazy_init: Function) -> None:
    units = [unit for unit in leader.subtree() if leader.nesting.can_adopt(unit)]
    before = [
        (unit, unit.state._is_root, unit.state._state_ctx, unit.state._comm_ctx) for unit in units
    ]
    for unit in units:
        if unit.state._is_root is not None:
            with recording_adoption(unit, was_initialised=True):
                _prepare_for_adoption(unit)
    needs_parent = len(leader.modules) > 1 and _is_nested(leader)
    try:
        stock_lazy_init(_common_parent(leader.state) if needs_parent else leader.state)
    except BaseException:
        leader.state._state_ctx.all_states.clear()
        for unit, is_root, context, comm in before:
            unit.nesting.set_is_root(is_initialised=is_root is not None)
            unit.state._state_ctx, unit.state._comm_ctx = context, comm
            for group in param_groups_of(unit.state):
                group.comm_ctx = comm
        raise
    _assign_roles(leader, units[1:])


def _assign_roles(leader: Fsdp2Unit, members: list[Fsdp2Unit]) -> None:
    Tree.adopting([leader, *members])
    leader.nesting.has_always_been_root = True  # unless it is nested now
    leader.nesting.mark_initialised(is_nested=_is_nested(leader), is_adopted=False)
    for member in members:
        member.nesting.mark_initialised(is_nested=True, is_adopted=True)
        for group in param_groups_of(member.state) if member.forward.stays_unsharded else ():
            group.post_forward_mesh_info = None


def _prepare_for_adoption(unit: Fsdp2Unit) -> None:
    unit.backward.recover()
    if not unit.nesting.is_adopted:
        wait_for_reductions(unit.state)  # its streams are about to be dropped
    for group in param_groups_of(unit.state):
        if not unit.nesting.is_adopted and getattr(unit.state, "_auto_reshard_after_forward", True):
            # Take back a root's default of staying gathered between forward and backward.
            group.post_forward_mesh_info = group.fsdp_params[0].post_forward_mesh_info
        group._module_fqn = None
        group._post_forward_indices.clear()
    unit.nesting.set_is_root(is_initialised=False)


def _common_parent(grouped: State) -> State:
    """Make a throwaway root above a grouped unit, since torch initialises from one module only."""
    parent = type(grouped)()
    parent._modules = (nn.ModuleList(grouped._modules),)
    parent._device = grouped._device
    parent._state_ctx, parent._comm_ctx = grouped._state_ctx, grouped._comm_ctx
    return parent


def _demote_children(unit: Fsdp2Unit) -> None:
    for child in (UNITS.of(module) for top in unit.modules for _, module in UNITS.region(top)):
        if isinstance(child, Fsdp2Unit) and child.state._is_root and unit.nesting.can_adopt(child):
            child.nesting.mark_initialised(is_nested=True, is_adopted=False)


def _allow_on_a_leader(original: Function) -> Function:
    """On stock, a part that runs first is a root and may make this call. It still may."""

    def root_only_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = self if isinstance(self, FSDPState) else self._get_fsdp_state()
        nesting = state.__dict__[UNIT].nesting
        if nesting.is_adopted or not nesting.is_nested:
            return original(self, *args, **kwargs)
        with temporarily(
            state, why="torch refuses this call unless it finds a root", _is_root=True
        ):
            return original(self, *args, **kwargs)

    return root_only_call


def _follow_conversion(original: Function) -> Function:
    """Stock torch allocates the gather buffers once, in the dtype of the first forward."""

    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        UNITS.epoch += 1
        for group in param_groups_of(self._get_fsdp_state()):
            drop_buffers_of_old_dtype(group)
        return result

    return _apply


def drop_buffers_of_old_dtype(group: Group) -> None:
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
