"""A unit's weights as FSDP1 holds them: in the flat parameter of a FlatParamHandle."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState, clean_tensor_name
from torch.distributed.fsdp._flat_param import FlatParamHandle

from ..core.tensors import get_data, shares_memory
from ..core.units import ShardedWeight, Unit

HOOK_STATE = "_post_backward_hook_state"


def storage_is_current(handle: FlatParamHandle) -> bool:
    """Return whether ``_local_shard`` exists, and no conversion like ``.to()`` has outdated it."""
    flat_param = handle.flat_param
    shard = getattr(flat_param, "_local_shard", None)
    if shard is None:
        return False
    if handle._training_state is not HandleTrainingState.IDLE or handle._prefetched:
        return True  # the parameter holds unsharded data, which must not be taken for the shard
    if (flat_param.dtype, flat_param.device) != (shard.dtype, shard.device):
        return False
    return handle._offload_params or flat_param.data_ptr() == shard.data_ptr()


def is_idle(handle: FlatParamHandle) -> bool:
    return handle._training_state is HandleTrainingState.IDLE


def is_unsharded(handle: FlatParamHandle) -> bool:
    buffer = handle.flat_param.__dict__.get("_full_param_padded")
    return buffer is not None and buffer.untyped_storage().size() > 0


def needs_unshard(handle: FlatParamHandle | None) -> bool:
    if handle is None or not handle.uses_sharded_strategy:
        return False
    return not storage_is_current(handle) or handle.needs_unshard()


def reshards_after_forward(handle: FlatParamHandle) -> bool:
    return handle._sharding_strategy in _runtime_utils.RESHARD_AFTER_FORWARD_HANDLE_STRATEGIES


def handles_of(units: list[Any]) -> list[FlatParamHandle]:
    return [unit.fsdp._handle for unit in units if unit.fsdp._handle is not None]


def has_views(handle: FlatParamHandle) -> bool:
    """Return whether a pass has replaced the original parameters with views of the flat one."""
    views, (name, module, _) = handle.flat_param._tensors, handle.flat_param._param_infos[0]
    return bool(views) and views[0] is not None and getattr(module, name, None) is views[0]  # type: ignore[index]


def forget_order(handles: list[FlatParamHandle]) -> None:
    """Drop the handles' indices into an execution order that has been replaced."""
    for handle in handles:
        handle._pre_forward_order_index = handle._post_forward_index = None


