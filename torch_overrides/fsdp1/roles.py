"""What we remember about an FSDP1 unit, and how a nested one stands in for the root."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.fsdp import _traversal_utils

from .._hierarchy import FSDP1_UNITS as UNITS

Unit = Any  # a FullyShardedDataParallel, whose private attributes torch does not type
ROLE = "_overrides_role"
PASSES = "_overrides_passes"


@dataclass
class Role:
    nested: bool = False
    """Whether another unit enclosed this one when we last looked."""
    was_nested: bool = False
    """Decides the collectives, since ``nested`` follows each rank's garbage collector."""
    leads: bool = False
    """Whether this unit initialised itself, and no enclosing unit has adopted it since."""
    entered: bool = False
    """Whether a forward has ever entered through this unit."""
    announced: bool = False
    """Whether ``check_is_root()`` has named this unit the root."""
    reused: bool = False
    """Whether several entries await a backward through this unit."""
    entry_dtypes: set[tuple[torch.dtype, ...]] = field(default_factory=set)
    """Input dtypes of the direct calls that activation checkpointing may repeat."""
    checked_at: int = -1
    listed_at: int = -1


def role_of(unit: Unit) -> Role:
    # Through __dict__, because FSDP forwards unknown attributes to the module it wraps.
    role = unit.__dict__.get(ROLE)
    if role is None:
        role = unit.__dict__[ROLE] = Role()
    return role


def subtree(unit: Unit) -> list[Unit]:
    """Return ``unit`` and the units below it, and keep torch's own lists of them current."""
    role = role_of(unit)
    if role.listed_at != UNITS.epoch:
        role.listed_at = UNITS.epoch
        below = _traversal_utils._get_fsdp_states(unit)
        unit._all_fsdp_states = [each for each in below if takes_in(unit, each)]
        unit._all_handles = handles_of(unit._all_fsdp_states)
    return unit._all_fsdp_states


def takes_in(outer: Unit, inner: Unit) -> bool:
    """Whether ``inner`` was in place when ``outer`` initialised, or ``outer`` has yet to."""
    passes = outer._exec_order_data.__dict__.get(PASSES)
    if inner is outer or outer._is_root is None or passes is None or passes.members is None:
        return True
    return inner in passes.members


def is_nested(unit: Unit) -> bool:
    return any(takes_in(parent, unit) for parent in UNITS.parents(unit))


def handles_of(units: list[Unit]) -> list[Any]:
    return [unit._handle for unit in units if unit._handle is not None]


@contextlib.contextmanager
def acting_as_root(unit: Unit, units: list[Unit] | None = None) -> Iterator[None]:
    """Let torch's root-only code run on ``unit``, over ``units`` (default: its subtree)."""
    subtree(unit)
    attributes = unit.__dict__
    borrowed: dict[str, Any] = {"_is_root": True}
    if units is not None:
        borrowed.update(_all_fsdp_states=units, _all_handles=handles_of(units))
    saved = {name: attributes[name] for name in borrowed}
    attributes.update(borrowed)
    try:
        yield
    finally:
        attributes.update(saved)
