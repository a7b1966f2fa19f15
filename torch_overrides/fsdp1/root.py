"""Let the module tree decide the root. See [Note: Adoption]."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils, _traversal_utils, _unshard_param_utils
from torch.distributed.fsdp._common_utils import TrainingState
from torch.distributed.fsdp._flat_param import FlatParamHandle

from ..core.passes import refuse_to_adopt_kept
from ..core.registry import UNITS
from ..core.tensors import in_backward
from ..core.tracing import recording_adoption
from ..patching.patcher import Function, Patcher, require
from . import root_only_calls, series
from .handles import forget_order, handles_of, storage_is_current
from .unit import UNIT, Fsdp1Unit, unit_of


def install(patcher: Patcher) -> None:
    require(
        _runtime_utils, "_get_buffers_and_dtypes_for_computation", takes=["state", "root_module"]
    )
    require(_runtime_utils, "_cast_buffers_to_dtype_and_device", takes=["buffers", "buffer_dtypes"])
    patcher.wrap(
        _runtime_utils,
        "_lazy_init",
        _initialise_by_structure,
        takes=["state", "root_module"],
        uses=["_is_root", "_all_fsdp_states", "_share_state_and_init_handle_attrs"],
        rebind_in="torch.",
    )
    require(
        _runtime_utils,
        "_share_state_and_init_handle_attrs",
        uses=["_exec_order_data", "_unshard_stream", "init_flat_param_attributes"],
    )
    patcher.wrap(
        _runtime_utils.FlatParamHandle,
        "init_flat_param_attributes",
        _keep_storage,
        uses=["_local_shard"],
    )
    if hasattr(_unshard_param_utils, "_get_fsdp_root_states_with_modules"):
        patcher.wrap(_unshard_param_utils, "_get_fsdp_root_states_with_modules", _summon_parts_too)
    root_only_calls.install(patcher)
    series.install(patcher)
    patcher.on_revert(_hand_back)
    patcher.on_revert(UNITS.subscribe(_demote_children, Fsdp1Unit))


def _initialise_by_structure(original: Function) -> Function:
    """Stock torch initialises once, and never again after a failure or a change to the model."""

    def _lazy_init(state: FSDP, root_module: nn.Module) -> object:
        unit = state.__dict__.get(UNIT)
        if unit is None:
            return original(state, root_module)
        if state._is_root is not None and "_unshard_stream" in state.__dict__:
            # Within a pass, the entry unit has checked the whole subtree.
            if unit.tree.running_pass is None and not (unit.tree.in_backward and in_backward()):
                unit.recover()
                _catch_up(unit)
            return None
        unit.set_is_root(is_initialised=False)
        if state._exec_order_data.process_group is not None:
            _renew_exec_order(state)
        try:
            return original(state, root_module)
        except BaseException:
            _mark_uninitialised(unit)
            raise

    return _lazy_init


@contextlib.contextmanager
def adopting_inner_units(top: Fsdp1Unit, units: list[Fsdp1Unit]) -> Iterator[None]:
    """Let ``top`` adopt ``units`` while torch shares its state with them.

    Torch asserts at that point that no inner unit has been initialised. This is not done in our
    wrapper of ``_lazy_init``, because other libraries hold a reference to the original function.
    """
    fsdp, handles = top.fsdp, handles_of(units)
    try:
        refuse_to_adopt_kept(units)
    except RuntimeError:
        top.set_is_root(is_initialised=False)
        raise
    # The execution order's init() appends to its handles, so a second call needs a new one.
    if len(fsdp._exec_order_data.all_handles) != len(handles):
        _renew_exec_order(fsdp)
        fsdp._exec_order_data.init(fsdp, fsdp, fsdp.process_group)
    forget_order(handles)
    for unit in units[1:]:
        with recording_adoption(unit, was_initialised=unit.fsdp._is_root is not None):
            unit.mark_initialised(is_nested=True, is_adopted=True)
    try:
        yield
    except BaseException:
        _mark_uninitialised(top)
        raise
    top.mark_initialised(is_nested=_is_nested(top), is_adopted=False)
    for unit in units:
        unit.checked_at = UNITS.epoch
        unit.forget_subtree()


def _keep_storage(original: Function) -> Function:
    """On adoption, stock torch would take a unit's unsharded parameters for its shard."""

    def init_flat_param_attributes(self: FlatParamHandle) -> None:
        if not storage_is_current(self):
            # The buffers outlive the call that first uses the unit, so they take their inference
            # mode from the parameter and not from that call.
            with torch.inference_mode(self.flat_param.is_inference()):
                original(self)
                if self._offload_params:  # the shard is now a pinned copy, which edits must reach
                    self._use_sharded_flat_param()

    return init_flat_param_attributes


