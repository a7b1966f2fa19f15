"""Carry edits of one weight's gathered copy over to its shard."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from ...core.unit.weights import ShardedWeight


class WriteBack:
    """Lasts as long as the unit; ``reset`` starts it afresh for the next copy."""

    def __init__(self, weight: ShardedWeight) -> None:
        self.weight = weight
        self.aliases: list[weakref.ref[Any]] = []
        """What shares the copy's memory, and may outlive an assignment to ``copy.data``."""
        self.is_outdated = False
        """Whether an operation on the copy went to the shard instead."""
        self.was_edited = False
        self._seen: torch.Tensor | None = None
        """The copy's piece as it was last written back, while it may change."""
        self._before_edits: torch.Tensor | None = None
        """The piece before the first edit, if the copy has less precision."""

    def add_alias(self, alias: Any) -> None:
        self.aliases = [each for each in self.aliases if each() is not None]
        self.aliases.append(weakref.ref(alias))

    def expect_edit(self) -> None:
        if self._seen is None and (in_copy := self.weight.local_shard_in_unsharded()) is not None:
            self._seen = in_copy.clone()

    def compare_with_shard(self) -> None:
        """Have ``write_back`` take each difference from the shard for an edit of the copy."""
        if self._seen is None and (in_copy := self.weight.local_shard_in_unsharded()) is not None:
            self._seen, self.was_edited = self.weight.local_shard().to(in_copy, copy=True), True

    @property
    def expects_edit(self) -> bool:
        return self._seen is not None

    @torch.no_grad()
    def write_back(self, exact: torch.Tensor | None = None) -> None:
        """Write what has changed since ``expect_edit``, or ``exact``, which has more precision."""
        seen, self._seen = self._seen, None
        in_copy, piece = self.weight.local_shard_in_unsharded(), self.weight.local_shard()
        if seen is None or in_copy is None:
            return
        if exact is None:
            edited = in_copy.to(piece.device)
            exact = torch.where(edited != seen.to(piece.device), edited.to(piece.dtype), piece)
        if seen.dtype != piece.dtype:
            # A weight that is zeroed and then restored gets its last digits back too.
            before = self._before_edits = (
                piece.clone() if self._before_edits is None else self._before_edits
            )
            exact = torch.where(exact == before.to(seen.dtype), before, exact)
        with torch.inference_mode(piece.is_inference()):
            piece.copy_(exact)
        if any(each() is not None for each in self.aliases):
            self.expect_edit()  # a collective or NumPy may write through one, unseen

    def reset(self) -> None:
        self.aliases = []
        if self.expects_edit:
            self.write_back()
        if self.was_edited:
            self.weight.reattach_unsharded()
        self.is_outdated = self.was_edited = False
        self._before_edits = None
