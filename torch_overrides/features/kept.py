"""Notice edits of a kept unit by version counters.

A kept unit holds each weight twice: as a shard and as an unsharded parameter. After a pass we note
the counters of both.

- If a shard has changed, the unit's next use holds a meeting and all-gathers again.
- If an unsharded parameter has changed, it is written to the shard before FSDP next uses the unit.
  One in low precision cannot be: it must have its old values again when the unit reshards.

All ranks run the same statements, so all see the same changes, even a rank whose shard is empty.
No weight is read until something has changed.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from ..core.meeting import meet
from ..core.passes import WATCHERS, Watcher, reshard_if_kept
from ..core.registry import UNITS
from ..core.tensors import in_backward
from ..core.tracing import log_once, recorded
from ..core.units import Unit
from ..patching.patcher import Patcher
from . import data_attribute, optimizers, state_dicts
from .requirements import require_for

REMEDY = "Call torch_overrides.reshard(model) on every rank first."
_ASSIGNED_A_DTENSOR = "it was assigned a DTensor"
"""Torch drops that value at once, so the program cannot undo this edit."""
_WRITTEN_BACK = (
    "an edit of a weight that a forward had left unsharded has been written to its shard, so make "
    "it on every rank alike. On FSDP2, call unshard() before an edit that reshard() is to drop."
)
_refrozen: weakref.WeakKeyDictionary[Unit, list[bool]] = weakref.WeakKeyDictionary()
"""The units that were frozen or unfrozen while kept, each with its weights' ``requires_grad``.
The program may hold their unsharded parameters, and undo that after they have resharded."""


def install(patcher: Patcher) -> None:
    data_attribute.install(patcher)
    optimizers.install(patcher)
    watcher = _StaleWeights()
    WATCHERS.append(watcher)
    patcher.on_revert(lambda: WATCHERS.remove(watcher))
    patcher.on_revert(_stop)


def reshard(module: nn.Module) -> None:
    """Free every unit in or around ``module`` that a forward has left unsharded.

    ``parameters()`` then yields shards. This does not communicate, but the next forward does, so
    every rank must call it. It does nothing if ``module`` is not sharded.
    """
    require_for(module, "reshard", "fsdp1_structure", "fsdp2_structure")
    for unit in (*UNITS.within(module), *UNITS.ancestors(module)):
        reshard_if_kept(unit)


def _stop() -> None:
    for unit in UNITS.all():
        unit.before_reshard()


class _StaleWeights(Watcher):
    def pause(self, units: Sequence[Unit]) -> None:
        for unit in units:
            if unit.versions is not None:
                unit.versions.pause()
            elif _refrozen and unit in _refrozen:
                _share_requires_grad(unit, _refrozen[unit])

    def refresh(self, units: Sequence[Unit], purpose: str) -> None:
        state_dicts.write_back(units)
        stale = [unit for unit in units if unit.versions and unit.versions.is_stale()]
        if not stale:
            return
        process_groups, device = stale[0].data_parallel()[0]
        caller = f"After an edit of the weights, {purpose.format(units[0].path)}"
        advice = " If every rank did make the call, make the edit on every rank too."
        # Which units are stale is part of the key, since ranks that differ in it would hang.
        key = f"stale/{stale[0].meeting_key}/{len(stale)}"
        meet(process_groups[:1], device, key, caller, "stale_weights", advice)
        for unit in stale:
            with recorded("reshard_after_edit", unit.path):
                unit.reshard()

    def resume(self, units: Sequence[Unit]) -> None:
        for unit in units[0].filter_kept(list(units)) if units else ():
            if unit.versions is None:
                unit.versions = Versions(unit)
            unit.versions.resume()


class _Counts(NamedTuple):
    shards: list[object]
    params: list[object]


def _changed(before: list[object], now: list[object]) -> set[int]:
    if now == before:
        return set()
    return {position for position, pair in enumerate(zip(before, now)) if pair[0] != pair[1]}


class Versions:
    """What has been edited in one unit since it was all-gathered, by position in its weights."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._edited_shards: set[int] = set()
        self._edited_params: set[int] = set()
        self._written_back: set[int] = set()
        self._shard_counts = unit.count_shard_edits()
        self._between_passes: _Counts | None = None
        """None while FSDP is using the unit, and changes these counts itself."""
        self._may_have_gradients = True
        self._trainable: list[bool] = []
        """Whether each of FSDP2's weights required a gradient at the last look."""
        optimizers.ALL_VERSIONS.add(self)
        unit.announce_reshard()
        if unit.has_dtensors:
            self._trainable = [shard.requires_grad for shard in unit.sharded_params()]
            if unit in _refrozen:
                _refrozen[unit] = self._trainable
            data_attribute.follow_unsharded(unit)

    def pause(self) -> None:
        self._look_between_passes()
        if self._edited_params:
            self.write_back(is_final=False)
        self._between_passes = None

    def resume(self) -> None:
        unit = self._unit
        self._look_between_passes()
        self._between_passes = _Counts(unit.count_shard_edits_between_passes(), unit.count_edits())
        if torch.is_grad_enabled() or in_backward():
            self._may_have_gradients = True
        elif self._may_have_gradients:
            self._may_have_gradients = False
            optimizers.clear_shards_in_zero_grad(unit)

    def is_stale(self) -> bool:
        self._look()
        return bool(self._edited_shards)

    def _look(self) -> None:
        """Record what has changed since the counts were noted."""
        self._edited_shards |= _changed(self._shard_counts, self._unit.count_shard_edits())
        self._look_between_passes()

    def _look_between_passes(self) -> None:
        unit, noted = self._unit, self._between_passes
        if noted is None:
            return
        if not unit.is_prefetched():
            self._edited_shards |= _changed(noted.shards, unit.count_shard_edits_between_passes())
        if unit.is_unsharded_by_user:  # edits after unshard() are dropped
            return
        counts = unit.count_edits()
        self._edited_params |= _changed(noted.params, counts)
        noted.params[:] = counts
        if self._trainable:
            _share_requires_grad(unit, self._trainable)

    def end(self) -> None:
        optimizers.restore_zero_grad(self._unit)
        self.write_back()

    @torch.no_grad()
    def write_back(self, is_final: bool = True) -> None:
        """Write the edited parameters to their shards. Raise if an edit cannot be kept.

        Unless ``is_final``, such an edit is left for later, since the program may yet undo it.
        """
        self._look()
        if is_final and not self._edited_shards:
            # No counter may show that an edit was undone, as through ``.data`` of an FSDP1 view.
            self._edited_params |= self._written_back
        problems = {
            position: self._write_back(position) for position in sorted(self._edited_params)
        }
        lost = [position for position, problem in problems.items() if problem]
        self._edited_params = set() if is_final else set(lost)
        if not is_final:
            lost = [position for position in lost if problems[position] == _ASSIGNED_A_DTENSOR]
        if lost:
            info = next(each for each in self._unit.param_infos() if each.position == lost[0])
            raise RuntimeError(
                f"torch_overrides: the edit of {UNITS.path(info.module)}.{info.name} is lost. A "
                f"forward had left that weight unsharded, and {problems[lost[0]]}. {REMEDY}"
            )

    def _write_back(self, position: int) -> str | None:
        """Return why the edit of this weight cannot be kept, or keep it and return None."""
        weight = self._unit.weights[position]
        if weight.was_converted():
            return None  # as for resizing an embedding, which is left to torch
        if not weight.take_assignment():
            return _ASSIGNED_A_DTENSOR
        edited, shard = weight.local_shard_in_unsharded(), weight.local_shard()
        if edited is None:
            return "in another layout than its shard's"
        if position in self._edited_shards:
            return "its shard was edited too"
        if edited.dtype != shard.dtype:
            is_unchanged = torch.allclose(shard.to(edited), edited, rtol=0, atol=0, equal_nan=True)
            return None if is_unchanged else f"in {edited.dtype}, which would round the edit"
        with torch.inference_mode(shard.is_inference()):
            shard.copy_(edited)
        self._written_back.add(position)
        log_once(_WRITTEN_BACK)
        return None


def _share_requires_grad(unit: Unit, trainable: list[bool]) -> None:
    """Freezing either a shard or its unsharded parameter freezes both. Update ``trainable``."""
    for position, (shard, param) in enumerate(zip(unit.sharded_params(), unit.unsharded_params())):
        if param is not None and shard.requires_grad != param.requires_grad:
            shard.requires_grad = param.requires_grad = not trainable[position]
            _refrozen[unit] = trainable
        trainable[position] = shard.requires_grad
