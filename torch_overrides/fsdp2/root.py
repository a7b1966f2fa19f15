"""Let the module tree decide the root. See [Note: Adoption]."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.fsdp._fully_shard._fully_shard import FSDPModule

from ..core.passes import refuse_to_adopt_kept
from ..core.registry import UNITS
from ..core.tracing import recording_adoption
from ..core.tree import Tree
from ..patching.patcher import Function, Patcher, temporarily
from .param_groups import UNIT, param_groups_of, wait_for_reductions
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
            patcher.wrap(owner, name, _allow_until_adopted)
    patcher.on_revert(UNITS.subscribe(_mark_children_nested, Fsdp2Unit))


def _initialise_by_structure(original: Function) -> Function:
    """Stock torch makes the first unit to run the root, and refuses any that encloses it."""

    def _lazy_init(self: FSDPState) -> None:
        if UNIT not in self.__dict__:
            original(self)
        elif self._is_root is None:
            # Initialising may replace the shards, which outlive the caller's inference mode.
            with torch.inference_mode(False):
                _initialise(self.__dict__[UNIT], original)

    return _lazy_init


def _is_nested(unit: Fsdp2Unit) -> bool:
    return any(outer.can_adopt(unit) for outer in unit.ancestors())


def _initialise(outermost: Fsdp2Unit, stock_lazy_init: Function) -> None:
    """Initialise ``outermost`` and have it adopt the units below it."""
    units = [unit for unit in outermost.subtree() if outermost.can_adopt(unit)]
    before = [
        (unit, unit.state._is_root, unit.state._state_ctx, unit.state._comm_ctx) for unit in units
    ]
    refuse_to_adopt_kept(units)
    for unit in units:
        if unit.state._is_root is not None:
            with recording_adoption(unit, was_initialised=True):
                _prepare_for_adoption(unit)
    needs_parent = len(outermost.modules) > 1 and _is_nested(outermost)
    try:
        stock_lazy_init(_common_parent(outermost.state) if needs_parent else outermost.state)
    except BaseException:
        outermost.state._state_ctx.all_states.clear()
        for unit, is_root, state_ctx, comm_ctx in before:
            unit.set_is_root(is_initialised=is_root is not None)
            unit.state._state_ctx, unit.state._comm_ctx = state_ctx, comm_ctx
            for param_group in param_groups_of(unit.state):
                param_group.comm_ctx = comm_ctx
        raise
    _record_tree(outermost, units[1:])


def _record_tree(outermost: Fsdp2Unit, adopted_units: list[Fsdp2Unit]) -> None:
    Tree.adopting([outermost, *adopted_units])
    outermost.has_always_been_root = True  # mark_initialised clears this if it is nested
    outermost.mark_initialised(is_nested=_is_nested(outermost), is_adopted=False)
    for unit in adopted_units:
        unit.mark_initialised(is_nested=True, is_adopted=True)


def _prepare_for_adoption(unit: Fsdp2Unit) -> None:
    unit.recover()
    unit.close_forward()
    if not unit.is_adopted:
        wait_for_reductions(unit.state)  # its streams are about to be dropped
    for param_group in param_groups_of(unit.state):
        if not unit.is_adopted and getattr(unit.state, "_auto_reshard_after_forward", True):
            # Undo a root's default of staying unsharded between forward and backward.
            param_group.post_forward_mesh_info = param_group.fsdp_params[0].post_forward_mesh_info
        param_group._module_fqn = None
        param_group._post_forward_indices.clear()
    unit.set_is_root(is_initialised=False)


def _common_parent(state: FSDPState) -> FSDPState:
    """Make a throwaway root above a unit of several modules, since torch's root must have one."""
    parent = type(state)()
    parent._modules = (nn.ModuleList(state._modules),)
    parent._device = state._device
    parent._state_ctx, parent._comm_ctx = state._state_ctx, state._comm_ctx
    return parent


def _mark_children_nested(unit: Fsdp2Unit) -> None:
    """Mark the roots directly below the new ``unit`` as nested, and not adopted yet."""
    for top in unit.modules:
        for _, module in UNITS.region(top):
            child = UNITS.of(module)
            if isinstance(child, Fsdp2Unit) and child.state._is_root and unit.can_adopt(child):
                child.mark_initialised(is_nested=True, is_adopted=False)


def _allow_until_adopted(original: Function) -> Function:
    """Keep a root-only call working on a nested unit that has not been adopted.

    On stock torch such a unit is a root, because it ran first, so it may make the call.
    """

    def root_only_call(self: FSDPState | FSDPModule, *args: Any, **kwargs: Any) -> Any:
        state = self if isinstance(self, FSDPState) else self._get_fsdp_state()
        unit = state.__dict__.get(UNIT)
        if unit is None or unit.is_adopted or not unit.is_nested:
            return original(self, *args, **kwargs)
        with temporarily(
            state, why="torch refuses this call unless it finds a root", _is_root=True
        ):
            return original(self, *args, **kwargs)

    return root_only_call


def _follow_conversion(original: Function) -> Function:
    """Stock torch allocates the all-gather buffers once, in the dtype of the first forward."""

    def _apply(self: FSDPModule, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        UNITS.epoch += 1
        for param_group in param_groups_of(self._get_fsdp_state()):
            drop_buffers_of_old_dtype(param_group)
        return result

    return _apply


def drop_buffers_of_old_dtype(param_group: FSDPParamGroup) -> None:
    converted = [
        param
        for param in param_group.fsdp_params
        if getattr(param, "orig_dtype", param.sharded_param.dtype) != param.sharded_param.dtype
    ]
    for param in converted:
        param.all_gather_outputs = []
        param.__dict__.pop("_unsharded_param", None)
    if converted:
        param_group._init_mp_dtypes()
