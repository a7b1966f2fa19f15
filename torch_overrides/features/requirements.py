"""Refuse a public call when the override that it needs for this model is not in place."""

from __future__ import annotations

from torch import nn

from ..core.registry import UNITS, walk
from ..patching.activation import ACTIVATION, require_working, status

_API_CLASS_NAMES = ("FullyShardedDataParallel", "FSDPModule")


def require_for(model: nn.Module, caller: str, fsdp1: str, fsdp2: str) -> None:
    """Raise unless the overrides that the public function ``caller`` needs for ``model`` work.

    ``fsdp1`` and ``fsdp2`` name the override that it needs on each API.
    """
    if ACTIVATION.is_working(fsdp1) and ACTIVATION.is_working(fsdp2):
        return
    modules = walk(model) if isinstance(model, nn.Module) else []
    modules += [unit.modules[0] for unit in UNITS.ancestors(*modules[:1])]
    # Tell the API by class, since the registry has no units of an API whose overrides are off.
    classes = {base.__name__ for module in modules for base in type(module).__mro__}
    needed = [name for name, cls in zip((fsdp1, fsdp2), _API_CLASS_NAMES) if cls in classes]
    is_managed = any("_is_fsdp_managed_module" in vars(module) for module in modules)
    if not needed and (is_managed or not ACTIVATION.is_working(fsdp2)):
        needed = [name for name in (fsdp1, fsdp2) if status()[name].state != "absent"]
    for name in needed:
        require_working(name, caller)
