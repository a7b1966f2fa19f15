"""Send a module's call, or one of its methods, through a handler.

An *interceptor* stands in the module's ``__dict__`` under the method's name. For the whole call,
hooks included, that name is ``_compiled_call_impl``, through which nn.Module lets its call be
replaced. Copies and pickles of the module get no interceptor, and compiled code passes through it.
"""

from __future__ import annotations

import functools
import inspect
import operator
import types
from collections.abc import Callable
from typing import Any

from torch import nn
from torch._guards import TracingContext
from torch.nn.modules.module import _global_forward_hooks

from ..core.compile import is_tracing, traced
from ..core.registry import UNITS
from ..core.tensors import call_with_tensors_apart
from ..core.unit.calls import Body, UnitRef

CALL = "_compiled_call_impl"
Handler = Callable[[Any, Body, list[Any]], Any]
"""Called with the module, its method, and the arguments that hold tensors."""
AROUND_HOOKS: list[Callable[..., Any]] = []
"""What runs the call of a module that has forward hooks; see hooked_activations.py."""


class Interceptor:
    def __init__(
        self, module: nn.Module, name: str, handler: Handler | None, owner: UnitRef | None
    ) -> None:
        self.__self__, self.name = module, name
        self.handler = handler
        """None if the module's call is intercepted only because it has hooks."""
        self.owner = owner
        """Given if the user did not ask for the handler. It is skipped in this unit's forward."""
        self.previous: Any = module.__dict__.get(name)

    @traced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        owner = self.owner
        is_needless = owner is not None and (
            is_tracing() or owner.unit is None or owner.unit.calls.can_run_directly()
        )
        if is_needless or self.handler is None:
            return self.call_original(*args, **kwargs)
        return call_with_tensors_apart(
            self.handler, self.__self__, self.call_original, args, kwargs
        )

    def call_original(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def remove_from(self, module: nn.Module) -> None:
        del module.__dict__[self.name]
        if self.previous is not None:
            module.__dict__[self.name] = self.previous


class _CallInterceptor(Interceptor):
    """``previous`` is the compiled call, after ``module.compile()``."""

    @traced
    def call_original(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.__self__
        call = self.previous or module._call_impl
        has_hooks = module._forward_hooks or module._forward_pre_hooks or _global_forward_hooks
        if has_hooks and not is_tracing():
            for around in AROUND_HOOKS:
                call = functools.partial(around, module, call, self.previous is not None)
        return call(*args, **kwargs)

    def __bool__(self) -> bool:
        """PEFT reads this attribute's truth to tell whether the module is compiled."""
        return self.previous is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # for modules such as nn.RNN, which copy this attribute too


class _MethodInterceptor(Interceptor):
    def __new__(cls, *args: Any) -> Any:
        # weakref.WeakMethod rebuilds a method as type(method)(function, instance).
        return types.MethodType(*args) if len(args) == 2 else super().__new__(cls)

    def __init__(
        self, module: nn.Module, name: str, handler: Handler | None, owner: UnitRef | None
    ) -> None:
        functools.update_wrapper(self, getattr(module, name), updated=())
        super().__init__(module, name, handler, owner)
        self.is_a_plain_method = (
            inspect.isfunction(inspect.getattr_static(module, name)) and not self.previous
        )

    @traced
    def call_original(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_a_plain_method:
            return getattr(type(self.__self__), self.name)(self.__self__, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    # The rest makes it pass for the method, with code that inspects, scripts or exports a module.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Dynamo reads a real method's fields in C, so it is told the truth.
        is_dynamo_asking = TracingContext.try_get() is not None
        return _MethodInterceptor if is_dynamo_asking else type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name == "__deepcopy__" or "__wrapped__" not in self.__dict__:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    @functools.cached_property
    def __func__(self) -> Callable[..., Any]:
        """For libraries that wrap a method by taking it apart, as accelerate does."""
        inner = self._inner().__func__

        @functools.wraps(inner)
        def function(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_own = module is self.__self__ and not is_tracing()
            return self(*args, **kwargs) if is_own else inner(module, *args, **kwargs)

        function.__signature__ = inspect.signature(inner)  # type: ignore[attr-defined]
        return function

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        # A copy holds no sharded weights, so it gets the plain method, bound to itself.
        return operator.getitem, ((self._inner(),), 0)

    def _inner(self) -> Any:
        if self.previous is not None:
            return self.previous
        kind = type(self.__self__)  # looked up each time, since sharding changes the class
        return inspect.getattr_static(kind, self.name).__get__(self.__self__, kind)


def interceptor_at(module: nn.Module, name: str) -> Interceptor | None:
    found = module.__dict__.get(name)
    return found if isinstance(found, Interceptor) else None


def intercept(
    module: nn.Module, name: str, handler: Handler | None, owner: UnitRef | None = None
) -> None:
    """Make ``module.name(...)`` go through ``handler``. Repeats are harmless.

    A method may have several handlers. The whole call, ``CALL``, keeps the first that it is given.
    """
    present = interceptor_at(module, name)
    if name != CALL:
        if present is None or present.handler is not handler:
            module.__dict__[name] = _MethodInterceptor(module, name, handler, owner)
    elif present is None:
        module.__dict__[name] = _CallInterceptor(module, name, handler, owner)
    elif present.handler is None:
        present.handler, present.owner = handler, owner


def stop_intercepting(module: nn.Module, name: str, handler: Handler | None) -> None:
    if (present := interceptor_at(module, name)) is not None and present.handler is handler:
        present.remove_from(module)


def is_wrapper(module: nn.Module) -> bool:
    unit = UNITS.of(module)
    return unit is not None and unit.module is not module and len(unit.modules) == 1


def defines(module: nn.Module, name: str) -> bool:
    """False for an FSDP1 wrapper, which only forwards the look-up."""
    method = module.__dict__.get(name) or getattr(type(module), name, None)
    return callable(method) and not is_wrapper(module)
