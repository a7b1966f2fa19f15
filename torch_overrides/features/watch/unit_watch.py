"""All that is watched of one unit. See [Note: Watching a kept unit]."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

import torch

from ...core.tensors import version_of
from ...core.tracing import log_once
from ...core.unit import Unit
from ...core.unit.weights import ShardedWeight
from .copies import Copy
from .observers import WatchedTensors
from .operation import Operation
from .shards import ShardEdits
from .write_back import WriteBack

WATCHES: weakref.WeakSet[Watch] = weakref.WeakSet()
"""Empty in a process that has never kept a unit, which then pays for nothing."""


class Watch:
    """Is ``unit.unsharded.watch`` from the first time that a pass leaves the unit gathered."""

    def __init__(self, unit: Unit) -> None:
        self.unit, self.is_on = unit, False
        self.shard_edits: ShardEdits | None = None
        """None while the unit is not kept."""
        self._write_backs = [WriteBack(weight) for weight in unit.params.weights]
        self._observers = [Copy(self, each) for each in self._write_backs]
        self._touched: dict[WriteBack, None] = {}
        self._copy_versions = [0] * len(self._observers)
        """Those of the copies before the pass that gathered them."""
        self._was_aliased = True
        """Asked before the gather too, because gloo holds on to its input for a moment after."""
        self._copies: list[torch.Tensor | None] = []
        self._counted: list[tuple[torch.Tensor, WriteBack]] = []
        self._versions_when_shown: list[int] = []
        self._watched_copies = WatchedTensors()
        WATCHES.add(self)

    def resume(self, is_kept: bool) -> None:
        """Call when a pass, or a summon, is done with the unit."""
        if self.is_on:
            self.pause()
        if not is_kept:
            self.end()
        elif self.shard_edits is None:
            self.shard_edits = ShardEdits(self.unit, self._was_aliased)
        self._was_aliased = True
        copies = [] if self.unit.unsharded.is_on_request else self.unit.unsharded.params()
        if list(map(id, copies)) != list(map(id, self._copies)):
            if copies and is_kept:
                self._watched_copies.switch_on()  # FSDP1's earlier views are still good
            pairs = [pair for pair in zip(copies, self._observers) if pair[0] is not None]
            self._copies, self._watched_copies = copies, WatchedTensors(pairs)  # type: ignore[arg-type]
            self._counted = [
                (copy, write_back)
                for copy, write_back in zip(copies, self._write_backs)
                # FSDP1's views share one counter with their flat parameter.
                if self.unit.params.are_dtensors and copy is not None and not copy.is_inference()
            ]
        if self.shard_edits is not None:
            self.unit.unsharded.call_before_reshard(self._before_freeing)
            self.shard_edits.switch_on()
        self._versions_when_shown = self._shown_versions() if is_kept else []
        self._watched_copies.switch_on()
        self.is_on = True

    def pause(self) -> None:
        """Call before FSDP uses the unit."""
        self.is_on = False
        self._watched_copies.switch_off()
        if self.shard_edits is not None:
            self.shard_edits.switch_off()
        self._find_unseen_edits()
        self.write_back()

    def _before_freeing(self) -> None:
        if self.is_on and any(each.was_edited and not each.is_outdated for each in self._touched):
            log_once(
                "a gathered weight was edited and then resharded. Stock torch drops such an edit; "
                "here each rank's shard keeps its part of it. For an edit that is to be dropped, "
                "call unshard() before making it."
            )
        self.end()

    def end(self) -> None:
        """Call before the copies are freed. They then stand for their shards."""
        with torch._C.DisableTorchFunctionSubclass():
            self._find_unseen_edits()
        edits, self.shard_edits = self.shard_edits, None
        if edits is not None:
            edits.close()
        with torch._C.DisableTorchFunctionSubclass():
            while self._touched:
                self._touched.popitem()[0].reset()

    def _shown_versions(self) -> list[int]:
        return [copy._version for copy, _ in self._counted]

    def _find_unseen_edits(self) -> None:
        """TorchScript, compiled code and ``set_`` call no torch function, but count versions."""
        before, self._versions_when_shown = self._versions_when_shown, []
        if not before or (now := self._shown_versions()) == before:
            return
        if self.shard_edits is not None and not self.shard_edits.are_known():
            for (_, write_back), old, new in zip(self._counted, before, now):
                if old != new and not write_back.was_edited:
                    self._touched[write_back] = None
                    write_back.compare_with_shard()

    def write_back(self) -> None:
        """Catch up with edits of the copies that no torch function showed."""
        for write_back in self._touched:
            if write_back.expects_edit:
                with torch._C.DisableTorchFunctionSubclass():
                    write_back.write_back()

    def note_edit(self) -> None:
        if self.shard_edits is not None:
            self.shard_edits.were_seen = True

    def outdate(self, write_back: WriteBack) -> None:
        """Call before an edit goes to the shard in place of the copy."""
        if self.shard_edits is not None:
            write_back.write_back()
            write_back.is_outdated, self._touched[write_back] = True, None
            self.note_edit()

    def expect_unseen_edit(self, write_back: WriteBack) -> None:
        self._touched[write_back] = None
        write_back.expect_edit()

    @contextlib.contextmanager
    def editing_copy(self, write_back: WriteBack, operation: Operation) -> Iterator[None]:
        weight = write_back.weight
        self.expect_unseen_edit(write_back)
        write_back.was_edited, version = True, version_of(weight.parameter)
        yield
        has_operand = sum(each.dim() > 0 for each in operation.tensors) > 1
        if has_operand and weight.shards_can_look_whole:
            self.note_edit()  # another rank may have taken the operand for a shard
        elif self.shard_edits is not None:
            self.shard_edits.overlook(weight.parameter, version)  # FSDP1's views share its counter

    def follow_requires_grad(self, weight: ShardedWeight) -> None:
        """FSDP2 hands the shard's setting to the copy only when it gathers."""
        for copy, observer in zip(self._copies, self._observers):
            if observer.weight is weight and copy is not None:
                with torch._C.DisableTorchFunctionSubclass():
                    copy.requires_grad_(weight.parameter.requires_grad)

    def before_gathering(self) -> None:
        self.end()  # also if a library has freed the copies, unannounced
        self._was_aliased = self.unit.params.are_aliased()
        self._copy_versions = [weight.unsharded_version() for weight in self.unit.params.weights]

    @torch.no_grad()
    def copies_differ_from_shards(self) -> bool:
        """Read the weights. Only this rank's pieces are compared, so the ranks may disagree."""
        differs = []
        for observer, version in zip(self._observers, self._copy_versions):
            weight, in_copy = observer.weight, observer.weight.local_shard_in_unsharded()
            # A forward may edit the copy, as Embedding's max_norm does. That is not the shard.
            is_as_gathered = (
                weight.unsharded_version() == version and not observer.write_back.was_edited
            )
            if in_copy is not None and is_as_gathered and not self.unit.unsharded.is_on_request:
                piece = weight.local_shard().to(in_copy)
                differs.append((piece.isclose(in_copy, 0, 0, equal_nan=True).logical_not()).any())
        return bool(differs) and bool(torch.stack(differs).any())
