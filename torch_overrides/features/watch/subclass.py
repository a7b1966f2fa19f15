"""What a watched tensor is given: a class that passes for its own, or an instance's hook."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from ...core.compile import is_tracing, traced
from .operation import dispatch


@traced
def _torch_function(
    _self: Any, func: Any, types: tuple[type, ...], args: Any = (), kwargs: Any = None
) -> Any:
    if is_tracing():
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))
    return dispatch(func, types, args, kwargs or {})


class _InstanceHook:
    __call__ = _torch_function

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (nn.Parameter, "__torch_function__")  # a copy gets the disabled one


INSTANCE_HOOK = _InstanceHook()


@traced
def _dispatching(name: str) -> Any:
    """For a method that nn.Parameter defines without asking ``__torch_function__``."""

    def method(self: Any, *args: Any) -> Any:
        def call(tensor: torch.Tensor) -> Any:
            return getattr(tensor, name)(*args)

        call.__name__ = name
        return dispatch(call, (), (self,), {})

    return method


@functools.cache
@traced
def watched_class(plain: Any) -> type:
    class LookAlike(type(plain)):  # type: ignore[misc]
        """Optimizers and dynamo choose their path by ``type(p) in (Tensor, Parameter)``."""

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is plain

        # In a dict it stays apart, or grouping by `type(p) is key` would leave tensors out.
        __hash__ = type.__hash__

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, plain)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return issubclass(subclass, plain)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return plain(*args, **kwargs)

    members = {name: _dispatching(name) for name in ("__reduce_ex__", "__deepcopy__", "__repr__")}
    members.update(
        __torch_function__=classmethod(_torch_function),
        __module__=plain.__module__,
        __slots__=(),
        _overrides_plain_class=plain,
    )
    return LookAlike(plain.__name__, (plain,), members)
