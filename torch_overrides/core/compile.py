"""Tell whether torch.compile is tracing, and mark the functions that it may trace."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType

import torch

from ..patching.patcher import Function

is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
is_tracing = getattr(torch.compiler, "is_dynamo_compiling", is_compiling)
"""Cheaper than ``is_compiling``, and true only in code that dynamo is tracing."""

TRACED_MODULES: set[str] = set()


def traced(function: Function) -> Function:
    """Mark a function that compiled code may call, and whose graph it must not break.

    Dynamo then traces into its file, but compiles no function of it that eager code calls.
    """
    TRACED_MODULES.add(function.__module__)
    return function


TRACED_CODE: list[CodeType] = []
CODE_LISTENERS: list[Callable[[CodeType], None]] = []


def traced_code(code: CodeType) -> CodeType:
    """As ``traced``, for code that was made while the program runs."""
    TRACED_CODE.append(code)
    for listener in CODE_LISTENERS:
        listener(code)
    return code
