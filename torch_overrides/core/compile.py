"""Have torch.compile skip our wrappers, as it skips the FSDP code that they wrap."""

from __future__ import annotations

import functools
from pathlib import Path
from types import CodeType, ModuleType

import torch
import wrapt

from ..patching.patcher import Function

is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
is_tracing = getattr(torch.compiler, "is_dynamo_compiling", is_compiling)
"""Cheaper, and true only in code that dynamo is tracing."""

_traced_modules: set[str] = set()
_traced_functions: list[CodeType] = []


def traced(function: Function) -> Function:
    """Mark a function that compiled code may call, and whose graph it must not break.

    Dynamo then traces into its file, but never compiles the function when eager code calls it.
    """
    _traced_modules.add(function.__module__)
    _traced_functions.append(function.__code__)
    return function


@functools.cache
def keep_wrappers_out_of_graphs() -> None:
    """Call once a unit exists. Any earlier, dynamo may be halfway through importing FSDP."""
    wrapt.register_post_import_hook(_skip_wrappers, "torch._dynamo")


def _skip_wrappers(dynamo: ModuleType) -> None:
    for code in _traced_functions:
        dynamo.eval_frame.skip_code(code)
    rules = getattr(dynamo, "skipfiles", None) or dynamo.trace_rules
    package = Path(__file__).parents[1]
    for path in package.glob("*/**/[!_]*.py"):
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        if name not in _traced_modules:
            rules.SKIP_DIRS.append(path.as_posix())
    rules._recompile_re()  # once: rules.add() would do it for each file, which takes a second
