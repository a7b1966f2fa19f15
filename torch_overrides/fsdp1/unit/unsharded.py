"""The unsharded flat parameter that an FSDP1 unit may keep between passes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.fsdp._common_utils import TrainingState

from ...core.tensors import get_data, is_alias_of, set_data, shares_memory
from ...core.unit.unsharded import Unsharded
from ..handles import is_unsharded, needs_unshard

if TYPE_CHECKING:
    from . import Fsdp1Unit


class Fsdp1Unsharded(Unsharded):
    def __init__(self, unit: Fsdp1Unit) -> None:
        super().__init__()
        self._unit, self._fsdp = unit, unit.fsdp

    def filter_kept(self, units: list[Any]) -> list[Any]:
        # ``is_unsharded`` is inlined to save a call per unit, as this runs after every forward.
        return [
            unit
            for unit in units
            if (handle := unit.fsdp._handle) is not None
            and (unsharded := handle.flat_param.__dict__.get("_full_param_padded")) is not None
            and unsharded.untyped_storage().size() > 0
            and not unit.unsharded.user_asked_for_them
        ]

    def call_before_reshard(self, callback: Callable[[], None]) -> None:
        """FSDP1 gives users no way to reshard between passes."""

    def needs_unshard(self) -> bool:
        return needs_unshard(self._fsdp._handle)

    def params(self) -> list[torch.Tensor | None]:
        if (handle := self._fsdp._handle) is None:
            return []
        flat_param, shows_views = handle.flat_param, not handle._use_orig_params
        if not (shows_views or handle._skipped_use_sharded_views) or not is_unsharded(handle):
            return []
        views = flat_param._tensors or [
            info.module.__dict__.get(info.param_name) for info in flat_param._param_infos
        ]
        # The user may have put a tensor of their own in a view's place.
        unsharded = flat_param._full_param_padded
        return [
            view if isinstance(view, torch.Tensor) and is_alias_of(view, unsharded) else None
            for view in views
        ]

    def reshard(self) -> None:
        handle = self._fsdp._handle
        if handle and is_unsharded(handle) and self._fsdp.training_state is TrainingState.IDLE:
            shard = handle.flat_param._local_shard
            assigned = [
                (param, get_data(param))
                for param in self._unit.params.sharded()
                if param.numel() and not shares_memory(param, shard)
            ]
            self._unit.make_idle()
            for param, data in assigned:  # keep `p.data = new` for the next unshard to pick up
                set_data(param, data)
