"""Let the module tree decide the root.

A nested unit that is touched first initialises its own subtree, without
becoming a root. An enclosing unit later adopts whatever it finds.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils, _traversal_utils, _unshard_param_utils
from torch.distributed.fsdp._common_utils import TrainingState

from .._hierarchy import FSDP1_UNITS as UNITS
from .._patching import Function, Patcher, require
from .._torch_helpers import in_backward
from . import root_only_calls
from .backward import settle
from .passes import passes_of
from .roles import PASSES, ROLE, Unit, acting_as_root, handles_of, is_nested, role_of, subtree
from .storage import storage_is_current


def install(patcher: Patcher) -> None:
    require(
        _runtime_utils, "_get_buffers_and_dtypes_for_computation", takes=["state", "root_module"]
    )
    require(_runtime_utils, "_cast_buffers_to_dtype_and_device", takes=["buffers", "buffer_dtypes"])
    patcher.wrap(
        _runtime_utils,
        "_lazy_init",
        _initialising_by_structure,
        takes=["state", "root_module"],
        uses=["_is_root", "_all_fsdp_states", "_share_state_and_init_handle_attrs"],
        rebind_in="torch.",
    )
    patcher.wrap(
        _runtime_utils,
        "_share_state_and_init_handle_attrs",
        _adopting,
        takes=["root_state", "root_module"],
        uses=["_exec_order_data", "_unshard_stream", "init_flat_param_attributes"],
    )
    patcher.wrap(
        _runtime_utils.FlatParamHandle,
        "init_flat_param_attributes",
        _keeping_storage,
        uses=["_local_shard"],
    )
    if hasattr(_unshard_param_utils, "_get_fsdp_root_states_with_modules"):
        patcher.wrap(_unshard_param_utils, "_get_fsdp_root_states_with_modules", _summoning_parts)
    root_only_calls.install(patcher)
    for unit in UNITS.units():
        _take_over(unit)
    patcher.on_revert(_hand_back)
    patcher.on_revert(UNITS.subscribe(_demote_children))


def _initialising_by_structure(original: Function) -> Function:
    def _lazy_init(state: Unit, root_module: nn.Module) -> Unit | None:
        if state._is_root is not None:
            shared = state._exec_order_data.__dict__
            if PASSES in shared and (shared[PASSES].in_forward or shared[PASSES].covered):
                if shared[PASSES].in_forward or in_backward():
                    return None  # the entry unit has checked the whole subtree
                settle(state)
        if not isinstance(state, FSDP):  # the composable FSDP1 of torch 2.5 and earlier
            return original(state, root_module)
        if _is_initialised(state):
            _refresh(state)
            return None
        state._is_root = None
        if state._exec_order_data.process_group is not None:
            _renew_exec_order(state)
        try:
            return original(state, root_module)
        except BaseException:
            _mark_uninitialised(state)
            raise

    return _lazy_init


def _adopting(original: Function) -> Function:
    # The work is here, not in _lazy_init, because other libraries hold the original of that.
    def _share_state_and_init_handle_attrs(root_state: Unit, root_module: nn.Module) -> None:
        if not isinstance(root_state, FSDP):
            original(root_state, root_module)
            return
        _adopt(root_state, root_module, original)

    return _share_state_and_init_handle_attrs


def _adopt(leader: Unit, module: nn.Module, share_state: Function) -> None:
    units = leader._all_fsdp_states
    handles = handles_of(units)
    if len(leader._exec_order_data.all_handles) != len(handles):  # its init() appends
        _renew_exec_order(leader)
        leader._exec_order_data.init(leader, module, leader.process_group)
    for handle in handles:
        handle._pre_forward_order_index = handle._post_forward_index = None
    for unit in units[1:]:
        _set_nested(unit, True)
        unit.__dict__["_is_root"] = False
        role_of(unit).leads = False
        role_of(unit).listed_at = -1
    try:
        share_state(leader, module)
    except BaseException:
        _mark_uninitialised(leader)
        raise
    _set_nested(leader, is_nested(leader))
    role = role_of(leader)
    leader._is_root = not role.nested
    role.leads = True
    role.listed_at = UNITS.epoch
    passes_of(leader).members = weakref.WeakSet(units)
    for unit in units:
        role_of(unit).checked_at = UNITS.epoch


def _keeping_storage(original: Function) -> Function:
    def init_flat_param_attributes(self: Any) -> None:
        if not storage_is_current(self):
            with torch.inference_mode(False):  # the buffers outlive whatever touched the unit first
                original(self)

    return init_flat_param_attributes


def _summoning_parts(_original: Function) -> Function:
    # torch 2.2 summons only from roots, so it would silently skip a nested part.
    def outermost_states_with_modules(module: nn.Module) -> tuple[list[Any], list[nn.Module]]:
        units = UNITS.outermost(module)
        return (units, units) if units else _original(module)

    return outermost_states_with_modules


def _is_initialised(unit: Unit) -> bool:
    return unit._is_root is not None and "_unshard_stream" in unit.__dict__


def _refresh(unit: Unit) -> None:
    """Catch up with changes to the tree."""
    _set_nested(unit, is_nested(unit))
    role = role_of(unit)
    if role.checked_at == UNITS.epoch or unit.training_state is not TrainingState.IDLE:
        return
    units = subtree(unit)
    outdated = [
        handle
        for handle in handles_of(units)
        if hasattr(handle.flat_param, "_local_shard") and not storage_is_current(handle)
    ]
    for handle in outdated:
        # One that is parked on another device is renewed when it moves back.
        if handle._offload_params or handle.flat_param.device == handle.device:
            handle.init_flat_param_attributes()
    if not any(role_of(leader).entered for leader in (unit, *UNITS.ancestors(unit))):
        # As a first forward would, had no earlier touch cast them before a conversion.
        with acting_as_root(unit):
            buffers, dtypes = _runtime_utils._get_buffers_and_dtypes_for_computation(unit, unit)
        _runtime_utils._cast_buffers_to_dtype_and_device(buffers, dtypes, unit.compute_device)
    role.checked_at = UNITS.epoch


def _set_nested(unit: Unit, nested: bool) -> None:
    role = role_of(unit)
    # Only on a change, because some libraries write _is_root by hand and expect it to stay.
    if role.nested != nested:
        role.nested = nested
        role.was_nested |= nested
        if unit._is_root is not None:
            unit._is_root = not nested


def _demote_children(unit: Unit) -> None:
    for child in UNITS.outermost(unit._fsdp_wrapped_module):
        _set_nested(child, True)


def _renew_exec_order(unit: Unit) -> None:
    old = unit._exec_order_data
    unit._exec_order_data = type(old)(
        unit._debug_level, old._backward_prefetch_limit, old._forward_prefetch_limit
    )


def _mark_uninitialised(top: Unit) -> None:
    for unit in _traversal_utils._get_fsdp_states(top):
        unit._is_root = None


def _take_over(unit: Unit) -> None:
    """Describe a unit that stock torch initialised, perhaps only halfway, before we applied."""
    if not unit._is_root:
        return
    members, order = unit.__dict__.get("_all_fsdp_states"), unit._exec_order_data
    if members is None or any(each._exec_order_data is not order for each in members):
        unit._is_root = None
        return
    passes_of(unit).members = weakref.WeakSet(members)
    role = role_of(unit)
    role.leads, role.entered = True, bool(order.handles_pre_forward_order)


def _hand_back() -> None:
    """Leave no initialised part without a root: stock torch would train it to wrong values."""
    for unit in UNITS.units():
        unit.__dict__.pop(ROLE, None)
        if unit._is_root is False and not any(above._is_root for above in UNITS.ancestors(unit)):
            unit._is_root = None
            _renew_exec_order(unit)
            for handle in handles_of([unit]):
                handle._pre_forward_order_index = handle._post_forward_index = None
