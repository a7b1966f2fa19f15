"""Find the weights of a part that live in the flat parameter of a unit outside it."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn
from torch.distributed.fsdp._common_utils import clean_tensor_name

from .._hierarchy import FSDP1_UNITS as UNITS
from .roles import Unit


class OuterWeight(NamedTuple):
    key: str
    """Its key in the part's state dict."""
    holder: nn.Module
    name: str
    position: int
    """Its position among the flat parameter's parameters; tied weights share one."""


def outer_weights(part: nn.Module) -> list[tuple[Unit, list[OuterWeight]]]:
    """Return each unit outside ``part`` that owns weights of it, with those weights."""
    owners = [unit for unit in UNITS.owners_outside(part) if unit._handle is not None]
    if not owners:
        return []
    prefixes: dict[int, list[str]] = {}
    for path, module in part.named_modules(remove_duplicate=False):
        prefixes.setdefault(id(module), []).append(clean_tensor_name(f"{path}." if path else ""))
    found = []
    for owner in owners:
        flat_param = owner._handle.flat_param
        slots = [
            (info.module, info.param_name, at) for at, info in enumerate(flat_param._param_infos)
        ]
        positions = {(id(module), name): at for module, name, at in slots}
        slots += [
            (info.module, info.param_name, positions[id(info.prim_module), info.prim_param_name])
            for info in flat_param._shared_param_infos
        ]
        weights = [
            OuterWeight(prefix + name, module, name, at)
            for module, name, at in slots
            for prefix in prefixes.get(id(module), ())
        ]
        if weights:
            found.append((owner, weights))
    return found
