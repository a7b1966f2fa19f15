"""Prepare a unit for a backward that does not come through the tensors that FSDP saw it return.

FSDP all-gathers for a backward from a hook on each output of a unit. The hooks here go on other
tensors. They do nothing if FSDP's own has run first, so they add no collective to a usual step.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
import itertools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd.graph import Node

from .tensors import in_autograd_grad, in_backward
from .tracing import recorded
from .units import Unit

U = TypeVar("U", bound=Unit)

next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr
"""Autograd numbers its nodes as a forward makes them, and a backward runs the highest first."""

_MOST_OBJECTS_SEARCHED = 10_000
"""An output may refer to something huge, such as a data set, so only the nearest are searched."""
_TYPES_NOT_SEARCHED = (
    *(int, float, str, bytes, type(None)),
    type,
    nn.Module,
    types.ModuleType,
    types.FunctionType,
    types.FrameType,
    torch.optim.Optimizer,
)


def hook_hidden_outputs(unit: Unit, output: object) -> None:
    """Hook what FSDP misses: the base of a view, and tensors inside the user's own objects."""
    if torch.is_grad_enabled() and not in_backward():
        items = output if isinstance(output, tuple) and type(output) is tuple else [output]
        hidden = [item for item in items if type(item) is not torch.Tensor or item._is_view()]
        call_before_backward(_prepare, unit, hidden, unit.first_node)


def call_before_backward(
    action: Callable[[U], None], unit: U, outputs: list[object], first_node: int
) -> None:
    """Call ``action(unit)`` when a tensor in ``outputs`` gets its gradient.

    A tensor that is older than ``first_node``, such as an input that was handed back, is left out:
    it gets its gradient when the unit has finished.
    """
    # A weak reference, because the garbage collector cannot see cycles through the autograd graph.
    reference = weakref.ref(unit)

    def hook(_gradients: object) -> None:
        # A unit that takes a gradient inside its own forward is unsharded already.
        if (unit := reference()) is not None and not unit.is_in_forward():
            action(unit)

    now = next_node_number()
    for node in {node for tensor in _search(outputs) for node in nodes_of(tensor)}:
        if first_node <= node._sequence_nr() < now:
            node.register_prehook(hook)  # this runs after a tensor's hooks, such as FSDP's own


def unshard_if_needed(unit: Unit) -> None:
    if not unit.has_weights_for_backward():
        with recorded("all_gather_for_backward", unit.path):
            unit.prepare_backward()


def nodes_of(tensor: torch.Tensor) -> list[Node]:
    """Return the nodes to hook. If a view is changed in place, only its base's node still runs."""
    with contextlib.suppress(RuntimeError):  # a view that a change of its base has made unusable
        nodes = (source.grad_fn for source in (tensor, tensor._base) if source is not None)
        return [node for node in nodes if node is not None]
    return []


def _prepare(unit: Unit) -> None:
    unshard_if_needed(unit)
    if not in_autograd_grad():  # on stock torch, one rank can run that alone
        unit.prepare_backward()


def _search(objects: list[object]) -> list[torch.Tensor]:
    """Find tensors in containers and attributes, without running the user's code."""
    found, seen = [], set()
    for value in itertools.islice(objects, _MOST_OBJECTS_SEARCHED):
        if issubclass(type(value), torch.Tensor):
            found.append(value)
        elif id(value) not in seen and not issubclass(type(value), _TYPES_NOT_SEARCHED):
            seen.add(id(value))
            contents = itertools.islice(_contents(value), _MOST_OBJECTS_SEARCHED)
            objects += [each for each in contents if type(each) not in (int, float, str)]
    return found  # type: ignore[return-value]


def _contents(value: Any) -> Iterator[object]:
    for cls in type(value).__mro__:
        if cls is dict:
            yield from dict.values(value)
        elif cls in (list, tuple, set, frozenset, collections.deque):
            yield from cls.__iter__(value)
        for name, slot in vars(cls).items():
            if name == "__dict__" and inspect.isgetsetdescriptor(slot):
                yield slot.__get__(value)
            elif inspect.ismemberdescriptor(slot):
                with contextlib.suppress(AttributeError):  # the slot is empty
                    yield slot.__get__(value)
