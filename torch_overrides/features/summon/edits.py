"""Carry what was edited inside a summon to the shards, also if only one rank edited it.

A rank cannot tell from its own shard whether it changed another rank's rows, and keeping a second
whole model to compare with would double the memory. So each unit is gathered once more.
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
    """Of one unit. Make this before its weights are shown."""

    def __init__(self, weights: PlainWeights) -> None:
        self.unit, self.weights = weights.unit, weights
        self._pieces = [weight.local_shard().clone() for weight in self.unit.params.weights]
        self._was_trainable = [param.requires_grad for param in weights.params]

    def problem(self, uses: Counter[int]) -> str | None:
        """Say why the edits cannot be kept. ``uses`` counts the weights that each parameter is."""
        for place in self.unit.params.infos():
            at = place.position
            weight, param = self.unit.params.weights[at], self.weights.params[at]
            if param is None or param.shape != weight.shape or param.is_meta:
                what = "was removed or resized. Do that before sharding"
            elif uses[id(param)] > 1:
                what = "was tied to another weight. Do that before sharding"
            elif _differ(weight.local_shard(), self._pieces[at]):
                what = "was changed through its shard, as by an optimizer. Do that outside"
            elif param.requires_grad != self._was_trainable[at] and weight.shard is None:
                what = "was frozen or unfrozen, but is in a flat parameter. Pass use_orig_params"
            else:
                continue
            return f"{UNITS.path(place.module)}.{place.name} {what}"
        return None

    def keep(self, ranks: DataParallel) -> None:
        unit, params = self.unit, self.weights.params
        if not params:
            return
        with recorded("all_gather_to_find_edits", unit.path):
            values = unit.full_params.all_gather()
        edited = [_differ(value, param) for value, param in zip(values, params)]
        for at, param in enumerate(params):
            if edited[at]:
                values[at].copy_(param)
        for group in ranks.process_groups:
            edited = _share(values, edited, group, ranks.device)
        is_frozen_anew = [each.requires_grad for each in params] != self._was_trainable
        if not (any(edited) or is_frozen_anew):
            return
        pause_watching([unit])
        if any(edited):
            unit.unsharded.reshard()  # a copy that a forward has kept is out of date
        for at, weight in enumerate(unit.params.weights):
            if edited[at]:
                weight.load(values[at])
            if params[at].requires_grad != self._was_trainable[at]:
                weight.parameter.requires_grad_(params[at].requires_grad)
        resume_watching([unit])


def keep_edits(edits: list[Edits], ranks: DataParallel, caller: str) -> None:
    """Every rank must call this."""
    with torch.inference_mode(False), torch.no_grad():
        uses = Counter(id(param) for each in edits for param in each.weights.params)
        problem = next(filter(None, (each.problem(uses) for each in edits)), None)
        dropped = f"torch_overrides: no edit inside {caller} was kept, because "
        raise_together(problem and f"{dropped}{problem}.", ranks)
        for each in edits:
            each.keep(ranks)


def _differ(before: torch.Tensor, after: torch.Tensor) -> bool:
    """Moving a weight to the CPU, or casting it for an export, is no edit."""
    return not before.to(after).isclose(after, 0, 0, equal_nan=True).all()


def _share(
    values: list[torch.Tensor], edited: list[bool], group: dist.ProcessGroup, device: torch.device
) -> list[bool]:
    """Give each edited value to the whole group, from the first rank that edited it."""
    nobody = group.size()
    editors = torch.tensor([group.rank() if each else nobody for each in edited], device=device)
    dist.all_reduce(editors, dist.ReduceOp.MIN, group=group)
    first_editors = editors.tolist()
    for at, editor in enumerate(first_editors):
        if editor != nobody:
            values[at] = values[at].contiguous()
            as_bytes = values[at].view(-1).view(torch.uint8)  # no backend takes every dtype
            dist.broadcast(as_bytes, dist.get_global_rank(group, editor), group=group)
    return [editor != nobody for editor in first_editors]
