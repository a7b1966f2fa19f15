"""Copy a FullyShardedDataParallel instance as it was just after wrapping, with its current shard.

Wrapping again would hold the whole unit twice, and hybrid sharding would make new process groups.
So its attributes are copied, except for what a pass or the first use adds.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import increment_version
from torch.distributed.fsdp import _init_utils, _unshard_param_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState
from torch.distributed.fsdp._flat_param import FlatParameter, FlatParamHandle

from ..core.entry import Watcher
from ..core.registry import UNITS
from ..core.tensors import get_data, set_data, shares_memory, version_of
from ..core.units import Memo, ShardedWeight, Unit, UnitCopy
from .weights import HOOK_STATE

_FLAT_PARAM_BUFFERS = (
    *("_local_shard", "_mp_shard", "_full_param_padded", "_full_prec_full_param_padded"),
    *("_cpu_grad", "_saved_grad_shard", "_tensors", HOOK_STATE),
)
_NEW_HANDLE = {
    "_training_state": HandleTrainingState.IDLE,
    "_unsharded_flat_param_for_skipped_views": None,
    **dict.fromkeys(("_handle_index", "_pre_forward_order_index", "_post_forward_index")),
    **dict.fromkeys(("_needs_pre_forward_unshard", "_needs_pre_backward_unshard"), False),
    **dict.fromkeys(("_prefetched", "_ran_pre_backward_hook"), False),
}
_saved_values: weakref.WeakKeyDictionary[Unit, list[_SavedValue]] = weakref.WeakKeyDictionary()


class Fsdp1Copy(UnitCopy):
    attributes_to_leave_out = (
        *("_overrides_unit", "_all_fsdp_states", "_all_handles", "_unshard_params_ctx"),
        *("_exec_order_data", "_free_event_queue", "_unshard_event", "_zero_scalar"),
        *("_default_stream", "_unshard_stream", "_pre_unshard_stream"),
        *("_post_backward_stream", "_all_reduce_stream"),
    )

    def __init__(self, unit: Any, memo: Memo) -> None:
        """``unit`` is an ``Fsdp1Unit``, whose file imports this one."""
        self._unit, self._memo = unit, memo
        fsdp, handle = unit.fsdp, unit.fsdp._handle
        shared = [fsdp._device_handle, fsdp._device_mesh, fsdp._fsdp_extension]
        if handle is not None:
            shared.append(handle._device_handle)
            memo[id(handle)] = object.__new__(type(handle))
            self._put_weights_in_memo(handle)
        memo.update((id(value), value) for value in shared if value is not None)

    def _put_weights_in_memo(self, handle: FlatParamHandle) -> None:
        memo, flat_param = self._memo, handle.flat_param
        shard = _copy_of_shard(handle)
        new = memo.setdefault(id(flat_param), FlatParameter(shard, flat_param.requires_grad))
        set_data(new, shard)  # ``new`` is already in the memo if an optimizer was copied first
        for param in (*(flat_param._params or ()), *(flat_param._shared_params or ())):
            memo.setdefault(id(param), nn.Parameter(shard.new_empty(0), param.requires_grad))
            memo[id(param)]._fsdp_flattened = True
        for view in self._unit.params_on_modules():
            if view is not None:  # this gets a placeholder, which ``finish`` replaces
                memo.setdefault(id(view), shard.new_empty(0))

    def finish(self, number: str) -> Unit:
        old, new = self._unit.fsdp, self._memo[id(self._unit.fsdp)]
        order = old._exec_order_data
        new.__dict__.update(
            training_state=TrainingState.IDLE,
            _is_root=None,
            _sync_gradients=True,
            _unshard_event=None,
            _zero_scalar=None,
            _unshard_params_ctx={},
            _free_event_queue=_init_utils._FreeEventQueue(),
            _exec_order_data=type(order)(
                old._debug_level, order._backward_prefetch_limit, order._forward_prefetch_limit
            ),
        )
        if old._handle is not None:
            self._fill(old._handle, new._handle)
            if not new._use_orig_params:
                _unshard_param_utils._register_flat_param(new, new)
        if (ignored := UNITS.ignored.get(old)) is not None:
            UNITS.ignored[new] = copy.deepcopy(ignored, self._memo)
        unit = type(self._unit)(new, type(self._unit.calls))
        unit.number = number
        UNITS.add(unit)
        return unit

    def _fill(self, old: FlatParamHandle, new: FlatParamHandle) -> None:
        attributes = {**vars(old), **_NEW_HANDLE}
        attributes.pop("_free_unsharded_flat_param", None)  # a kept unit has its own
        new.__dict__.update(copy.deepcopy(attributes, self._memo))
        flat_param = new.flat_param
        metadata = {
            name: value
            for name, value in vars(old.flat_param).items()
            if name not in _FLAT_PARAM_BUFFERS
        }
        vars(flat_param).update(copy.deepcopy(metadata, self._memo), _post_backward_called=False)
        flat_param._tensors = [None] * flat_param._num_params if new._use_orig_params else None
        if new._use_orig_params:
            flat_param._is_grad_none_mask = [False] * flat_param._num_params
            new._use_sharded_views()
            _take_assigned_values(old.flat_param, flat_param)
        elif new.uses_sharded_strategy:
            _set_resharded_views(new)
        else:
            new._use_unsharded_views(as_params=False)


def _copy_of_shard(handle: FlatParamHandle) -> torch.Tensor:
    data = get_data(handle.flat_param)
    if handle._prefetched:
        return handle.flat_param._local_shard.clone()
    if handle.uses_sharded_strategy and not handle.is_sharded(data):  # inside torch's summon
        shard, _ = handle._get_shard(data, handle.rank, handle.world_size)
        return shard.to(handle.flat_param._local_shard.device)
    return data.clone()


def _take_assigned_values(old: FlatParameter, new: FlatParameter) -> None:
    """After ``p.data = value``, the flat parameter gets the value only at its next unshard."""
    for assigned, param in zip(old._params, new._params):  # type: ignore[arg-type]
        data = get_data(assigned)
        if data.shape == param.shape and not shares_memory(data, old):
            get_data(param).copy_(data)


def _set_resharded_views(handle: FlatParamHandle) -> None:
    """Outside a pass, the modules hold views of freed memory, which have the weights' shapes."""
    flat_param = handle.flat_param
    shard = get_data(flat_param)
    unsharded = shard.new_empty(flat_param._unpadded_unsharded_size)
    set_data(flat_param, unsharded)
    handle._use_unsharded_views(as_params=False)
    set_data(flat_param, shard)
    unsharded.untyped_storage().resize_(0)


