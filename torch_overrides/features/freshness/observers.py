"""Start and stop watching tensors."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from .operation import OBSERVER, Observer, plain_class
from .subclass import watched_class


def watch(tensor: torch.Tensor, observer: Observer) -> None:
    tensor.__dict__[OBSERVER] = observer
    tensor.__class__ = watched_class(plain_class(tensor))


def unwatch(tensor: torch.Tensor) -> None:
    tensor.__class__ = plain_class(tensor)
    tensor.__dict__.pop(OBSERVER, None)


class WatchedTensors:
    """As ``watch`` and ``unwatch``, for tensors that are switched around every forward."""

    def __init__(self, pairs: Iterable[tuple[torch.Tensor, Observer]] = ()) -> None:
        self._entries = [
            (tensor, observer, plain, watched_class(plain))
            for tensor, observer in pairs
            for plain in [plain_class(tensor)]
        ]

    def switch_on(self) -> None:
        for tensor, observer, _, watched in self._entries:
            tensor.__dict__[OBSERVER] = observer
            tensor.__class__ = watched

    def switch_off(self) -> None:
        for tensor, _, plain, _ in self._entries:
            tensor.__class__ = plain
            tensor.__dict__.pop(OBSERVER, None)
