"""Notice that a kept unit's shards were edited, without reading them."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from ...core.tensors import is_dtensor, local, version_of
from ...core.unit import Unit
from ...core.unit.weights import CAN_COUNT_SHARING, ShardedWeight
from .observers import WatchedTensors, watch
from .operation import Observer, Operation, unwatch


class ShardEdits:
    """Tells whether a kept unit's shards were edited. Lasts until the unit is resharded.

    Version counters show most edits. They miss foreach operations on DTensors, so DTensor shards
    are watched. And each alias from ``.data`` has a counter of its own, so it is *followed*: its
    counter is checked along with the shards'.
    """

    def __init__(self, unit: Unit, may_be_aliased: bool) -> None:
        self._unit, self.edit_was_seen = unit, False
        parameters = unit.params.sharded()
        dtensors = [
            (shard, _DTensorShard(self, weight))
            for shard, weight in zip(parameters, unit.params.weights)
            if unit.params.are_dtensors
        ]
        self._dtensors = WatchedTensors(dtensors)
        counted = [*parameters, *(shard._local_tensor for shard, _ in dtensors)]  # type: ignore[attr-defined]
        self._counted = [tensor for tensor in counted if not tensor.is_inference()]
        self._versions = [tensor._version for tensor in self._counted]
        self._followed: list[tuple[torch.Tensor, int]] = []
        self._plain_shards = [] if dtensors else parameters
        self._storages: list[int] = []
        self._has_no_counters = len(self._counted) < len(counted)
        self.may_be_unseen = False
        """Whether an alias may have been written to in a way that changes no version counter."""
        self.follow_aliases(may_be_aliased)

    def switch_on(self) -> None:
        # The DTensors stay watched through a forward, which does not touch a kept unit's shards.
        if not self._dtensors.are_on():
            self._dtensors.switch_on()
        self._storages = self._current_storages() if self._plain_shards else []

    def switch_off(self) -> None:
        if self._storages and self._storages != self._current_storages():
            # A new storage means `p.data = new`. That is an edit, unless FSDP1 made the assignment
            # itself because another unit prefetched this one.
            self.edit_was_seen |= self._unit.params.point_at_shards()
        self._storages = []

    def close(self) -> None:
        self._dtensors.switch_off()
        self.stop_following()

    def _current_storages(self) -> list[int]:
        return [shard.untyped_storage()._cdata for shard in self._plain_shards]

    def has_known_edit(self) -> bool:
        """Whether there was an edit that all ranks have seen."""
        return (
            self.edit_was_seen
            or self._versions != [tensor._version for tensor in self._counted]
            or any(alias._version != version for alias, version in self._followed)
        )

    def ignore_version_change(self, parameter: torch.Tensor, version_before: int) -> None:
        """Do not count the rise in version since ``version_before`` as an edit of the shard."""
        if len(self._counted) == 1 and self._counted[0] is parameter:
            self._versions[0] += parameter._version - version_before

    def follow(self, alias: torch.Tensor, weight: ShardedWeight) -> None:
        """Count edits through ``alias`` as edits of the weight's shard."""
        self.may_be_unseen = True
        if alias.is_inference():
            return
        if is_dtensor(alias):
            counted = [alias, local(alias)]
            self._followed += [(tensor, version_of(tensor)) for tensor in counted]
            watch(alias, _DTensorShard(self, weight))
            return
        with torch.inference_mode(False):
            # Share the alias's version counter, without holding on to its memory.
            counter = alias.detach()
            counter.data = counter.new_empty(0)
        self._followed.append((counter, counter._version))

    def follow_aliases(self, may_be_aliased: bool = True) -> None:
        """Start afresh with the aliases that are still alive."""
        self.stop_following()
        is_aliased = may_be_aliased and self._unit.params.are_aliased()
        for weight in self._unit.params.weights:
            if not weight.data_aliases:
                continue
            for alias in [reference() for reference in weight.data_aliases]:
                # An empty shard has no memory by which are_aliased() could find its alias.
                if alias is not None and (
                    is_aliased or alias.numel() == 0 or not CAN_COUNT_SHARING
                ):
                    self.follow(alias, weight)
        self.may_be_unseen = is_aliased or self._has_no_counters

    def stop_following(self) -> None:
        while self._followed:
            unwatch(self._followed.pop()[0])


def note_alias(weight: ShardedWeight, alias: torch.Tensor) -> None:
    weight.data_aliases = [ref for ref in weight.data_aliases if ref() is not None]
    weight.data_aliases.append(weakref.ref(alias))


class _DTensorShard(Observer):
    """Observes a DTensor shard, or an alias of one, and reports writes to ``ShardEdits``."""

    def __init__(self, edits: ShardEdits, weight: ShardedWeight) -> None:
        self._edits, self._weight = weakref.ref(edits), weakref.ref(weight)

    def notice(self, operation: Operation, tensor: torch.Tensor, result: Any) -> None:
        edits, weight = self._edits(), self._weight()
        if edits is None or weight is None:
            return
        is_shard = tensor is weight.parameter
        if operation.name == "detach" or (operation.name == "data" and not is_shard):
            note_alias(weight, result)
            edits.follow(result, weight)
        elif operation.name in ("requires_grad_", "requires_grad=") and is_shard:
            weight.unit.unsharded.watch.follow_requires_grad(weight)
        elif operation.name != "data=" and not edits.edit_was_seen:
            # An assignment to `.data` is reported by data_attribute.assign_to_shard instead.
            edits.edit_was_seen = any(tensor is written for written in operation.written)
