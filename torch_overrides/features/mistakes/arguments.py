"""Compare the lists and dicts that a unit was given with the copies that its forward got."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ...core.tensors import tensors_in
from ...core.unit import Unit

_FSDP_NODE_NAMES = ("ToCopy", "RegisterPostBackward")
_passed_uncopied: collections.deque[int] = collections.deque(maxlen=4)
"""The ids of the latest containers that reached an innermost unit without being copied. Newer FSDP2
copies a shared cache only once an earlier unit has put a tensor in it, and this tells such a cache
from a batch."""


class Call(NamedTuple):
    """A unit's forward that has returned."""

    unit: Unit
    given: tuple[tuple[object, ...], dict[str, object]]
    """The caller's ``(args, kwargs)``."""
    received: tuple[tuple[object, ...], dict[str, object]]
    """The ``(args, kwargs)`` that FSDP passed to the forward."""
    output: object


def lost_write(call: Call) -> object | None:
    """Return a container of the caller's whose copy was written to, and was not returned."""
    returned = list(map(_contents, _containers_in(call.output)))
    is_innermost = len(call.unit.subtree()) == 1
    for given, received in zip(call.given, call.received):
        for own, copy in _pairs_within(given, received):
            if own is copy:
                if is_innermost:
                    _passed_uncopied.append(id(own))
            elif _was_written(own, copy) and _contents(copy) not in returned:
                return own
    return None


def _items(container: object) -> dict[object, object]:
    if isinstance(container, dict):
        return container
    return dict(enumerate(container)) if isinstance(container, (list, tuple)) else {}


def _contents(container: object) -> dict[object, int]:
    return {key: id(value) for key, value in _items(container).items()}


def _containers_in(value: object) -> Iterator[object]:
    if isinstance(value, (dict, list, tuple)):
        yield value
        for item in _items(value).values():
            yield from _containers_in(item)


def _pairs(own: object, copy: object) -> Iterator[tuple[object, object]]:
    """Yield each dict or list in ``own``, itself included, with its counterpart in ``copy``."""
    if isinstance(own, (dict, list)) and isinstance(copy, (dict, list)):
        yield own, copy
    yield from _pairs_within(own, copy)


def _pairs_within(own: object, copy: object) -> Iterator[tuple[object, object]]:
    copied = _items(copy)
    for key, value in _items(own).items():
        if isinstance(value, (dict, list, tuple)) and key in copied:
            yield from _pairs(value, copied[key])


def _was_written(own: object, copy: object) -> bool:
    before, after = _items(own), _items(copy)
    is_a_batch = isinstance(own, dict) and any(tensor.dim() > 0 for tensor in tensors_in(own))
    if is_a_batch and id(own) not in _passed_uncopied:
        return False  # models use a batch as scratch space, and the caller never reads it again
    return any(key not in before or _was_replaced(before[key], new) for key, new in after.items())


def _was_replaced(old: object, new: object) -> bool:
    """Return whether the forward, and not FSDP, put ``new`` where the caller had ``old``."""
    if not isinstance(new, torch.Tensor):
        return isinstance(old, (type(None), int, float)) and new is not old
    if not isinstance(old, torch.Tensor):
        return True
    # FSDP replaces tensors too, to cast or hook them, so its autograd nodes do not count.
    is_computed = new.grad_fn is not None and not new.grad_fn.name().startswith(_FSDP_NODE_NAMES)
    return old.dim() == 0 and new is not old and is_computed
