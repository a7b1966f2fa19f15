"""One torch function called on watched tensors, and how it reaches their observers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ...core.tensors import in_backward, tensors_in

OBSERVER = "_overrides_observer"
"""The key of a watched tensor's observer in its ``__dict__``."""

_ARITHMETIC = frozenset(
    [
        "add",
        "sub",
        "rsub",
        "mul",
        "div",
        "neg",
        "lerp",
        "addcmul",
        "addcdiv",
        "clamp",
        "copy",
        "clone",
        "zero",
        "fill",
    ]
)
_KEEP_THE_VALUES = frozenset(["requires_grad_", "share_memory_", "detach_", "rename_"])
_READ_THE_CLASS = frozenset(
    ["__reduce_ex__", "__deepcopy__", "__repr__", "__format__", "Parameter"]
)
_OPERATOR_NAMES = {"__idiv__": "div_", "__itruediv__": "div_", "__rsub__": "rsub"}


class Observer:
    """Stands behind a watched tensor."""

    runs_operations = False
    """Whether ``run`` is to be called in place of torch's function."""

    def run(self, operation: Operation) -> Any:
        return operation.run()

    def notice(self, operation: Operation, tensor: torch.Tensor, result: Any) -> None:
        """Is called after each operation on ``tensor``."""


class Operation:
    def __init__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        name = getattr(func, "__name__", "").partition(".")[0]
        self.is_attribute = name in ("__get__", "__set__")
        if self.is_attribute:
            name = getattr(func.__self__, "__name__", "") + "=" * (name == "__set__")
        self.is_foreach = name.startswith("_foreach_")
        self.name = _OPERATOR_NAMES.get(name, name.removeprefix("_foreach_"))
        """Such as ``mul_``; for an attribute, ``data`` to read it and ``data=`` to assign it."""
        self.tensors = tensors_in([args, kwargs])
        self.observers: dict[int, Any] = {
            id(each): each.__dict__[OBSERVER] for each in self.tensors if OBSERVER in each.__dict__
        }
        self.written = tensors_in(self._written_argument())

    def _written_argument(self) -> Any:
        name = self.name
        is_in_place = (
            name.endswith("_") and not name.endswith("__") and name not in _KEEP_THE_VALUES
        )
        is_operator = name.startswith("__i") and hasattr(int, f"__{name[3:]}")  # such as __ipow__
        if (
            is_in_place
            or is_operator
            or name in ("__setitem__", "data=")
            or self.kwargs.get("inplace")
        ):
            return self.args[0] if self.args else self.tensors[:1]  # nn.init passes it by keyword
        return self.kwargs.get("out")

    @property
    def is_arithmetic(self) -> bool:
        """Whether it works element by element, so that each rank can do it on its own piece."""
        return self.name.removesuffix("_") in _ARITHMETIC

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def run_on(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """Run it with each tensor argument converted."""

        def converted(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(converted, value))
            return convert(value) if isinstance(value, torch.Tensor) else value

        kwargs = {key: converted(value) for key, value in self.kwargs.items()}
        return self.func(*converted(self.args), **kwargs)

    def split(self) -> Iterator[Operation]:
        """Yield a foreach operation's work for each of its positions."""
        for at in range(len(self.args[0])):
            args = [
                each[at : at + 1] if isinstance(each, (list, tuple)) else each for each in self.args
            ]
            part = Operation(self.func, tuple(args), self.kwargs)
            part.observers = {
                id(each): self.observers[id(each)]
                for each in part.tensors
                if id(each) in self.observers
            }
            yield part


def plain_class(tensor: torch.Tensor) -> type:
    return getattr(type(tensor), "_overrides_plain_class", type(tensor))


def dispatch(func: Any, types: tuple[type, ...], args: Any, kwargs: dict[str, Any]) -> Any:
    operation = Operation(func, tuple(args), kwargs)
    with _unwatched(operation, types):
        # A backward unpacks the views that it saved, and FSDP1 points them at the new copy.
        return operation.run() if in_backward() else _observe(operation)


def _observe(operation: Operation) -> Any:
    runner = next((each for each in operation.observers.values() if each.runs_operations), None)
    if (
        runner is not None
        and operation.is_foreach
        and operation.args
        and len(operation.args[0]) > 1
    ):
        results = [_observe(part) for part in operation.split()]
        return operation.args[0] if operation.written else tuple(each for (each,) in results)
    result = operation.run() if runner is None else runner.run(operation)
    for tensor in operation.tensors:
        if (observer := operation.observers.get(id(tensor))) is not None:
            observer.notice(operation, tensor, result)
    return result


@contextlib.contextmanager
def _unwatched(operation: Operation, types: tuple[type, ...]) -> Iterator[None]:
    """Keep the operation from coming back to ``dispatch``."""
    watched = {id(each): each for each in operation.tensors if plain_class(each) is not type(each)}
    # A watched class compares equal to its plain one.
    is_ordinary = all(each in (torch.Tensor, nn.Parameter) for each in types)
    is_ordinary &= all(type(each) in (torch.Tensor, nn.Parameter) for each in operation.tensors)
    if not watched or (is_ordinary and operation.name not in _READ_THE_CLASS):
        with torch._C.DisableTorchFunctionSubclass():  # this leaves other threads' view alone
            yield
        return
    # Another subclass must get its turn, and pickling must not find ours.
    classes = {key: type(tensor) for key, tensor in watched.items()}
    for tensor in watched.values():
        tensor.__class__ = plain_class(tensor)
        tensor.__dict__.pop(OBSERVER, None)
    try:
        yield
    finally:
        for key, tensor in watched.items():
            if key in operation.observers:
                tensor.__dict__.setdefault(OBSERVER, operation.observers[key])
                tensor.__class__ = classes[key]
