"""On a torch that has the first patch of ``patches/``, turn that patch off.

The patch refuses to train through a part, which the overrides get right.
"""

from __future__ import annotations

from torch.distributed.fsdp import _runtime_utils

from ..patching.patcher import Function, Patcher


def install(patcher: Patcher) -> None:
    if hasattr(_runtime_utils, "_demote_saved_roots"):
        for name in ("_demote_saved_roots", "_check_forward_without_root"):
            patcher.wrap(_runtime_utils, name, _skip)


def _skip(original: Function) -> Function:
    """Replace a function of the patch with one that does nothing."""

    def skipped(*_args: object) -> None:
        return None

    return skipped
