"""Pause the watches for each pass, and reshard the kept units that edits have made stale."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch._subclasses.fake_tensor import FakeTensor

from ...core.meeting import meet
from ...core.passes import Watcher
from ...core.tensors import local
from ...core.tracing import recorded
from ...core.unit import Unit
from .unit_watch import Watch

_IF_UNSEEN = (
    " If every rank did make the call, make the edit on every rank too, also on one whose shard "
    "is empty."
)


class StaleWeights(Watcher):
    """Starts, pauses and resumes each unit's ``Watch``. core/passes.py calls it around a pass."""

    def __init__(self, on_first_watch: Callable[[], None]) -> None:
        self._on_first_watch = functools.cache(on_first_watch)

    def pause(self, units: Sequence[Unit]) -> None:
        for unit in units:
            if unit.unsharded.watch is not None and unit.unsharded.watch.is_on:
                unit.unsharded.watch.pause()

    def resume(self, units: Sequence[Unit]) -> None:
        kept = set(_kept(units))
        with torch._C.DisableTorchFunctionSubclass():
            for unit in units:
                if unit.unsharded.watch is None and unit in kept and not _is_fake(unit):
                    self._on_first_watch()
                    unit.unsharded.watch = Watch(unit)
                if unit.unsharded.watch is not None:
                    unit.unsharded.watch.resume(is_kept=unit in kept)

    def refresh(self, units: Sequence[Unit], purpose: str) -> None:
        """If any kept unit is stale, meet and reshard them, so that FSDP all-gathers the edits."""
        watched = [unit for unit in units if unit.unsharded.watch is not None]
        kept = _kept([unit for unit in watched if unit.unsharded.watch.shard_edits is not None])
        with torch._C.DisableTorchFunctionSubclass():
            for unit in set(watched).difference(kept):
                unit.unsharded.watch.before_unshard()
            if not any(_catch_up_with_edits(unit.unsharded.watch) for unit in kept):
                return
        data_parallels = [
            data_parallel for unit in kept for data_parallel in unit.params.data_parallel()
        ]
        caller = f"After an edit of the weights, {purpose.format(units[0].path)}"
        process_groups = [data_parallel.process_groups[0] for data_parallel in data_parallels]
        meeting_key = f"edited/{kept[0].meeting_key}"
        meet(
            process_groups,
            data_parallels[0].device,
            meeting_key,
            caller,
            "stale_weights",
            advice=_IF_UNSEEN,
        )
        # Reshard every kept unit, not only the stale ones: where values had to be compared, the
        # ranks may have found different units stale.
        for unit in kept:
            with recorded("reshard_after_edit", unit.path):
                unit.unsharded.watch.before_unshard()
                unit.unsharded.reshard()


def _kept(units: Sequence[Unit]) -> list[Unit]:
    """Return the kept units, asking one unit of each API about all units of that API."""
    kinds = {type(unit): unit for unit in units}
    return [
        unit
        for kind, any_unit in kinds.items()
        for unit in any_unit.unsharded.filter_kept(
            [other for other in units if type(other) is kind]
        )
    ]


def _is_fake(unit: Unit) -> bool:
    """A memory estimate under FakeTensorMode has no values that could go stale."""
    return isinstance(local(unit.params.sharded()[0]), FakeTensor)


def _catch_up_with_edits(watch: Watch) -> bool:
    """Catch up with edits that no torch function showed, and return whether the unit is stale."""
    edits = watch.shard_edits
    assert edits is not None
    if edits.has_known_edit():
        return True
    if edits.may_be_unseen:
        watch.write_back()
        if watch.unsharded_differs_from_shards():
            return True
        edits.follow_aliases()
    return False
