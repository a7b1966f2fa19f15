"""The ``ShardedWeight`` interface on one weight of a flat parameter."""

from __future__ import annotations

import weakref

import torch
from torch.distributed.fsdp._common_utils import HandleTrainingState
from torch.distributed.fsdp._flat_param import FlatParamHandle

from ..core.tensors import get_data, shares_memory
from ..core.units import ShardedWeight, Unit
from .handles import is_unsharded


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
                weights.append(Fsdp1Weight(unit, handle, len(weights), offset))
                weights[-1].register()
                weights[-1].register_flat_parameter(flat_param)
                if not handle._use_orig_params:  # they all have the flat parameter as theirs
                    weights[-1].shard_edits = weights[0].shard_edits
            offset += numel
        for weight, hooks in zip(weights, handle.__dict__.pop("_overrides_hooks", ())):
            weight.hooks_from_before_sharding = hooks
    return weights
