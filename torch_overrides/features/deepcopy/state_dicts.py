"""Make edits of a deep copy's state dict reach its weights, as they do without FSDP.

FSDP1's ``state_dict()`` holds clones, so an EMA that edits its values would do nothing. Programs
may count on that for a model that they wrapped themselves, so this is for deep copies only.
FSDP2's state dict holds the weights themselves, but mixes those DTensors with plain buffers, which
torch's foreach operations refuse.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch

from ...core.tensors import get_data, shares_memory, tensors_in
from ...core.unit.full_params import SavedValue
from ...core.unit.weights import ShardedWeight
from ..watch.observers import watch
from ..watch.operation import Observer, Operation


def write_edits_through(saved: SavedValue) -> None:
    watch(saved.value, _FullValue(saved) if saved.is_full_on_every_rank else _PartialValue(saved))


def allow_foreach_over_values(
    _: object, state: dict[str, Any], prefix: str, _metadata: object
) -> None:
    """A state-dict hook. Torch refuses a foreach operation over DTensors and plain buffers."""
    for key, value in state.items():
        if key.startswith(prefix) and type(value) is torch.Tensor and not value.requires_grad:
            watch(value, _BesideDTensors())


class _BesideDTensors(Observer):
    """Observes a plain buffer only so that a foreach operation runs one position at a time."""

    runs_operations = True


class _Value(Observer):
    """Observes one value of a state dict, and is told before and after each in-place edit."""

    runs_operations = True

    def __init__(self, saved: SavedValue) -> None:
        self.key, self.source = saved.key, weakref.ref(saved.source)

    def is_active(self) -> bool:
        return self.source() is not None

    def run(self, operation: Operation) -> Any:
        observers = (operation.observers.get(id(tensor)) for tensor in operation.written)
        edited = [observer for observer in observers if isinstance(observer, _Value)]
        for value in edited:
            value.before_edit()
        result = operation.run()
        for value in edited:
            value.after_edit(operation)
        return result

    def before_edit(self) -> None: ...

    def after_edit(self, operation: Operation) -> None: ...


class _FullValue(_Value):
    """Writes edits of a value that is full on every rank, or of its views, to the model."""

    def __init__(self, saved: SavedValue) -> None:
        super().__init__(saved)
        self._full = get_data(saved.value)  # an alias, to avoid a reference cycle with the value

    @torch.no_grad()
    def before_edit(self) -> None:
        """Refresh the value, since the weight may have changed after the state dict was taken."""
        source: Any = self.source()
        if isinstance(source, ShardedWeight):
            source.cut(self._full).copy_(source.local_shard())
        else:
            self._full.copy_(source)

    @torch.no_grad()
    def after_edit(self, operation: Operation) -> None:
        source: Any = self.source()
        if operation.name == "data=":
            return  # without FSDP too, that only points the value at other memory
        if not isinstance(source, ShardedWeight):
            source.copy_(self._full)
            return
        source.load(self._full)
        if source.unit.unsharded.watch is not None:
            source.unit.unsharded.watch.note_edit()

    def notice(self, operation: Operation, tensor: torch.Tensor, result: Any) -> None:
        """Observe the views that an operation made of the value."""
        for view in tensors_in(result):
            is_own = view is tensor or isinstance(view, torch.nn.Parameter)
            if not is_own and shares_memory(view, self._full):
                watch(view, self)


class _PartialValue(_Value):
    """Refuses edits of a value that is sharded, or that only rank 0 has."""

    def before_edit(self) -> None:
        raise RuntimeError(
            f"torch_overrides: editing {self.key!r} in place would not change the model, because "
            "this FSDP state dict is sharded, or is on rank 0 only. Update the weights through "
            "parameters(), or take the state dict under FULL_STATE_DICT on every rank. To change "
            "only the state dict, assign a new tensor to the key."
        )
