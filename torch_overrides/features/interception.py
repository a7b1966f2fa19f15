"""Send a module's call, or one of its methods, through a handler.

An *interceptor* is a callable in the module's ``__dict__``, under the name of the method that it
hides. To intercept ``module(...)`` itself, hooks included, the name is ``_compiled_call_impl``:
nn.Module calls that attribute, if it is set, in place of its own ``_call_impl``.

The interceptor calls ``handler(module, body, tensors)``. ``tensors`` lists the arguments that hold
tensors, and ``body(tensors)`` runs the original method with those in their places. So a handler can
unshard weights, and move or cast the inputs, without knowing the method's signature. The handler
of inner calls is in inner_calls.py.

Copies and pickles of the module get no interceptor, and compiled code passes through it.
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
"""The name under which a module's whole call is intercepted."""
Handler = Callable[[nn.Module, Body, list[Any]], Any]
"""Called with the module, its method, and the arguments that hold tensors."""
AROUND_HOOKS: list[Callable[..., Any]] = []
"""Functions that wrap the call of a module with forward hooks; see hooked_activations.py.
Each takes the module, its call, whether that call is compiled, and then the call's arguments."""


class Interceptor:
    """Stands in for one method of one module, and sends its calls to ``handler``."""

    def __init__(
        self, module: nn.Module, name: str, handler: Handler | None, owner: UnitRef | None
    ) -> None:
        self.__self__, self.name = module, name
        self.handler = handler
        """None if the module's call is intercepted only because it has hooks."""
        self.owner = owner
        """The unit that owns the module's weights, if the user did not ask for the handler. The
        handler is then skipped under tracing, and where the module can run as it is, as it can
        inside that unit's forward."""
        self.previous: Any = module.__dict__.get(name)
        """What the module's ``__dict__`` had under this name before, if anything."""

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
        """Run what the module would have run without this interceptor."""
        raise NotImplementedError

    def remove_from(self, module: nn.Module) -> None:
        del module.__dict__[self.name]
        if self.previous is not None:
            module.__dict__[self.name] = self.previous


class _CallInterceptor(Interceptor):
    """Intercepts ``module(...)``. After ``module.compile()``, ``previous`` is the compiled call."""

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
        """Become None in a copy. nn.Module leaves this attribute out, but nn.RNN does not."""
        return type(None), ()


class _MethodInterceptor(Interceptor):
    """Intercepts one named method, such as ``forward`` or ``generate``."""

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

    # The methods below make the interceptor look like the method that it hides, to code that
    # inspects, scripts or exports a module.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Dynamo reads a real method's fields in C, so it must be told the real class.
        is_dynamo_asking = TracingContext.try_get() is not None
        return _MethodInterceptor if is_dynamo_asking else type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name == "__deepcopy__" or "__wrapped__" not in self.__dict__:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    @functools.cached_property
    def __func__(self) -> Callable[..., Any]:
        """Return an unbound function that still intercepts. accelerate wraps ``__func__``."""
        inner = self._inner().__func__

        @functools.wraps(inner)
        def function(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_own = module is self.__self__ and not is_tracing()
            return self(*args, **kwargs) if is_own else inner(module, *args, **kwargs)

        function.__signature__ = inspect.signature(inner)  # type: ignore[attr-defined]
        return function

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        # A copy holds no sharded weights, so it gets the plain method, bound to itself.
        return operator.getitem, ((self._inner(),), 0)

    def _inner(self) -> Any:
        """Return the bound method that this interceptor hides."""
        if self.previous is not None:
            return self.previous
        cls = type(self.__self__)  # looked up each time, since sharding changes the class
        return inspect.getattr_static(cls, self.name).__get__(self.__self__, cls)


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
    """Return whether ``module`` is an FSDP1 wrapper."""
    unit = UNITS.of(module)
    return unit is not None and unit.module is not module and len(unit.modules) == 1


def defines(module: nn.Module, name: str) -> bool:
    """Return whether ``module`` has the method itself. An FSDP1 wrapper only forwards look-ups."""
    method = module.__dict__.get(name) or getattr(type(module), name, None)
    return callable(method) and not is_wrapper(module)