def leaves_out_a_rank(handle: FlatParamHandle) -> bool:
    """Return whether there are trainable weights, but some rank's shard holds nothing of them."""
    flat_param, ranks = handle.flat_param, set[int]()
    params = iter(flat_param._params)  # type: ignore[arg-type]
    shard_size, start = flat_param._local_shard.numel(), 0
    for numel, is_padding in zip(flat_param._numels_with_padding, flat_param._is_padding_mask):
        if not is_padding and next(params).requires_grad and numel:
            ranks.update(range(start // shard_size, (start + numel - 1) // shard_size + 1))
        start += numel
    return 0 < len(ranks) < handle.world_size


def dtypes_on_record(fsdp: FSDP) -> dict[int, torch.dtype]:
    """Map the id of each buffer in the unit to its original dtype."""
    return {
        id(buffer): fsdp._buffer_name_to_orig_dtype.get(clean_tensor_name(name), buffer.dtype)
        for name, buffer in fsdp.named_buffers()
    }


def is_other_memory_alike(tensor: torch.Tensor, own: torch.Tensor) -> bool:
    """Return whether ``tensor`` has ``own``'s shape, dtype and device, but other memory."""
    if tensor.data_ptr() == own.data_ptr():
        return False
    return (tensor.shape, tensor.dtype, tensor.device) == (own.shape, own.dtype, own.device)


class Fsdp1Weight(ShardedWeight):
    def __init__(self, unit: Unit, handle: FlatParamHandle, position: int, offset: int) -> None:
        """``offset`` is where the weight starts in the unsharded flat parameter."""
        super().__init__(unit)
        self._handle, self._flat_param = handle, handle.flat_param
        self._position, self._offset = position, offset
        if handle._use_orig_params:
            self.data_aliases = weakref.WeakValueDictionary()

    @property
    def parameter(self) -> torch.Tensor:
        params = self._flat_param._params
        return self._flat_param if params is None else params[self._position]

    @property
    def shard(self) -> torch.Tensor | None:
        return self.parameter if self._handle._use_orig_params else None

    @property
    def shape(self) -> torch.Size:
        return self._flat_param._shapes[self._position]

    def _bounds(self) -> tuple[int, int, int]:
        """Return the local shard's start in the flat shard, its start in the weight, its length."""
        info = self._flat_param._shard_param_infos[self._position]
        if not info.in_shard:
            return 0, 0, 0
        return info.offset_in_shard, info.intra_param_start_idx, info.numel_in_shard  # type: ignore[return-value]

    def _strides(self) -> tuple[int, ...]:
        """Newer releases flatten a channels-last weight in the order of its memory."""
        strides = getattr(self._flat_param, "_strides", None)
        is_strided = strides is not None and not self._flat_param._contiguities[self._position]
        return strides[self._position] if strides and is_strided else ()

    def local_shard(self) -> torch.Tensor:
        start, _, length = self._bounds()
        # Until the unit initialises, the flat parameter is its shard.
        shard = getattr(self._flat_param, "_local_shard", self._flat_param)
        return get_data(shard).narrow(0, start, length)

    def local_shard_in_unsharded(self) -> torch.Tensor | None:
        _, start, length = self._bounds()
        if not is_unsharded(self._handle):
            return None
        return self._flat_param._full_param_padded.data.narrow(0, self._offset + start, length)

    def take_assignment(self) -> bool:
        flat_param = self._flat_param
        name, module, _ = flat_param._param_infos[self._position]
        view, old = module.__dict__.get(name), flat_param._full_param_padded
        # FSDP's view remembers its base. A tensor that the user put in its place has none.
        if view is None or view._base is None or flat_param._params is not None:
            return True
        if view._base.shape != flat_param._unpadded_unsharded_size:
            return True
        if not shares_memory(view, old) and view.shape == self.shape:
            # Use new memory, so that `backup = layer.weight.data` keeps its values.
            with torch.inference_mode(old.is_inference()):
                flat_param._full_param_padded = new = old.clone()
                new.narrow(0, self._offset, view.numel()).copy_(self._flatten(get_data(view)))
        return True

    def _flatten(self, full: torch.Tensor) -> torch.Tensor:
        if strides := self._strides():
            laid_out = full.new_empty_strided(self.shape, strides).copy_(full)
            return laid_out.as_strided((full.numel(),), (1,))
        return full.reshape(-1)

    def cut(self, full: torch.Tensor) -> torch.Tensor:
        _, start, length = self._bounds()
        return self._flatten(full).narrow(0, start, length)

    @torch.no_grad()
    def load(self, full: torch.Tensor) -> None:
        self.local_shard().copy_(self.cut(full))
        if self._handle._training_state is HandleTrainingState.SUMMON_FULL_PARAMS:
            info = self._flat_param._param_infos[self._position]
            getattr(info.module, info.param_name).copy_(full)  # torch will write that back


def sharded_weights(unit: Unit, handle: FlatParamHandle | None) -> list[ShardedWeight]:
    weights: list[ShardedWeight] = []
    if handle is not None:
        flat_param, offset = handle.flat_param, 0
        for numel, is_padding in zip(flat_param._numels_with_padding, flat_param._is_padding_mask):
            if not is_padding:
                weight: ShardedWeight = Fsdp1Weight(unit, handle, len(weights), offset)
                weights.append(weight)
                weight.register(weight.parameter)
                weight.register(flat_param)
                if not handle._use_orig_params:  # they all have the flat parameter as theirs
                    weight.shard_edits = weights[0].shard_edits
            offset += numel
        for weight, hooks in zip(weights, handle.__dict__.pop("_overrides_hooks", ())):
            weight.hooks_from_before_sharding = hooks
    return weights
