"""Make the order in which a sharded model is touched irrelevant to the result.

Importing this package patches FSDP as soon as FSDP itself is imported. Only the
names in ``__all__`` are public.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from _torch_overrides_switch import read_switch

from .patching.activation import OverrideStatus, apply, revert, status
from .patching.settings import MistakeWarning, honour_warning_options

if TYPE_CHECKING:
    from .features.calls import get_full_parameter, register_fsdp_forward_method
    from .features.clipping import clip_grad_norm_
    from .features.diagnose import diagnose
    from .features.kept import reshard
    from .features.make_root import make_root, no_sync
    from .features.parts import get_part_state_dict, set_part_state_dict
    from .features.summon import summon_full_params

__version__ = "0.4.0"
__all__ = [
    "MistakeWarning",
    "OverrideStatus",
    "apply",
    "clip_grad_norm_",
    "diagnose",
    "get_full_parameter",
    "get_part_state_dict",
    "make_root",
    "no_sync",
    "register_fsdp_forward_method",
    "reshard",
    "revert",
    "set_part_state_dict",
    "status",
    "summon_full_params",
]

# These need torch, so they load on first use.
_LAZY = {
    "clip_grad_norm_": ".features.clipping",
    "diagnose": ".features.diagnose",
    "get_full_parameter": ".features.calls",
    "get_part_state_dict": ".features.parts",
    "make_root": ".features.make_root",
    "no_sync": ".features.make_root",
    "register_fsdp_forward_method": ".features.calls",
    "reshard": ".features.kept",
    "set_part_state_dict": ".features.parts",
    "summon_full_params": ".features.summon",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # FSDP first: its import hook loads the same modules and must not find them half-made.
    importlib.import_module("torch.distributed.fsdp")
    return getattr(importlib.import_module(_LAZY[name], __name__), name)


honour_warning_options()
if read_switch() is not False:
    apply()
