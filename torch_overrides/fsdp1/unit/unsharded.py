"""The unsharded flat parameter that an FSDP1 unit may keep between passes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.fsdp._common_utils import TrainingState

from ...core.tensors import get_data, is_alias_of, set_data, shares_memory, version_of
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

    def is_prefetched(self) -> bool:
        return self._fsdp._handle._prefetched

    def announce_reshard(self) -> None:
        handle = self._fsdp._handle

        def free() -> None:
            del handle._free_unsharded_flat_param
            try:
                self.before_reshard()
            finally:
                handle._free_unsharded_flat_param()

        # On the instance, not the class, so that a unit that is not kept pays nothing.
        handle.__dict__["_free_unsharded_flat_param"] = free

    def count_shard_edits(self) -> list[tuple[object, object]]:
        flat_param, weights = self._fsdp._handle.flat_param, self._unit.params.weights
        if flat_param._params is None:
            # A forward that edits its weights, as an embedding with max_norm does, counts here too.
            in_place = (version_of(flat_param), flat_param.untyped_storage())
            return [(weights[0].shard_edits._version, in_place)] * len(weights)
        # An assignment to ``.data`` shows in the storage, also where the shard is empty.
        return [
            (
                (weight.shard_edits._version, param.is_inference() or param._version),
                param.untyped_storage(),
            )
            for weight, param in zip(weights, flat_param._params)
        ]

    def count_edits(self) -> list[object]:
        flat_param = self._fsdp._handle.flat_param
        if flat_param._params is not None:  # the views share the flat parameter's counter
            return [version_of(flat_param)] * len(flat_param._params)
        counts: list[object] = []
        for name, module, _ in flat_param._param_infos:
            view = module.__dict__.get(name)
            if type(view) is not torch.Tensor or view.is_inference():
                counts.append(None)
            else:  # a view counts apart from the shard only after inference: see fsdp1/unshard.py
                counts.append((view._base is flat_param or view._version, view.untyped_storage()))
        return counts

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
