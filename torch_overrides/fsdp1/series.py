"""On a torch that has the first patch of ``patches/``, set that patch aside.

It refuses to train through a part, which the overrides get right.
"""

from __future__ import annotations

from typing import Any

from torch.distributed.fsdp import _runtime_utils

from ..core.registry import UNITS
from ..patching.patcher import Function, Patcher
from .unit import Fsdp1Unit


def install(patcher: Patcher) -> None:
    if not hasattr(_runtime_utils, "_parent_state"):
        return
    patcher.wrap(_runtime_utils, "_parent_state", _find_no_parent, takes=["state"])
    for fsdp in (unit.fsdp for unit in UNITS.all(Fsdp1Unit)):  # touched before we applied
        if fsdp._initialized_early:
            fsdp._is_root = True
        fsdp._initialized_early, fsdp._late_root_ref = False, None


def _find_no_parent(original: Function) -> Function:
    """The patch acts only on a unit whose parent it finds."""

    def _parent_state(state: Any) -> None:
        return None

    return _parent_state
