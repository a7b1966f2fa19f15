"""The watch of one unit, on its shards and its unsharded parameters.

See [Note: Watching a kept unit].
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

import torch

from ...core.tensors import version_of
from ...core.tracing import log_once
from ...core.unit import Unit
from ...core.unit.weights import ShardedWeight
from .observers import WatchedTensors
from .operation import Operation
from .shards import ShardEdits
from .unsharded import UnshardedParam
from .write_back import WriteBack

WATCHES: weakref.WeakSet[Watch] = weakref.WeakSet()
"""Empty in a process that has never kept a unit, so that our wrappers can skip their work."""
WATCHES_OF_KEPT_UNITS: weakref.WeakSet[Watch] = weakref.WeakSet()
"""Empty after a usual backward, so that an optimizer step need not look at its parameters."""


class Watch:
    """Keeps one unit's shards and unsharded parameters in step between passes.

    It is ``unit.unsharded.watch`` from the first time that a pass leaves the unit unsharded. Each
    weight has an observer and a ``WriteBack`` for edits of its unsharded parameter, and
    ``shard_edits`` tells whether the unit is stale.
    """

    def __init__(self, unit: Unit) -> None:
        self.unit, self.is_on = unit, False
        self.shard_edits: ShardEdits | None = None
        """None while the unit is not kept."""
        self._write_backs = [WriteBack(weight) for weight in unit.params.weights]
        self._observers = [UnshardedParam(self, write_back) for write_back in self._write_backs]
        self._touched: dict[WriteBack, None] = {}
        """The write-backs of the weights that were or may have been edited, as an ordered set."""
        self._versions_before_unshard = [0] * len(self._observers)
        """The versions of the unsharded parameters before the pass that all-gathered them."""
        self._was_aliased = True
        """Whether a shard had an alias before the all-gather. Asking only afterwards would mislead,
        because gloo holds on to its input for a moment."""
        self._unsharded_params: list[torch.Tensor | None] = []
        self._counted: list[tuple[torch.Tensor, WriteBack]] = []
        """The unsharded parameters that have a version counter of their own."""
        self._versions_at_resume: list[int] = []
        self._watched_params = WatchedTensors()
        WATCHES.add(self)

    def resume(self, is_kept: bool) -> None:
        """Call when a pass, or a summon, is done with the unit."""
        if self.is_on:
            self.pause()
        if not is_kept:
            self.end()
        elif self.shard_edits is None:
            self.shard_edits = ShardEdits(self.unit, self._was_aliased)
            WATCHES_OF_KEPT_UNITS.add(self)
        self._was_aliased = True
        params = [] if self.unit.unsharded.user_asked_for_them else self.unit.unsharded.params()
        if list(map(id, params)) != list(map(id, self._unsharded_params)):
            if params and is_kept:
                # FSDP1 has made new views. The earlier ones are still valid, so they stay watched.
                self._watched_params.switch_on()
            pairs = [pair for pair in zip(params, self._observers) if pair[0] is not None]
            self._unsharded_params, self._watched_params = params, WatchedTensors(pairs)  # type: ignore[arg-type]
            self._counted = [
                (param, write_back)
                for param, write_back in zip(params, self._write_backs)
                # FSDP1's views share one counter with their flat parameter.
                if self.unit.params.are_dtensors and param is not None and not param.is_inference()
            ]
        if self.shard_edits is not None:
            self.unit.unsharded.call_before_reshard(self._before_reshard)
            self.shard_edits.switch_on()
        self._versions_at_resume = self._current_versions() if is_kept else []
        self._watched_params.switch_on()
        self.is_on = True

    def pause(self) -> None:
        """Call before FSDP uses the unit."""
        self.is_on = False
        self._watched_params.switch_off()
        if self.shard_edits is not None:
            self.shard_edits.switch_off()
        self._find_unseen_edits()
        self.write_back()

    def _before_reshard(self) -> None:
        if self.is_on and any(
            write_back.was_edited and not write_back.is_outdated for write_back in self._touched
        ):
            log_once(
                "a gathered weight was edited and then resharded. Stock torch drops such an edit; "
                "here each rank's shard keeps its part of it. For an edit that is to be dropped, "
                "call unshard() before making it."
            )
        self.end()

    def end(self) -> None:
        """Call before a reshard, after which the unsharded parameters stand for their shards."""
        with torch._C.DisableTorchFunctionSubclass():
            self._find_unseen_edits()
        edits, self.shard_edits = self.shard_edits, None
        if edits is not None:
            WATCHES_OF_KEPT_UNITS.discard(self)
            edits.close()
        with torch._C.DisableTorchFunctionSubclass():
            while self._touched:
                self._touched.popitem()[0].reset()

    def _current_versions(self) -> list[int]:
        return [param._version for param, _ in self._counted]

    def _find_unseen_edits(self) -> None:
        """Find edits of the unsharded parameters by their version counters.

        TorchScript, compiled code and ``set_`` call no torch function, but do raise the version.
        """
        before, self._versions_at_resume = self._versions_at_resume, []
        if not before or (now := self._current_versions()) == before:
            return
        if self.shard_edits is not None and not self.shard_edits.has_known_edit():
            for (_, write_back), old, new in zip(self._counted, before, now):
                if old != new and not write_back.was_edited:
                    self._touched[write_back] = None
                    write_back.compare_with_shard()

    def write_back(self) -> None:
        """Write back the edits of unsharded parameters that no torch function showed."""
        for write_back in self._touched:
            if write_back.expects_edit:
                with torch._C.DisableTorchFunctionSubclass():
                    write_back.write_back()

    def note_edit(self) -> None:
        """Make the unit stale, so that it is resharded and all-gathered before its next use."""
        if self.shard_edits is not None:
            self.shard_edits.edit_was_seen = True

    def mark_outdated(self, write_back: WriteBack) -> None:
        """Call before an edit goes to the shard in place of the unsharded parameter."""
        if self.shard_edits is not None:
            write_back.write_back()
            write_back.is_outdated, self._touched[write_back] = True, None
            self.note_edit()

    def expect_unseen_edit(self, write_back: WriteBack) -> None:
        self._touched[write_back] = None
        write_back.expect_edit()

    @contextlib.contextmanager
    def editing_unsharded(self, write_back: WriteBack, operation: Operation) -> Iterator[None]:
        """Surround an edit of an unsharded parameter, which the caller then writes back."""
        weight = write_back.weight
        self.expect_unseen_edit(write_back)
        write_back.was_edited, version = True, version_of(weight.parameter)
        yield
        has_operand = sum(tensor.dim() > 0 for tensor in operation.tensors) > 1
        if has_operand and weight.shards_can_look_full:
            self.note_edit()  # another rank may have mistaken the operand for a shard
        elif self.shard_edits is not None:
            # FSDP1's views share the flat parameter's version counter, so this edit raised it.
            self.shard_edits.ignore_version_change(weight.parameter, version)

    def follow_requires_grad(self, weight: ShardedWeight) -> None:
        """Pass the shard's ``requires_grad`` on now, which FSDP2 does only when it unshards."""
        for param, observer in zip(self._unsharded_params, self._observers):
            if observer.weight is weight and param is not None:
                with torch._C.DisableTorchFunctionSubclass():
                    param.requires_grad_(weight.parameter.requires_grad)

    def before_unshard(self) -> None:
        self.end()  # a library may have resharded the unit without our noticing
        self._was_aliased = self.unit.params.are_aliased()
        self._versions_before_unshard = [
            weight.unsharded_version() for weight in self.unit.params.weights
        ]

    @torch.no_grad()
    def unsharded_differs_from_shards(self) -> bool:
        """Compare the values. Each rank checks only its local shards, so ranks may disagree."""
        differs = []
        for observer, version in zip(self._observers, self._versions_before_unshard):
            weight, in_unsharded = observer.weight, observer.weight.local_shard_in_unsharded()
            # A forward may edit the unsharded parameter, as Embedding's max_norm does. Such a
            # difference is no edit of the shard.
            is_unedited = (
                weight.unsharded_version() == version and not observer.write_back.was_edited
            )
            if (
                in_unsharded is not None
                and is_unedited
                and not self.unit.unsharded.user_asked_for_them
            ):
                local_shard = weight.local_shard().to(in_unsharded)
                is_equal = local_shard.isclose(in_unsharded, 0, 0, equal_nan=True)
                differs.append(is_equal.logical_not().any())
        return bool(differs) and bool(torch.stack(differs).any())
