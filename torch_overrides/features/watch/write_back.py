"""Carry edits of one weight's unsharded parameter over to its local shard."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from ...core.unit.weights import ShardedWeight


class WriteBack:
    """Takes a snapshot before an edit, and afterwards writes what changed to the local shard.

    It lasts as long as the unit; ``reset`` starts it afresh for the next all-gather.
    """

    def __init__(self, weight: ShardedWeight) -> None:
        self.weight = weight
        self.aliases: list[weakref.ref[Any]] = []
        """What shares the unsharded parameter's memory, and may outlive a new ``.data``."""
        self.is_outdated = False
        """Whether an edit of the unsharded parameter went to the shard instead."""
        self.was_edited = False
        self._snapshot: torch.Tensor | None = None
        """This rank's elements of the unsharded parameter as last written back, for as long as an
        edit is expected."""
        self._before_edits: torch.Tensor | None = None
        """The local shard before the first edit, if the unsharded parameter has less precision."""

    def add_alias(self, alias: object) -> None:
        self.aliases = [ref for ref in self.aliases if ref() is not None]
        self.aliases.append(weakref.ref(alias))

    def expect_edit(self) -> None:
        if (
            self._snapshot is None
            and (in_unsharded := self.weight.local_shard_in_unsharded()) is not None
        ):
            self._snapshot = in_unsharded.clone()

    def compare_with_shard(self) -> None:
        """Have ``write_back`` treat each difference from the local shard as an edit."""
        if (
            self._snapshot is None
            and (in_unsharded := self.weight.local_shard_in_unsharded()) is not None
        ):
            self._snapshot = self.weight.local_shard().to(in_unsharded, copy=True)
            self.was_edited = True

    @property
    def expects_edit(self) -> bool:
        return self._snapshot is not None

    @torch.no_grad()
    def write_back(self, exact: torch.Tensor | None = None) -> None:
        """Write what has changed since ``expect_edit``, or ``exact``, which has more precision."""
        snapshot, self._snapshot = self._snapshot, None
        in_unsharded = self.weight.local_shard_in_unsharded()
        local_shard = self.weight.local_shard()
        if snapshot is None or in_unsharded is None:
            return
        if exact is None:
            edited = in_unsharded.to(local_shard.device)
            exact = torch.where(
                edited != snapshot.to(local_shard.device), edited.to(local_shard.dtype), local_shard
            )
        if snapshot.dtype != local_shard.dtype:
            # A weight that is zeroed and then restored gets its last digits back too.
            if self._before_edits is None:
                self._before_edits = local_shard.clone()
            before = self._before_edits
            exact = torch.where(exact == before.to(snapshot.dtype), before, exact)
        with torch.inference_mode(local_shard.is_inference()):
            local_shard.copy_(exact)
        if any(ref() is not None for ref in self.aliases):
            self.expect_edit()  # a collective or NumPy may write through an alias, unseen

    def reset(self) -> None:
        self.aliases = []
        if self.expects_edit:
            self.write_back()
        if self.was_edited:
            self.weight.reattach_unsharded()
        self.is_outdated = self.was_edited = False
        self._before_edits = None