def _summon_parts_too(original: Function) -> Function:
    """torch 2.2 summons only from roots, so it would silently skip a nested part."""

    def outermost_states_with_modules(module: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
        tops = UNITS.outermost(module)
        return (tops, tops) if tops else original(module)

    return outermost_states_with_modules


def _is_nested(unit: Fsdp1Unit) -> bool:
    return any(outer.takes_in(unit) for outer in unit.ancestors())


def _set_nested(unit: Fsdp1Unit, nested: bool) -> None:
    # Only on a change, because some libraries write _is_root by hand and expect it to stay.
    if unit.is_nested != nested:
        unit.set_nested(nested)
        unit.set_is_root(is_initialised=unit.fsdp._is_root is not None)


def _demote_children(unit: Fsdp1Unit) -> None:
    for child in filter(None, map(unit_of, UNITS.outermost(unit.module))):
        _set_nested(child, True)


def _catch_up(unit: Fsdp1Unit) -> None:
    """Follow changes to the model since ``unit`` was initialised."""
    _set_nested(unit, _is_nested(unit))
    fsdp = unit.fsdp
    if unit.checked_at == UNITS.epoch or fsdp.training_state is not TrainingState.IDLE:
        return
    unit.update_torchs_lists()
    for handle in handles_of(unit.subtree()):
        is_outdated = hasattr(handle.flat_param, "_local_shard") and not storage_is_current(handle)
        # A flat parameter that the user has moved to another device is renewed when it moves back.
        if is_outdated and (handle._offload_params or handle.flat_param.device == handle.device):
            handle.init_flat_param_attributes()
    if not any(outer.has_been_entry for outer in (unit, *unit.ancestors())):
        # Cast the buffers, as a first forward would. An earlier use has initialised the unit, and a
        # conversion since then may have undone that cast.
        with unit.acting_as_root():
            buffers, dtypes = _runtime_utils._get_buffers_and_dtypes_for_computation(fsdp, fsdp)
        _runtime_utils._cast_buffers_to_dtype_and_device(buffers, dtypes, fsdp.compute_device)
    unit.checked_at = UNITS.epoch


def _renew_exec_order(fsdp: FSDP) -> None:
    old = fsdp._exec_order_data
    fsdp._exec_order_data = type(old)(
        fsdp._debug_level, old._backward_prefetch_limit, old._forward_prefetch_limit
    )


def _mark_uninitialised(top: Fsdp1Unit) -> None:
    for unit in filter(None, map(unit_of, _traversal_utils._get_fsdp_states(top.fsdp))):
        unit.set_is_root(is_initialised=False)


def _hand_back() -> None:
    """On revert, reset initialised parts with no root, which stock torch would train wrongly."""
    for unit in UNITS.all(Fsdp1Unit):
        if unit.fsdp._is_root is False and not any(
            outer.fsdp._is_root for outer in unit.ancestors()
        ):
            unit.set_is_root(is_initialised=False)
            _renew_exec_order(unit.fsdp)
            forget_order(handles_of([unit]))
