"""One torch function called on watched tensors, and how it reaches their observers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from ...core.tensors import in_backward, in_fake_mode, tensors_in

OBSERVER = "_overrides_observer"
"""The key of a watched tensor's observer in its ``__dict__``."""
HOOK = "__torch_function__"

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
    """Is told of each torch function that is called on a watched tensor, and may run it."""

    runs_operations = False
    """Whether ``run`` is to be called in place of torch's function."""

    def is_active(self) -> bool:
        """False once the model is gone. A watched tensor must not keep its model alive."""
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        # Code that pickles or deep-copies a tensor's ``__dict__`` gets None for the observer.
        return type(None), ()

    def run(self, operation: Operation) -> Any:
        return operation.run()

    def notice(self, operation: Operation, tensor: torch.Tensor, result: Any) -> None:
        """Is called after each operation on ``tensor``."""


class Operation:
    """One call of a torch function, with its operands' observers and the tensors it writes to."""

    def __init__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        name = getattr(func, "__name__", "").partition(".")[0]
        self.is_attribute = name in ("__get__", "__set__")
        if self.is_attribute:
            suffix = "=" if name == "__set__" else ""
            name = getattr(func.__self__, "__name__", "") + suffix
        self.is_foreach = name.startswith("_foreach_")
        self.name = _OPERATOR_NAMES.get(name, name.removeprefix("_foreach_"))
        """Such as ``mul_``; for an attribute, ``data`` to read it and ``data=`` to assign it."""
        self.tensors = tensors_in([args, kwargs])
        self.observers: dict[int, Observer] = {
            id(tensor): observer for tensor in self.tensors if (observer := observer_of(tensor))
        }
        """The observer of each watched operand, by the operand's id."""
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
    def is_pointwise(self) -> bool:
        overloads = getattr(torch.ops.aten, self.name, None) if self.name[:1].isalpha() else None
        first = overloads and getattr(overloads, overloads.overloads()[0])
        return self.is_arithmetic or torch.Tag.pointwise in getattr(first, "tags", ())

    @property
    def is_arithmetic(self) -> bool:
        """Whether it works element by element, so each rank can run it on its local shard."""
        is_dense = all(tensor.layout is torch.strided for tensor in self.tensors)
        # A foreach operation may take a tensor that holds one scalar for each position.
        has_scalars = self.is_foreach and any(map(torch.is_tensor, self.args[3:]))
        return is_dense and not has_scalars and self.name.removesuffix("_") in _ARITHMETIC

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
        """Split a foreach operation into one operation for each position in its lists."""

        def at_position(value: Any, at: int) -> Any:
            is_scalars = isinstance(value, torch.Tensor) and value.dim() == 1
            return value[at : at + 1] if is_scalars or isinstance(value, (list, tuple)) else value

        for at in range(len(self.args[0])):
            args = tuple(at_position(value, at) for value in self.args)
            kwargs = {key: at_position(value, at) for key, value in self.kwargs.items()}
            single = Operation(self.func, args, kwargs)
            single.observers = {
                id(tensor): self.observers[id(tensor)]
                for tensor in single.tensors
                if id(tensor) in self.observers
            }
            yield single


def observer_of(tensor: object) -> Observer | None:
    observer = getattr(tensor, "__dict__", {}).get(OBSERVER)
    return observer if observer is not None and observer.is_active() else None


def unwatch(tensor: torch.Tensor) -> None:
    tensor.__class__ = plain_class(tensor)
    tensor.__dict__.pop(OBSERVER, None)
    tensor.__dict__.pop(HOOK, None)


def bookkeeping() -> contextlib.AbstractContextManager[Any]:
    """Hide our operations from dispatch modes: selective checkpointing relies on their order."""
    return (
        _disable_current_modes()
        if torch._C._len_torch_dispatch_stack()
        else contextlib.nullcontext()
    )


def plain_class(tensor: torch.Tensor) -> type:
    return getattr(type(tensor), "_overrides_plain_class", type(tensor))


def dispatch(func: Any, types: tuple[type, ...], args: Any, kwargs: dict[str, Any]) -> Any:
    """Handle a torch function that was called on at least one watched tensor."""
    operation = Operation(func, tuple(args), kwargs)
    with _unwatched(operation, types):
        # Nothing is observed in a backward: it unpacks the views that it saved, and FSDP1 points
        # them at the newly unsharded memory. Nor in fake mode, which reads and edits no values.
        return operation.run() if in_backward() or in_fake_mode() else _observe(operation)


def _observe(operation: Operation) -> Any:
    """Let the first observer that runs operations run this one, and then tell every observer."""
    observers = operation.observers.values()
    handler = next((observer for observer in observers if observer.runs_operations), None)
    first = operation.args[0] if operation.is_foreach and operation.args else None
    if handler is not None and isinstance(first, (list, tuple)) and len(first) > 1:
        results = [_observe(single) for single in operation.split()]
        return first if operation.written else tuple(tensor for (tensor,) in results)
    result = operation.run() if handler is None else handler.run(operation)
    with bookkeeping():
        for tensor in operation.tensors:
            if (observer := operation.observers.get(id(tensor))) is not None:
                observer.notice(operation, tensor, result)
    return result


def _has_no_torch_function(kind: Any) -> bool:
    # A watched class compares equal to its plain one.
    is_plain = kind in (torch.Tensor, nn.Parameter)
    return is_plain or kind.__torch_function__ is torch._C._disabled_torch_function_impl


@contextlib.contextmanager
def _unwatched(operation: Operation, types: tuple[type, ...]) -> Iterator[None]:
    """Keep the operation from coming back to ``dispatch``."""
    watched = {
        id(tensor): tensor
        for tensor in operation.tensors
        if plain_class(tensor) is not type(tensor) or HOOK in tensor.__dict__
    }
    is_ours_alone = all(map(_has_no_torch_function, types))
    reads_the_class = operation.name in _READ_THE_CLASS or in_fake_mode()
    if not watched or (is_ours_alone and not reads_the_class):
        with torch._C.DisableTorchFunctionSubclass():  # other threads still see them watched
            yield
        return
    # Unwatch the tensors for the call instead: another subclass's __torch_function__ must still
    # run, pickling must not find our class, and fake mode refuses a class that it does not know.
    before = [(tensor, type(tensor), dict(tensor.__dict__)) for tensor in watched.values()]
    for tensor in watched.values():
        unwatch(tensor)
    try:
        yield
    finally:
        for tensor, kind, attributes in before:
            # A new dict, because a pickle that is being written holds the old one.
            tensor.__dict__ = {**attributes, **tensor.__dict__}
            tensor.__class__ = kind
