"""Prepare a unit for a backward that does not come through the tensors that FSDP saw it return.

FSDP all-gathers for a backward from a hook on each output of a unit. The hooks here go on other
tensors. They do nothing if FSDP's own has run first, so they add no collective to a usual step.
"""

from __future__ import annotations

import abc
import functools
import gc
import itertools
import threading
import types
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.autograd.graph import Node

from .tensors import in_backward

if TYPE_CHECKING:
    from .unit import Unit

next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr
"""Autograd numbers its nodes as a forward makes them, and a backward runs the highest first."""

_MOST_OBJECTS_SEARCHED = 10_000
"""An output may refer to something huge, such as a data set. The nearest objects come first."""
_HOLD_NO_OUTPUTS = (
    type,
    nn.Module,
    types.ModuleType,
    types.FunctionType,
    types.FrameType,
    torch.optim.Optimizer,
)


class Backward(abc.ABC):
    """What each API does to prepare one unit."""

    first_node = 0
    """The number of the first autograd node of the unit's latest forward."""

    @abc.abstractmethod
    def prepare(self) -> None:
        """Run FSDP's pre-backward hook, unless it has run."""

    @abc.abstractmethod
    def keep_unsharded(self) -> None:
        """As ``prepare``, and neither reshard nor reduce until this backward ends."""

    @abc.abstractmethod
    def return_to_forward(self, backward_follows: bool) -> None:
        """Make the unit idle after a ``torch.autograd.grad`` inside another unit's forward."""


class _GradCall(threading.local):
    reached: dict[Unit, None] | None = None
    """The units that this thread's running ``torch.autograd.grad`` has prepared."""


GRAD_CALL = _GradCall()


def hook_hidden_outputs(unit: Unit, output: object) -> None:
    """Hook what FSDP misses: the base of a view, and tensors inside the user's own objects."""
    if not torch.is_grad_enabled() or in_backward():
        return
    items = output if isinstance(output, tuple) and type(output) is tuple else [output]
    bases = [each._base for each in items if isinstance(each, torch.Tensor)]
    others = [each for each in items if not isinstance(each, torch.Tensor)]
    prepare_on_gradient([unit], [*(each for each in bases if each is not None), *_search(others)])


def prepare_on_gradient(units: Sequence[Unit], tensors: Iterable[torch.Tensor]) -> None:
    """Have a gradient for any of ``tensors`` prepare those of ``units`` that computed it."""
    for node in nodes_of(tensors):
        # An older tensor, such as a unit's input, gets its gradient when the unit has finished.
        number = node._sequence_nr()
        if computed_by := [unit for unit in units if number >= unit.backward.first_node]:
            # A node's hooks run after its tensor's, so FSDP's own keep their order.
            node.register_prehook(functools.partial(_prepare, computed_by))


def nodes_of(tensors: Iterable[torch.Tensor]) -> list[Node]:
    """Return the nodes to hook. If a view is changed in place, only its base's node still runs."""
    both = (each for tensor in tensors for each in (tensor, tensor._base) if each is not None)
    return list(dict.fromkeys(each.grad_fn for each in both if each.grad_fn is not None))


def _prepare(units: list[Unit], _gradients: object) -> None:
    for unit in units:
        if not unit.is_in_forward():  # else it takes a gradient itself, and has its weights
            unit.backward.prepare()


def _search(objects: list[object]) -> list[torch.Tensor]:
    """Find tensors in attributes, slots and containers alike, without running the user's code."""
    found, seen = [], set()
    for each in itertools.islice(objects, _MOST_OBJECTS_SEARCHED):
        if issubclass(type(each), torch.Tensor):
            found.append(each)
        elif id(each) not in seen and not issubclass(type(each), _HOLD_NO_OUTPUTS):
            seen.add(id(each))
            objects += filter(gc.is_tracked, gc.get_referents(each)[:_MOST_OBJECTS_SEARCHED])
    return found  # type: ignore[return-value]
