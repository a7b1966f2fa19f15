"""On a torch that has the first patch of ``patches/``, turn that patch off.

The patch refuses to train through a part, which the overrides get right.
"""

from __future__ import annotations

from torch.distributed.fsdp import _runtime_utils

from ..core.registry import UNITS
from ..patching.patcher import Function, Patcher
from .unit import Fsdp1Unit


def install(patcher: Patcher) -> None:
    if hasattr(_runtime_utils, "_demote_saved_roots"):
        for name in ("_demote_saved_roots", "_check_forward_without_root"):
            patcher.wrap(_runtime_utils, name, _skip)
    if hasattr(_runtime_utils, "_parent_state"):  # the patch as release 0.2 had it
        patcher.wrap(_runtime_utils, "_parent_state", _skip, takes=["state"])
        for fsdp in (
            unit.fsdp for unit in UNITS.all(Fsdp1Unit)
        ):  # those that were used before we applied
            if fsdp._initialized_early:
                fsdp._is_root = True
            fsdp._initialized_early, fsdp._late_root_ref = False, None


def _skip(original: Function) -> Function:
    """Replace a function of the patch with one that does nothing."""

    def skipped(*_args: object) -> None:
        return None

    return skipped
