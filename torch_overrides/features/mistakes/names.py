"""Name weights in a warning."""

from __future__ import annotations

from torch import nn

from ...core.registry import UNITS


def name_of(holder: nn.Module, name: str) -> str:
    return f"{UNITS.path(holder)}.{name}"


def name_all(names: list[str]) -> str:
    others = len(names) - 1
    return names[0] + (f" (and {others} more)" if others else "")
