"""Make every edit of a weight count, although a forward has left a gathered copy of it.

When a pass leaves a unit gathered, its shards and their places in the copy are fingerprinted.
Before the next use, an edited copy is written back to the shard, and an edited shard has the unit
gathered again.

An edit through ``.data``, or a foreach operation on DTensors, shows only on the ranks whose shards
it changes. So before a pass that will probably gather anyway, the ranks agree on whether any saw
one. They do so on the store, and a rank that saw none waits only briefly, because the guess may be
wrong and no other rank may be coming.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..core.compile import is_compiling, traced
from ..core.fingerprint import Fingerprint
from ..core.meeting import attend, meet, timeout_for
from ..core.passes import WATCHERS, reference_to_graph
from ..core.registry import UNITS
from ..core.tensors import expects_backward, in_backward
from ..core.unit import Unit
from ..patching.patcher import Function, Patcher

_GRACE_SECONDS = 2.0
_IF_UNSEEN = (
    " If every rank did make the call: a rank whose shards are empty or unchanged cannot see an "
    "edit through .data or torch._foreach_*. Edit each parameter itself, under torch.no_grad()."
)
_shard_of: Any = WeakIdKeyDictionary()
"""For each gathered parameter that a user may have got hold of."""


class _Stamp:
    """What a unit's weights were when a pass left them gathered."""

    def __init__(self, unit: Unit) -> None:
        self.graphs: list[weakref.ref[Any]] = []
        """Those of the passes that may yet get a backward."""
        self.was_stepped = False
        self._marks = unit.edit_marks()
        self._holds_tensors = unit.call_before_freeing(_before_freeing)
        shards, in_copies = _tensors(unit)
        self._shards, self._copies = Fingerprint(shards), Fingerprint(in_copies)
        if not self._holds_tensors:  # or we would pin shards that a library moves off the device
            self._shards.let_go()
            self._copies.let_go()

    def awaits_backward(self) -> bool:
        return any(graph() is not None for graph in self.graphs)

    def is_stale(self, unit: Unit) -> bool:
        """Write edits of the copy back, and return whether the shards have been edited."""
        shards, in_copies = (None, None) if self._holds_tensors else _tensors(unit)
        edited_shards, edited_copies = self._shards.changed(shards), self._copies.changed(in_copies)
        is_stale = bool(edited_shards) or self.was_stepped or unit.edit_marks() != self._marks
        if edited_copies:
            _write_back(unit, edited_copies, edited_shards)
            renewed = unit.tree.kept[unit] = _Stamp(unit)
            renewed.graphs, renewed.was_stepped = self.graphs, is_stale
        return is_stale


def _tensors(unit: Unit) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    kept = unit.kept_copies()
    return [each.shard for each in kept], [
        each.in_copy for each in kept if each.in_copy is not None
    ]


@torch.no_grad()
def _write_back(unit: Unit, edited_copies: set[int], edited_shards: set[int]) -> None:
    editable = [
        (at, each) for at, each in enumerate(unit.kept_copies()) if each.in_copy is not None
    ]
    for at, (shard, in_copy) in (editable[index] for index in sorted(edited_copies)):
        if at in edited_shards:
            warnings.warn(
                f"torch_overrides: a weight of {unit.path} was edited both as a module's attribute "
                "and as a shard, with no forward in between. Their order is unknown, so the first "
                "kind is dropped. Make both edits through parameters().",
                stacklevel=1,
            )
            continue
        edited = in_copy.to(shard.device)  # type: ignore[union-attr]
        # Only where it differs, because the copy may have less precision than the shard.
        shard.copy_(torch.where(edited != shard.to(edited.dtype), edited.to(shard.dtype), shard))


def _before_freeing(unit: Unit) -> None:
    is_between_passes = not in_backward() and unit.tree.forward is None and not unit.is_watched
    if is_between_passes and (stamp := unit.tree.kept.get(unit)) is not None:
        stamp.is_stale(unit)
    unit.tree.kept.pop(unit, None)