# Make edits of a deep copy's FSDP1 state dict reach its weights, as they do without FSDP.
#
# FSDP1's ``state_dict()`` holds clones, so an EMA that edits its values would do nothing. Programs
# may count on that for a model that they wrapped themselves, so this is for deep copies only. An
# edit is written back when its value is dropped, or before the unit's next use if that comes first.


def follow_saved_value(
    unit: Unit, key: str, value: torch.Tensor, source: ShardedWeight | torch.Tensor, is_full: bool
) -> None:
    """Follow ``value``, a clone of ``source``. ``is_full`` says that every rank has all of it."""
    # A state dict leaves a kept unit kept, and an edit through ``.data`` would not make it stale.
    if isinstance(source, ShardedWeight):
        increment_version(source.shard_edits)
    saved = _SavedValue(key, value, source, is_full)
    _saved_values.setdefault(unit, []).append(saved)
    weakref.finalize(value, saved.end).atexit = False


class SavedValueWatcher(Watcher):
    def refresh(self, units: Sequence[Unit], purpose: str) -> None:
        write_back_saved_values(units)


def write_back_saved_values(units: Sequence[Unit]) -> None:
    for unit in units if _saved_values else ():
        values = _saved_values.pop(unit, [])
        if alive := [value for value in values if value.alias is not None]:
            _saved_values[unit] = alive
        for value in alive:
            value.write_back()
        if refused := [value for value in values if value.was_refused]:
            for value in refused:
                value.was_refused = False
            raise RuntimeError(
                f"torch_overrides: editing {refused[0].key!r} in place did not change the model, "
                "because that FSDP state dict is sharded, or is on rank 0 only. Update the weights "
                "through parameters(), or take the state dict under FULL_STATE_DICT on every rank. "
                "To change only the state dict, assign a new tensor to the key."
            )


class _SavedValue:
    """One value of a state dict. It holds the value's memory and counter, but not the value."""

    def __init__(
        self, key: str, value: torch.Tensor, source: ShardedWeight | torch.Tensor, is_full: bool
    ) -> None:
        self.key, self._source = key, weakref.ref(source)
        self.alias: Any = value.detach()
        self.was_refused = False
        self._version, self._is_new = version_of(self.alias), True
        self._before = self._own_elements().clone() if is_full else None

    def _own_elements(self) -> torch.Tensor:
        source = self._source()
        return source.cut(self.alias) if isinstance(source, ShardedWeight) else self.alias

    def end(self) -> None:
        self._is_new = True
        self.write_back()
        self.alias = self._before = None

    @torch.no_grad()
    def write_back(self) -> None:
        """Write the elements that have changed. ``.data`` raises no counter, so look once."""
        source, version = self._source(), version_of(self.alias)
        is_edited, self._version = version != self._version, version
        is_due, self._is_new = is_edited or self._is_new, False
        if self._before is None:
            self.was_refused |= is_edited
        elif is_due and source is not None:
            is_weight = isinstance(source, ShardedWeight)
            own = source.local_shard() if isinstance(source, ShardedWeight) else get_data(source)
            now = self._own_elements()
            own.copy_(now.to(own).where((now != self._before).to(own.device), own))
            self._before = now.clone()
            if is_edited and is_weight:
                increment_version(source.shard_edits)  # type: ignore[union-attr]
