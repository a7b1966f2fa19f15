"""Whether a forward's output needs gradients, also on a rank where that forward raised.

[Note: The output that a failing rank never sees]
The next backward prefetches a finished forward's units only if that forward's output needed
gradients. When one rank raises and the batch is skipped, the others have an output to go by. The
failing rank must decide as they do, or their next gathers pair up wrongly, and it cannot ask them.
So it goes by the last such forward that finished. Before the first, it expects gradients if an
input or a weight needs them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .tensors import expects_backward, tensors_in

if TYPE_CHECKING:
    from .unit import Unit


class Outcome(NamedTuple):
    shows_graph: bool
    """A tensor that FSDP finds in the output needs gradients."""
    backward_follows: bool
    """That, or another object in it may hide such a tensor."""


def note_outcome(entry: Unit, inputs: Any, output: Any) -> Outcome:
    """Judge the output of a forward that finished, and remember it for ``guess_outcome``."""
    if not torch.is_grad_enabled():
        return Outcome(False, False)
    shows_graph = _needs_grad(output)
    backward_follows = shows_graph or (
        expects_backward(output) and (expects_backward(inputs) or _trains_weights(entry))
    )
    outcome = Outcome(shows_graph, backward_follows)
    entry.outcomes[_kind_of_forward(entry, _needs_grad(inputs))] = outcome
    return outcome


def guess_outcome(entry: Unit, inputs: Any) -> Outcome:
    """Say how a forward that raised here ends on the other ranks."""
    if not torch.is_grad_enabled():
        return Outcome(False, False)
    inputs_need_grad = _needs_grad(inputs)
    if last := entry.outcomes.get(_kind_of_forward(entry, inputs_need_grad)):
        return last
    if entry.caller is not None and entry.caller.is_inference:
        return Outcome(False, False)
    shows_graph = inputs_need_grad or _trains_weights(entry)
    return Outcome(shows_graph, shows_graph or expects_backward(inputs))


def _kind_of_forward(entry: Unit, inputs_need_grad: bool) -> tuple[Any, ...]:
    return id(entry.called), entry.caller, inputs_need_grad


def _needs_grad(container: Any) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(container))


def _trains_weights(entry: Unit) -> bool:
    # The unit's own too: a module that is no unit may compute with views of its flat parameter.
    holders = (entry, *(entry.modules if entry.called is None else [entry.called]))
    return any(param.requires_grad for each in holders for param in each.parameters())
