"""Refuse a public call when the override that it needs for this model is not in place."""

from __future__ import annotations

from torch import nn

from ..core.registry import UNITS
from ..patching.activation import ACTIVATION, require_active, status

_API_CLASS_NAMES = ("FullyShardedDataParallel", "FSDPModule")


def require_for(model: nn.Module, caller: str, fsdp1: str, fsdp2: str) -> None:
    """Raise unless the overrides that the public function ``caller`` needs for ``model`` work.

    ``fsdp1`` and ``fsdp2`` name the override that it needs on each API.
    """
    if not isinstance(model, nn.Module):
        return
    units = [*UNITS.within(model), *UNITS.ancestors(model)]
    needed = {fsdp2 if unit.has_dtensors else fsdp1 for unit in units}
    # Tell the API by class, since the registry has no units that were made with the overrides off.
    unknown = [module for module in UNITS.plain(model) if module not in UNITS]
    classes = {base.__name__ for module in unknown for base in type(module).__mro__}
    missed = [name for name, cls in zip((fsdp1, fsdp2), _API_CLASS_NAMES) if cls in classes]
    is_missed = missed or (not units and vars(model).get("_is_fsdp_managed_module"))
    if not units and not missed and (is_missed or not ACTIVATION.is_active(fsdp2)):
        needed = {name for name in (fsdp1, fsdp2) if status()[name].state != "absent"}
    for name in sorted({*needed, *missed}):
        require_active(name, caller)
    if is_missed:
        raise RuntimeError(
            f"torch_overrides.{caller} cannot take this {type(model).__name__}, which was sharded "
            "while the overrides were off. Import torch_overrides before sharding it."
        )
