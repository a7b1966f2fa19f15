"""Give a watched tensor a ``__torch_function__``, by a look-alike subclass or on the instance."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from ...core.compile import is_tracing, trace_as_plain_tensor, traced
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
        return getattr, (nn.Parameter, "__torch_function__")  # a deep copy gets the disabled one


INSTANCE_HOOK = _InstanceHook()


@traced
def _dispatching(name: str) -> Any:
    """Return a method that calls ``dispatch``, as nn.Parameter's skips ``__torch_function__``."""

    def method(self: Any, *args: Any) -> Any:
        def call(tensor: torch.Tensor) -> Any:
            return getattr(tensor, name)(*args)

        call.__name__ = name
        return dispatch(call, (), (self,), {})

    return method


@functools.cache
@traced
def watched_class(plain: Any) -> type:
    """Return a subclass of ``plain`` that has our ``__torch_function__`` and passes for it."""

    class LookAlike(type(plain)):  # type: ignore[misc]
        """Optimizers and dynamo choose their path by ``type(p) in (Tensor, Parameter)``."""

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is plain

        # The class remains a dict key of its own, or code that groups tensors by
        # `type(p) is key` would leave some out.
        __hash__ = type.__hash__

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, plain)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return issubclass(subclass, plain)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return plain(*args, **kwargs)

    attributes = {
        name: _dispatching(name) for name in ("__reduce_ex__", "__deepcopy__", "__repr__")
    }
    attributes.update(
        __torch_function__=classmethod(_torch_function),
        __module__=plain.__module__,
        __slots__=(),
        _overrides_plain_class=plain,
    )
    watched = LookAlike(plain.__name__, (plain,), attributes)
    trace_as_plain_tensor(watched, plain)
    return watched
