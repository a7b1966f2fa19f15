"""Carry what was edited inside a summon to the shards, also if only one rank edited it.

A rank cannot tell from its own shard whether it changed another rank's rows, and keeping a second
full model to compare with would double the memory. So each unit is all-gathered once more.
"""

from __future__ import annotations

from collections import Counter

import torch
import torch.distributed as dist

from ...core.passes import pause_watching, resume_watching
from ...core.ranks import raise_together
from ...core.registry import UNITS
from ...core.tracing import recorded
from ...core.unit.params import DataParallel
from .plain import PlainWeights


class Edits:
    """Finds and keeps the edits of one unit. Make it before the plain weights go on the modules."""

    def __init__(self, weights: PlainWeights) -> None:
        self.unit, self.weights = weights.unit, weights
        self._shards_before = [weight.local_shard().clone() for weight in self.unit.params.weights]
        self._was_trainable = [param.requires_grad for param in weights.params]

    def problem(self, uses: Counter[int]) -> str | None:
        """Return why the edits cannot be kept, or None if they can.

        ``uses`` counts, by the id of each plain parameter, the weights that it now stands for.
        """
        for info in self.unit.params.infos():
            position = info.position
            weight, param = self.unit.params.weights[position], self.weights.params[position]
            if param is None or param.shape != weight.shape or param.is_meta:
                what = "was removed or resized. Do that before sharding"
            elif uses[id(param)] > 1:
                what = "was tied to another weight. Do that before sharding"
            elif _differ(weight.local_shard(), self._shards_before[position]):
                what = "was changed through its shard, as by an optimizer. Do that outside"
            elif param.requires_grad != self._was_trainable[position] and weight.shard is None:
                what = "was frozen or unfrozen, but is in a flat parameter. Pass use_orig_params"
            else:
                continue
            return f"{UNITS.path(info.module)}.{info.name} {what}"
        return None

    def keep(self, data_parallel: DataParallel) -> None:
        """Write what any rank edited to this rank's local shards. Every rank must call this."""
        unit, params = self.unit, self.weights.params
        if not params:
            return
        with recorded("all_gather_to_find_edits", unit.path):
            values = unit.full_params.all_gather()
        edited = [_differ(value, param) for value, param in zip(values, params)]
        for position, param in enumerate(params):
            if edited[position]:
                values[position].copy_(param)
        for process_group in data_parallel.process_groups:
            edited = _broadcast_edited(values, edited, process_group, data_parallel.device)
        has_requires_grad_changed = [param.requires_grad for param in params] != self._was_trainable
        if not (any(edited) or has_requires_grad_changed):
            return
        pause_watching([unit])
        if any(edited):
            unit.unsharded.reshard()  # a kept unit's unsharded parameters are out of date
        for position, weight in enumerate(unit.params.weights):
            if edited[position]:
                weight.load(values[position])
            if params[position].requires_grad != self._was_trainable[position]:
                weight.parameter.requires_grad_(params[position].requires_grad)
        resume_watching([unit])


def keep_edits(edits: list[Edits], data_parallel: DataParallel, caller: str) -> None:
    """Keep the edits of all units, or keep none and raise. Every rank must call this."""
    with torch.inference_mode(False), torch.no_grad():
        uses = Counter(id(param) for unit_edits in edits for param in unit_edits.weights.params)
        problem = next(filter(None, (unit_edits.problem(uses) for unit_edits in edits)), None)
        dropped = f"torch_overrides: no edit inside {caller} was kept, because "
        raise_together(problem and f"{dropped}{problem}.", data_parallel)
        for unit_edits in edits:
            unit_edits.keep(data_parallel)


def _differ(before: torch.Tensor, after: torch.Tensor) -> bool:
    """Compare values only: moving a weight to the CPU, or casting it for an export, is no edit."""
    return not before.to(after).isclose(after, 0, 0, equal_nan=True).all()


def _broadcast_edited(
    values: list[torch.Tensor],
    edited: list[bool],
    process_group: dist.ProcessGroup,
    device: torch.device,
) -> list[bool]:
    """Broadcast each edited value from the first rank that edited it.

    Return, for each value, whether any rank of the process group edited it.
    """
    nobody = process_group.size()  # higher than every rank, so that MIN prefers any editor
    editors = torch.tensor(
        [process_group.rank() if is_edited else nobody for is_edited in edited], device=device
    )
    dist.all_reduce(editors, dist.ReduceOp.MIN, group=process_group)
    first_editors = editors.tolist()
    for position, editor in enumerate(first_editors):
        if editor != nobody:
            values[position] = values[position].contiguous()
            as_bytes = values[position].view(-1).view(torch.uint8)  # no backend takes every dtype
            dist.broadcast(
                as_bytes, dist.get_global_rank(process_group, editor), group=process_group
            )
    return [editor != nobody for editor in first_editors]
