"""Refuse a public call when the override that it needs for this model is not in place."""

from __future__ import annotations

from torch import nn

from ..core.registry import UNITS, walk
from ..patching.activation import ACTIVATION, require_working, status

_CLASSES = ("FullyShardedDataParallel", "FSDPModule")


def require_for(model: nn.Module, caller: str, fsdp1: str, fsdp2: str) -> None:
    """``fsdp1`` and ``fsdp2`` name the override that ``caller`` needs on each API."""
    if ACTIVATION.is_working(fsdp1) and ACTIVATION.is_working(fsdp2):
        return
    modules = walk(model) if isinstance(model, nn.Module) else []
    modules += [unit.modules[0] for unit in UNITS.ancestors(*modules[:1])]
    # By class, since the units of an API whose overrides are off are not on record.
    classes = {base.__name__ for module in modules for base in type(module).__mro__}
    needed = [name for name, cls in zip((fsdp1, fsdp2), _CLASSES) if cls in classes]
    is_managed = any("_is_fsdp_managed_module" in vars(module) for module in modules)
    if not needed and (is_managed or not ACTIVATION.is_working(fsdp2)):
        needed = [name for name in (fsdp1, fsdp2) if status()[name].state != "absent"]
    for name in needed:
        require_working(name, caller)
