"""Send one method of one module through a runner, unseen by copies and pickles."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

from torch import nn

from ._compile import is_compiling, never_compile_alone
from ._torch_helpers import call_through

Runner = Callable[[Any, Callable[[list[Any]], Any], list[Any]], Any]
"""Called with a module, its method as a function of the tensor arguments, and those arguments."""


class Routed:
    """Stands in a module's ``__dict__`` for the method."""

    def __init__(self, module: nn.Module, name: str, runner: Runner) -> None:
        functools.update_wrapper(self, getattr(module, name), updated=())
        self.__self__, self.name, self.runner = module, name, runner
        self.previous = module.__dict__.get(name)

    def inner(self) -> Any:
        if self.previous is not None:
            return self.previous
        kind = type(self.__self__)  # looked up each time, since sharding changes the class
        return inspect.getattr_static(kind, self.name).__get__(self.__self__, kind)

    @never_compile_alone
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_through(self, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy holds no sharded weights, so it gets the plain method, bound to itself.
        return operator.getitem, ((self.inner(),), 0)


class TracedThrough(Routed):
    """For a method that was not registered: compiled code that calls it sees no difference."""

    @never_compile_alone
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return self.__wrapped__(*args, **kwargs)  # type: ignore[attr-defined]
        return call_through(self, args, kwargs)


def route(module: nn.Module, name: str, runner: Runner, kind: type[Routed] = Routed) -> None:
    """Make ``module.name(...)`` go through ``runner``. Repeats are harmless."""
    if not _is_routed(module, name, runner):
        module.__dict__[name] = kind(module, name, runner)


def unroute(module: nn.Module, name: str, runner: Runner) -> None:
    if _is_routed(module, name, runner):
        previous = module.__dict__.pop(name).previous
        if previous is not None:
            module.__dict__[name] = previous


def _is_routed(module: nn.Module, name: str, runner: Runner) -> bool:
    method = module.__dict__.get(name)
    return isinstance(method, Routed) and method.runner is runner
