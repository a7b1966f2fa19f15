"""Have torch.compile skip our wrappers, as it skips FSDP's own code."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import torch._dynamo
from torch._dynamo import eval_frame

from ..core.registry import UNITS
from ..patching.patcher import CODE_LISTENERS, TRACED_CODE, TRACED_MODULES, Patcher

rules: Any = getattr(torch._dynamo, "skipfiles", None) or torch._dynamo.trace_rules


def install(patcher: Patcher) -> None:
    # Not before there is a unit: by then the overrides have been imported, and marked their files.
    skip_once = functools.cache(functools.partial(_skip_our_files, patcher))
    patcher.on_revert(UNITS.subscribe(lambda _: skip_once()))


def _skip_our_files(patcher: Patcher) -> None:
    for name in TRACED_MODULES:
        for code in _code_in(vars(importlib.import_module(name)).values(), name):
            eval_frame.skip_code(code)
    for code in TRACED_CODE:
        eval_frame.skip_code(code)
    CODE_LISTENERS.append(eval_frame.skip_code)
    patcher.on_revert(CODE_LISTENERS.clear)
    package = Path(__file__).parents[1]
    patcher.on_revert(rules._recompile_re)
    for path in package.glob("*/**/*.py"):
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        if name not in TRACED_MODULES:
            rules.SKIP_DIRS.append(path.as_posix())
            patcher.on_revert(functools.partial(rules.SKIP_DIRS.remove, path.as_posix()))
    rules._recompile_re()  # once: rules.add() would do it for each file, which takes a second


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
