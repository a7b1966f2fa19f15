"""Make edits of a deep copy's FSDP1 state dict reach its weights, as they do without FSDP.

FSDP1's ``state_dict()`` holds clones, so an EMA that edits its values would do nothing. Programs
may count on that for a model that they wrapped themselves, so this is for deep copies only. An edit
is written back when its value is dropped, or before the unit's next use if that comes first.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version

from ..core.tensors import get_data, version_of
from ..core.units import SavedValue, ShardedWeight, Unit

_values: weakref.WeakKeyDictionary[Unit, list[_Value]] = weakref.WeakKeyDictionary()


def follow(unit: Unit, saved: SavedValue) -> None:
    # A state dict leaves a kept unit kept, and an edit through ``.data`` would not make it stale.
    if isinstance(saved.source, ShardedWeight):
        increment_version(saved.source.shard_edits)
    value = _Value(saved)
    _values.setdefault(unit, []).append(value)
    weakref.finalize(saved.value, value.end).atexit = False


def write_back(units: Sequence[Unit]) -> None:
    for unit in units if _values else ():
        values = _values.pop(unit, [])
        if alive := [value for value in values if value.alias is not None]:
            _values[unit] = alive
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


class _Value:
    """One value of a state dict. It holds the value's memory and counter, but not the value."""

    def __init__(self, saved: SavedValue) -> None:
        self.key, self._source = saved.key, weakref.ref(saved.source)
        self.alias: Any = saved.value.detach()
        self.was_refused = False
        self._version, self._is_new = version_of(self.alias), True
        self._before = self._own_elements().clone() if saved.is_full_on_every_rank else None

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
