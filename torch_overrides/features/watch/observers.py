"""Start and stop watching tensors.

Torch never looks for ``__torch_function__`` on a plain tensor or parameter, so those get a subclass
while they are watched. Any other tensor, such as a DTensor, keeps its class, which compiled code
checks, and gets the function in its ``__dict__``.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .operation import HOOK, OBSERVER, Observer, plain_class
from .subclass import INSTANCE_HOOK, watched_class


def _watched_class_and_attributes(
    tensor: torch.Tensor, observer: Observer
) -> tuple[type, dict[str, Any]]:
    """Return the class and the attributes that ``tensor`` has while it is watched."""
    plain = plain_class(tensor)
    if plain in (torch.Tensor, nn.Parameter):
        return watched_class(plain), {OBSERVER: observer}
    return plain, {OBSERVER: observer, HOOK: INSTANCE_HOOK}


def watch(tensor: torch.Tensor, observer: Observer) -> None:
    WatchedTensors([(tensor, observer)]).switch_on()


class WatchedTensors:
    """Tensors whose watching is switched off and on around every forward, which must be quick."""

    def __init__(self, pairs: Iterable[tuple[torch.Tensor, Observer]] = ()) -> None:
        self._entries = [
            (tensor, plain_class(tensor), *_watched_class_and_attributes(tensor, observer))
            for tensor, observer in pairs
        ]

    def are_on(self) -> bool:
        """Check only the first tensor, since code that replaces their observers replaces all."""
        for tensor, _, _, attributes in self._entries:
            return tensor.__dict__.get(OBSERVER) is attributes[OBSERVER]
        return True

    def switch_on(self) -> None:
        for tensor, plain, watched, attributes in self._entries:
            tensor.__dict__.update(attributes)
            if watched is not plain:
                tensor.__class__ = watched

    def switch_off(self) -> None:
        for tensor, plain, watched, attributes in self._entries:
            if watched is not plain:
                tensor.__class__ = plain
            for name in attributes:
                tensor.__dict__.pop(name, None)
