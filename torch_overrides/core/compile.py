"""Have torch.compile skip our wrappers, as it skips FSDP's code, and accept our tensor classes."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import torch
import wrapt

from ..patching.patcher import Function

is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
is_tracing = getattr(torch.compiler, "is_dynamo_compiling", is_compiling)
"""Cheaper than ``is_compiling``, and true only in code that dynamo is tracing."""

_traced_modules: set[str] = set()


def traced(function: Function) -> Function:
    """Mark a function that compiled code may call, and whose graph it must not break.

    Dynamo then traces into its file, but compiles no function of it that eager code calls.
    """
    _traced_modules.add(function.__module__)
    return function


@functools.cache
def keep_wrappers_out_of_graphs() -> None:
    """Put our files on dynamo's skip list, as soon as dynamo is imported.

    Call this once a unit exists. Any earlier, dynamo may be halfway through importing FSDP.
    """
    wrapt.register_post_import_hook(_skip_wrappers, "torch._dynamo")


def _skip_wrappers(dynamo: ModuleType) -> None:
    for name in _traced_modules:
        for code in _code_in(vars(sys.modules[name]).values(), name):
            dynamo.eval_frame.skip_code(code)
    rules = getattr(dynamo, "skipfiles", None) or dynamo.trace_rules
    package = Path(__file__).parents[1]
    for path in package.glob("*/**/*.py"):
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        if name not in _traced_modules:
            rules.SKIP_DIRS.append(path.as_posix())
    rules._recompile_re()  # once: rules.add() would do it for each file, which takes a second


def trace_as_plain_tensor(subclass: type, plain: type) -> None:
    """Have dynamo take instances of ``subclass`` for ``plain`` ones, once it is imported.

    Newer releases trace any tensor subclass. Older ones choose by a table of exact types, and break
    the graph at every use of a tensor whose type is not in it.
    """

    def wrap_tensor(builder: Any, tensor: torch.Tensor) -> Any:
        # The fake tensor that dynamo makes here counts as a parameter only by the exact type.
        tensor.__class__ = plain
        try:
            return builder.wrap_tensor(tensor)
        finally:
            tensor.__class__ = subclass

    def add_to_table(dynamo: ModuleType) -> None:
        if hasattr(dynamo.config, "nontraceable_tensor_subclasses"):
            return
        for trace_numpy in (False, True):  # torch 2.6 has a table for each
            with dynamo.config.patch(trace_numpy=trace_numpy):
                dynamo.variables.builder.VariableBuilder._type_dispatch()[subclass] = wrap_tensor

    wrapt.register_post_import_hook(add_to_table, "torch._dynamo")


def _code_in(values: Iterable[object], module: str) -> Iterator[CodeType]:
    """Yield the code of a module's functions and methods, with the functions inside them."""
    for value in values:
        if isinstance(value, CodeType):
            yield value
            yield from _code_in(value.co_consts, module)
        elif getattr(value, "__module__", None) == module:
            if isinstance(value, type):
                yield from _code_in(vars(value).values(), module)
            elif inspect.isfunction(function := inspect.unwrap(value)):  # type: ignore[arg-type]
                yield from _code_in([function.__code__], module)