class _Freshness:
    def __init__(self, patcher: Patcher) -> None:
        self._patcher = patcher
        self._has_freed: weakref.WeakKeyDictionary[Unit, bool] = weakref.WeakKeyDictionary()
        """By entry unit, for its last forward. If so, the next will have to gather."""
        self._called_alone: weakref.WeakSet[Unit] = weakref.WeakSet()
        """The units for whose last call no other rank came, so that the next need not wait."""
        self._unseen_steps: weakref.WeakValueDictionary[int, _Stamp] | None = None

    def before_forward(self, entry: Unit) -> None:
        if kept := _kept_among(entry.subtree() if entry.tree.kept else []):
            gathers = self._has_freed.get(entry)
            if gathers is None:
                gathers = _will_gather(entry.subtree())
            _refresh(kept, gathers or entry.must_gather(), "a forward of {}", entry)

    def after_forward(self, entry: Unit, output: Any, has_freed: bool) -> None:
        self._has_freed[entry] = has_freed
        self._called_alone.discard(entry)
        self._stamp(entry.keeping_copies(entry.subtree()), entry.subtree(), output)

    def before_call(self, units: list[Unit]) -> None:
        if kept := _kept_among(units):
            gathers = units[0] not in self._called_alone and _will_gather(units)
            if not _refresh(kept, gathers, "a call in {}", units[0]):
                self._called_alone.add(units[0])

    def after_call(self, units: list[Unit], output: Any) -> None:
        idle = [unit for unit in units if unit.is_idle() and unit.keeping_copies([unit])]
        self._stamp(idle, units, output)

    def before_reading(self, units: list[Unit], purpose: str) -> None:
        if kept := _kept_among(units):
            _refresh(kept, any(unit.must_gather() for unit in units), purpose + " of {}", units[0])

    def after_reading(self, unit: Unit) -> None:
        old = unit.tree.kept.pop(unit, None)
        if old is not None and unit.keeping_copies([unit]):
            self._new_stamp(unit).graphs = old.graphs
        _shard_of.update(unit.gathered_parameters())

    def _stamp(self, keeping: list[Unit], ran: list[Unit], output: Any) -> None:
        if not keeping:
            return
        show_shards = functools.partial(_show_shards, list(map(weakref.ref, keeping)))
        graph = reference_to_graph(output, show_shards)
        may_hide_a_graph = expects_backward(output) and any(
            param.requires_grad for unit in ran for param in unit.parameters()
        )
        for unit in keeping:
            stamp = unit.tree.kept.get(unit) or self._new_stamp(unit)
            stamp.graphs = [each for each in (*stamp.graphs, graph) if each and each() is not None]
            if not stamp.graphs and not may_hide_a_graph:
                unit.show_shards()

    def _new_stamp(self, unit: Unit) -> _Stamp:
        stamp = unit.tree.kept[unit] = _Stamp(unit)
        pairs = unit.gathered_parameters()
        if pairs and pairs[-1][0] not in _shard_of:
            _shard_of.update(pairs)
        if unit.may_miss_a_step():
            if self._unseen_steps is None:
                self._unseen_steps = weakref.WeakValueDictionary()
                self._patcher.on_revert(register_optimizer_step_post_hook(self._after_step).remove)
            self._unseen_steps.update(dict.fromkeys(map(id, unit.parameters()), stamp))
        return stamp

    @traced
    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """A rank whose piece of the stepped weights is empty shows no edit, so all assume one."""
        if not is_compiling() and self._unseen_steps:
            for param in (param for group in optimizer.param_groups for param in group["params"]):
                if param.requires_grad and (stamp := self._unseen_steps.get(id(param))):
                    stamp.was_stepped = True


def _kept_among(units: list[Unit]) -> list[Unit]:
    kept = []
    for unit in (unit for unit in units if unit in unit.tree.kept):
        if unit.keeping_copies([unit]):
            kept.append(unit)
        elif not unit.is_gathered_on_request:
            del unit.tree.kept[unit]
    return kept


def _will_gather(units: list[Unit]) -> bool:
    """The first unit runs for certain. Of the others, one that keeps its weights may not."""
    return units[0].must_gather() or any(
        unit.frees_after_forward() and unit.must_gather() for unit in units
    )


def _show_shards(units: list[weakref.ref[Unit]], _graph: object) -> None:
    """The forward's output is gone, so no backward will come."""
    for unit in filter(None, (each() for each in units)):
        is_between_passes = unit.tree.forward is None and unit.is_idle() and not unit.is_watched
        stamp = unit.tree.kept.get(unit) if is_between_passes and not in_backward() else None
        if stamp is not None and not stamp.awaits_backward() and unit.keeping_copies([unit]):
            unit.show_shards()


def _refresh(kept: list[Unit], gathers: bool, purpose: str, first: Unit) -> bool:
    """Free ``kept`` if any is stale. Returns False if this rank waited for the others in vain."""
    for unit in kept:
        unit.show_copies()
    # While a backward is due, this is a second forward of one training step, which must not wait.
    agrees = gathers and not all(unit.tree.kept[unit].awaits_backward() for unit in kept)
    stale = [unit for unit in kept if unit.tree.kept[unit].is_stale(unit)]
    is_stale, all_came = bool(stale), True
    layouts = [layout for unit in kept for layout in unit.layouts()] if agrees or is_stale else []
    for group in dict.fromkeys(layout.groups[0] for layout in layouts):
        topic, device = f"edited/{kept[0].path}", layouts[0].device
        timeout = timeout_for(group, device)
        if is_stale:
            caller = f"After an edit of the weights, {purpose.format(first.path)}"
            meet([group], device, topic, caller, "stale_weights", flag=True, advice=_IF_UNSEEN)
        else:
            missing, _, is_stale = attend(group, topic, min(timeout, _GRACE_SECONDS), need=None)
            all_came &= not missing
    for unit in kept if is_stale else ():
        unit.tree.kept.pop(unit, None)
        unit.release()
    return all_came


def install(patcher: Patcher) -> None:
    patcher.wrap(
        torch.optim.Optimizer,
        "add_param_group",
        _optimize_the_shards,
        takes=["self", "param_group"],
    )
    WATCHERS.append(_Freshness(patcher))
    patcher.on_revert(WATCHERS.pop)
    patcher.on_revert(_forget_stamps)


def _forget_stamps() -> None:
    for unit in UNITS.all():
        if unit.tree.kept.pop(unit, None) is not None:
            unit.show_copies()


def _optimize_the_shards(original: Function) -> Function:
    """FSDP2's gathered copy, such as ``head.weight`` after a forward, never gets a gradient."""

    def add_param_group(self: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
        original(self, param_group)
        *others, added = self.param_groups
        if (
            not is_compiling()
            and _shard_of
            and any(param in _shard_of for param in added["params"])
        ):
            held = {id(param) for each in others for param in each["params"]}
            added["params"][:] = [_shard_of.get(param, param) for param in added["params"]]
            is_new = [id(param) not in held for param in added["params"]]
            for key in {"params", "param_names"} & added.keys():
                added[key][:] = [each for each, keep in zip(added[key], is_new) if keep]

    return add_param_group
