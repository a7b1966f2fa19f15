"""Have torch.compile skip our wrappers, as it skips the FSDP code that they wrap."""

from __future__ import annotations

import functools
import pkgutil
from pathlib import Path
from types import CodeType, ModuleType

import torch
import wrapt

from ._patching import Function

is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling

_SKIPPED = (
    "fsdp2",
    "rootless",
    "_forward_methods",
    "_hierarchy",
    "_meeting",
    "_patching",
    "_torch_helpers",
)
# Like _stale_weights, this runs for models without FSDP too, and must not break their graphs.
_TRACED_IN_FSDP1 = "part_state"


_inlined_only: list[CodeType] = []


def never_compile_alone(function: Function) -> Function:
    """Let compiled code trace into ``function``, but run it eagerly when eager code calls it."""
    _inlined_only.append(function.__code__)
    return function


@functools.cache
def keep_wrappers_out_of_graphs() -> None:
    """Call once a unit exists. Any earlier, dynamo may be halfway through importing FSDP."""
    wrapt.register_post_import_hook(_skip_wrappers, "torch._dynamo")


def _skip_wrappers(dynamo: ModuleType) -> None:
    for code in _inlined_only:
        dynamo.eval_frame.skip_code(code)
    fsdp1 = pkgutil.iter_modules([str(Path(__file__).with_name("fsdp1"))])
    names = [*_SKIPPED, *(f"fsdp1.{each.name}" for each in fsdp1 if each.name != _TRACED_IN_FSDP1)]
    for rules_name in ("trace_rules", "skipfiles"):
        add = getattr(getattr(dynamo, rules_name, None), "add", None)
        if add is not None:
            for name in names:
                add(f"{__package__}.{name}")
            return
