"""Refuse a copy that would still call into the original.

``copy.deepcopy`` does not copy functions. If a trainer has set ``model.forward`` to a closure over
the model, the copy's ``forward`` is that same closure, and computes with the original's weights.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..core.registry import UNITS, unwrapped_path
from ..core.units import Memo


def refuse_closures(copied: nn.Module, memo: Memo) -> None:
    """Raise RuntimeError if a function in an attribute or a hook refers to what was copied."""
    seen: set[int] = set()
    for path, module in copied.named_modules():
        for name, value in vars(module).items():
            if _refers_to_an_original(value, memo, seen):
                attribute = ".".join([*unwrapped_path(path.split(".")), name]).lstrip(".")
                raise RuntimeError(
                    f"torch_overrides: cannot copy {UNITS.path(copied)}, because its attribute "
                    f"{attribute!r} holds a function that refers to the model, so the copy would "
                    "compute with the original's weights. Copy the model before that function is "
                    "set, or have the function take the module as an argument, as a hook or a "
                    "types.MethodType does."
                )


def check_when_finished(memo: Memo) -> bool:
    """Have the plain module whose copy has led to a unit, if any, checked once it is complete."""
    unfinished = (new for new in memo.values() if isinstance(new, nn.Module) and not vars(new))
    if (top := next(unfinished, None)) is None:
        return False

    def __setstate__(state: dict[str, Any]) -> None:
        del vars(top)["__setstate__"]
        top.__setstate__(state)
        refuse_closures(top, memo)

    vars(top)["__setstate__"] = __setstate__
    return True


def _refers_to_an_original(value: object, memo: Memo, seen: set[int]) -> bool:
    stack = [value]
    while stack:
        value = stack.pop()
        if isinstance(value, (nn.Module, nn.Parameter)):
            if memo.get(id(value), value) is not value:
                return True
        elif id(value) not in seen:
            seen.add(id(value))
            stack += _held_by(value)
    return False


def _held_by(value: Any) -> list[object]:
    """Return what a container or a callable holds. Other objects are taken to be only data."""
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, (list, tuple)):
        return list(value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.FunctionType):
        return [value.__defaults__, value.__kwdefaults__, *_variables_of(value)]
    if callable(value) and not isinstance(value, type):
        return list(getattr(value, "__dict__", {}).values())
    return []


def _variables_of(function: types.FunctionType) -> Iterator[object]:
    """Yield the function's closure, and its globals apart from what other files define."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents
    for name in _names_in(function.__code__):
        value = function.__globals__.get(name)
        if not isinstance(value, types.FunctionType) or value.__globals__ is function.__globals__:
            yield value


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)
