"""Which outputs of a forward need gradients, also on a rank where that forward raised.

[Note: The outputs that a failing rank never sees]
A backward prefetches an earlier forward's unit only if that unit's output needed gradients. When
one rank raises and the batch is skipped, the others have outputs to go by. The failing rank must
decide as they do, or their next gathers pair up wrongly, and it cannot ask them. It expects
gradients, unless no finished forward of the same kind needed any. Before the first, it goes by
whether an input or a weight needs them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..core.tensors import expects_backward, tensors_in
from .handles import handles_of

if TYPE_CHECKING:
    from .unit import Fsdp1Unit


class Outcome(NamedTuple):
    backward_follows: bool
    without_graph: frozenset[int]
    """The ids of the units whose output shows no tensor that needs gradients."""
    trainable: list[bool]
    """For each flat parameter. Freezing or unfreezing one makes the outcome worthless."""


def note_outcome(entry: Fsdp1Unit, inputs: Any, output: Any) -> None:
    """Remember a forward that finished."""
    if not torch.is_grad_enabled():
        return
    units, kind = entry.subtree(), _kind_of_forward(entry, inputs)
    handles = {id(unit): unit.fsdp._handle for unit in units}
    ids = {at for at, each in handles.items() if each and not each._needs_pre_backward_unshard}
    shows_graph = any(tensor.requires_grad for tensor in tensors_in(output))
    outcome = Outcome(
        shows_graph or expects_backward(output),
        frozenset(ids if shows_graph else {*ids, id(entry)}),
        _trainable(units),
    )
    if (last := entry.outcomes.get(kind)) and last.trainable == outcome.trainable:
        outcome = outcome._replace(
            backward_follows=last.backward_follows or outcome.backward_follows,
            without_graph=last.without_graph & outcome.without_graph,
        )
    entry.outcomes[kind] = outcome


def guess_outcome(entry: Fsdp1Unit, inputs: Any) -> Outcome:
    """Say how a forward that raised here ends on the other ranks."""
    units = entry.subtree()
    trainable = _trainable(units)
    last = entry.outcomes.get(_kind_of_forward(entry, inputs))
    if torch.is_grad_enabled() and last and last.trainable == trainable:
        return last
    if torch.is_grad_enabled() and _may_record_a_graph(entry, inputs):
        return Outcome(True, frozenset(), trainable)
    return Outcome(False, frozenset(map(id, units)), trainable)


def _kind_of_forward(entry: Fsdp1Unit, inputs: Any) -> tuple[Any, ...]:
    return id(entry.called), entry.caller, entry.module.training, _may_need_grad(entry, inputs)


def _may_need_grad(entry: Fsdp1Unit, inputs: Any) -> bool:
    if entry.fsdp._is_root and entry.called is None:
        return True  # these may be objects that cannot be walked, which stock torch accepts
    return any(tensor.requires_grad for tensor in tensors_in(inputs))


def _trainable(units: list[Fsdp1Unit]) -> list[bool]:
    return [handle.flat_param.requires_grad for handle in handles_of(units)]


def _may_record_a_graph(entry: Fsdp1Unit, inputs: Any) -> bool:
    # A module that is no unit computes with views of the entry's flat parameter.
    holders = (entry, entry.module if entry.called is None else entry.called)
    return _may_need_grad(entry, inputs) or any(
        param.requires_grad for each in holders for param in each.parameters()
    )
