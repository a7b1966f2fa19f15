"""Send one method of one module through a runner, unseen by copies and pickles."""

from __future__ import annotations

import functools
import inspect
import operator
import types
from collections.abc import Callable
from typing import Any

from torch import nn
from torch._guards import TracingContext

from ..core.compile import is_tracing, traced
from ..core.registry import UNITS
from ..core.tensors import call_with_tensors_apart
from ..core.unit import Anchor, Work

Runner = Callable[[Any, Work, list[Any]], Any]
"""Called with the module, its method, and the arguments that hold tensors."""


class Routed:
    """Stands in a module's ``__dict__`` for the method."""

    def __new__(cls, *args: Any) -> Any:
        # weakref.WeakMethod rebuilds a method as type(method)(function, instance).
        return types.MethodType(*args) if len(args) == 2 else super().__new__(cls)

    def __init__(self, module: nn.Module, name: str, runner: Runner, owner: Anchor | None) -> None:
        functools.update_wrapper(self, getattr(module, name), updated=())
        self.__self__, self.name, self.runner = module, name, runner
        self.previous = module.__dict__.get(name)
        self.is_a_plain_method = (
            inspect.isfunction(inspect.getattr_static(module, name)) and not self.previous
        )
        self.owner = owner
        """Given if the user did not ask for the routing, to hide it in this unit's forward."""

    @traced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        owner = self.owner
        if owner is None or not (is_tracing() or owner.unit is None or owner.unit.needs_no_help()):
            return call_with_tensors_apart(self.runner, self.__self__, self._inner, args, kwargs)
        if self.is_a_plain_method:
            return getattr(type(self.__self__), self.name)(self.__self__, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    # The rest makes it pass for the method, with code that inspects, scripts or exports a module.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Dynamo reads a real method's fields in C, so it is told the truth.
        is_dynamo_asking = TracingContext.try_get() is not None
        return Routed if is_dynamo_asking else type(self.__wrapped__)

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


def route(module: nn.Module, name: str, runner: Runner, owner: Anchor | None = None) -> None:
    """Make ``module.name(...)`` go through ``runner``. Repeats are harmless."""
    if not _is_routed(module, name, runner):
        module.__dict__[name] = Routed(module, name, runner, owner)


def unroute(module: nn.Module, name: str, runner: Runner) -> None:
    if _is_routed(module, name, runner):
        previous = module.__dict__.pop(name).previous
        if previous is not None:
            module.__dict__[name] = previous


def is_wrapper(module: nn.Module) -> bool:
    unit = UNITS.of(module)
    return unit is not None and unit.module is not module and len(unit.modules) == 1


def defines(module: nn.Module, name: str) -> bool:
    """False for an FSDP1 wrapper, which only forwards the look-up."""
    method = module.__dict__.get(name) or getattr(type(module), name, None)
    return callable(method) and not is_wrapper(module)


def _is_routed(module: nn.Module, name: str, runner: Runner) -> bool:
    method = module.__dict__.get(name)
    return isinstance(method, Routed) and method.runner is runner
