"""The ``ShardedWeight`` interface on one weight of a flat parameter."""

from __future__ import annotations

import torch
from torch.distributed.fsdp._common_utils import HandleTrainingState
from torch.distributed.fsdp._flat_param import FlatParamHandle

from ..core.tensors import get_data, set_data, version_of
from ..core.unit import Unit
from ..core.unit.weights import ShardedWeight
from .handles import is_unsharded


class Fsdp1Weight(ShardedWeight):
    def __init__(self, unit: Unit, handle: FlatParamHandle, position: int, offset: int) -> None:
        """``offset`` is where the weight starts in the unsharded flat parameter."""
        super().__init__(unit)
        self._handle, self._flat_param = handle, handle.flat_param
        self._position, self._offset = position, offset
        self._first_version = version_of(self._flat_param)
        self.shards_can_look_full = handle._use_orig_params and len(self.shape) == 1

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

    @property
    def span(self) -> tuple[object, ...]:
        return self.shape, self._strides(), self._bounds()[1:]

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
        if self.is_resharded():
            return None
        return self._flat_param._full_param_padded.data.narrow(0, self._offset + start, length)

    def cut(self, full: torch.Tensor) -> torch.Tensor:
        _, start, length = self._bounds()
        if strides := self._strides():
            laid_out = full.new_empty_strided(self.shape, strides).copy_(full)
            full = laid_out.as_strided((full.numel(),), (1,))
        return full.reshape(-1).narrow(0, start, length)

    @torch.no_grad()
    def load(self, full: torch.Tensor) -> None:
        self.local_shard().copy_(self.cut(full))
        if self._handle._training_state is HandleTrainingState.SUMMON_FULL_PARAMS:
            info = self._flat_param._param_infos[self._position]
            getattr(info.module, info.param_name).copy_(full)  # torch will write that back

    def is_resharded(self) -> bool:
        return not is_unsharded(self._handle)

    def unsharded_version(self) -> int:
        # Views share their flat parameter's counter, unless that counts the optimizer's steps.
        version = version_of(self._flat_param) - self._first_version
        return version if self._handle._use_orig_params else 0

    def is_sharded_alike(self, tensor: torch.Tensor) -> bool:
        length = self._bounds()[2]
        if self.shard is None or tensor.shape != (length,) or tensor.shape == self.shape:
            return False
        # A tensor that broadcasts may be meant for every row, so it must be known to be a shard.
        broadcasts = length == 1 or self.shape[-1:] == (length,)
        return not broadcasts or hasattr(tensor, "_fsdp_flattened")

    def as_shard(self, local_shard: torch.Tensor) -> torch.Tensor:
        return local_shard

    @torch.no_grad()
    def assign_shard(self, value: torch.Tensor) -> None:
        # Torch copies it into the flat parameter when it next unshards.
        set_data(self.parameter, self.cut(value) if value.shape == self.shape else value)

    def assign_unsharded(self, unsharded: torch.Tensor, value: torch.Tensor) -> None:
        # The next forward makes new views of the unsharded flat parameter, so the value goes there.
        in_flat = self._flat_param._full_param_padded.data.narrow(0, self._offset, value.numel())
        strides = self._strides()
        view = in_flat.as_strided(self.shape, strides) if strides else in_flat.view(self.shape)
        view.copy_(value.detach())
        is_converted = (value.dtype, value.device) != (view.dtype, view.device)
        set_data(unsharded, value if is_converted else view)


def sharded_weights(unit: Unit, handle: FlatParamHandle | None) -> list[ShardedWeight]:
    weights: list[ShardedWeight] = []
    if handle is not None:
        flat_param, offset = handle.flat_param, 0
        for numel, is_padding in zip(flat_param._numels_with_padding, flat_param._is_padding_mask):
            if not is_padding:
                weights.append(Fsdp1Weight(unit, handle, len(weights), offset))
                weights[-1].register()
            offset += numel
        for weight, hooks in zip(weights, handle.__dict__.pop("_overrides_hooks", ())):
            weight.hooks_from_before_sharding = hooks
    return weights
