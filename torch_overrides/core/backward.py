"""Prepare a unit for a backward that does not come through the tensors that FSDP saw it return.

FSDP all-gathers for a backward from a hook on each output of a unit. The hooks here go on other
tensors. They do nothing if FSDP's own has run first, so they add no collective to a usual step.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import threading
import types
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.autograd.graph import Node

from .tensors import in_backward
from .tracing import recorded
from .unit import Unit

next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr
"""Autograd numbers its nodes as a forward makes them, and a backward runs the highest first."""

_MOST_OBJECTS_SEARCHED = 10_000
"""An output may refer to something huge, such as a data set, so only the nearest are searched."""
_TYPES_NOT_SEARCHED = (
    type,
    nn.Module,
    types.ModuleType,
    types.FunctionType,
    types.FrameType,
    torch.optim.Optimizer,
)


class _GradCall(threading.local):
    reached: dict[Unit, None] | None = None
    """The units that this thread's running ``torch.autograd.grad`` has prepared."""


GRAD_CALL = _GradCall()


def hook_hidden_outputs(unit: Unit, output: object) -> None:
    """Hook what FSDP misses: the base of a view, and tensors inside the user's own objects."""
    if torch.is_grad_enabled() and not in_backward():
        items = output if isinstance(output, tuple) and type(output) is tuple else [output]
        hidden = [item for item in items if type(item) is not torch.Tensor or item._is_view()]
        prepare_on_gradient([unit], hidden, already_hooked=set())


def prepare_on_gradient(
    units: Sequence[Unit], values: list[object], already_hooked: set[Node]
) -> None:
    """Have a gradient for any tensor in ``values`` prepare those of ``units`` that computed it."""
    now = next_node_number()
    for tensor in _search(values):
        candidates = units
        for node in nodes_of(tensor):
            # An older tensor, such as a unit's input, gets its gradient when the unit has finished.
            number = node._sequence_nr()
            candidates = [unit for unit in candidates if unit.backward.first_node <= number < now]
            if candidates and node not in already_hooked:
                already_hooked.add(node)
                call_before(node, _prepare, candidates)


def nodes_of(tensor: torch.Tensor) -> list[Node]:
    """Return the nodes to hook. If a view is changed in place, only its base's node still runs."""
    with contextlib.suppress(RuntimeError):  # a view that a change of its base has made unusable
        nodes = (source.grad_fn for source in (tensor, tensor._base) if source is not None)
        return [node for node in nodes if node is not None]
    return []


def call_before(node: Node, action: Callable[[Unit], None], units: Sequence[Unit]) -> None:
    """Call ``action`` with each of ``units`` just before the backward runs ``node``.

    A node's hooks run after its tensor's, so FSDP's own hooks keep their order.
    """
    # Weak references, because the garbage collector cannot see cycles through the autograd graph.
    references = [weakref.ref(unit) for unit in units]
    node.register_prehook(functools.partial(_for_each, action, references))


def _for_each(
    action: Callable[[Unit], None], references: list[weakref.ref[Unit]], _gradients: object
) -> None:
    for reference in references:
        # A unit that takes a gradient inside its own forward is unsharded already.
        if (unit := reference()) is not None and not unit.forward.is_running():
            action(unit)


def _prepare(unit: Unit) -> None:
    if not unit.backward.has_weights():
        with recorded("all_gather_for_backward", unit.path):
            unit.backward.prepare()
    elif GRAD_CALL.reached is not None:
        GRAD_CALL.reached[unit] = None  # on stock torch, one rank can do this alone
    else:
        unit.backward.prepare()


def _search(objects: list[object]) -> list[torch.Tensor]:
    """Find tensors in attributes, slots and containers alike, without running the user's code."""
    found, seen = [], set()
    for value in itertools.islice(objects, _MOST_OBJECTS_SEARCHED):
        if issubclass(type(value), torch.Tensor):
            found.append(value)
        elif id(value) not in seen and not issubclass(type(value), _TYPES_NOT_SEARCHED):
            seen.add(id(value))
            objects += filter(gc.is_tracked, gc.get_referents(value)[:_MOST_OBJECTS_SEARCHED])
    return found  # type: ignore[return-value]
