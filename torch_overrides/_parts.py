"""Save and load one named part of a sharded model."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ._groups import Layout, layouts_around, raise_together, require_for
from ._hierarchy import FSDP1_UNITS, walk
from ._torch_helpers import is_dtensor, is_sharded_tensor
from .fsdp1.part_state import known_to_be_collective


def get_part_state_dict(model: nn.Module, name: str) -> dict[str, Any]:
    """Return the state dict of the submodule ``name``, whichever units own its weights.

    Every rank must call this. ``name`` and the keys are as in the unwrapped model.
    FSDP1 values follow the configured state-dict type; FSDP2 values are DTensors.
    """
    require_for(model, "get_part_state_dict", "fsdp1_part_state", "fsdp2_structure")
    part, _ = _find_part(model, name)
    with known_to_be_collective():
        return part.state_dict()


def set_part_state_dict(model: nn.Module, name: str, state: Mapping[str, Any]) -> None:
    """Load ``state``, as ``get_part_state_dict`` returns it, into the submodule ``name``.

    Every rank must call this. FSDP2 also takes full tensors. An unknown name, or
    a wrong key or shape on any rank, raises ``ValueError`` on all and changes nothing.
    """
    require_for(model, "set_part_state_dict", "fsdp1_part_state", "fsdp2_structure")
    part, layout = _find_part(model, name)
    with known_to_be_collective():
        with _returned_on_every_rank(part):
            current = part.state_dict()
        problem = _mismatch(state, current)
        raise_together(problem and f"Cannot load {name!r} of {_describe(model)}: {problem}", layout)
        for key in current:  # reused because it carries the modules' versions
            current[key] = _distribute_like(state[key], current[key])
        part.load_state_dict(current)


def _find_part(model: nn.Module, name: str) -> tuple[nn.Module, Layout | None]:
    part: Any = model
    for step in name.split(".") if name else ():
        part = getattr(part, step, None)  # FSDP, checkpoint and compile wrappers all forward this
    layout = next(iter(layouts_around(model)), None)
    found = isinstance(part, nn.Module)
    raise_together(None if found else f"{_describe(model)} has no submodule {name!r}", layout)
    return part, layout


def _describe(model: nn.Module) -> str:
    return type(model.module if model in FSDP1_UNITS else model).__name__


@contextlib.contextmanager
def _returned_on_every_rank(part: nn.Module) -> Iterator[None]:
    units = [module for module in walk(part) if module in FSDP1_UNITS]
    configs: list[tuple[Any, Any]] = [
        (unit, unit._state_dict_config) for unit in (*units, *FSDP1_UNITS.owners_outside(part))
    ]
    for unit, config in configs:
        if getattr(config, "rank0_only", False):
            unit._state_dict_config = dataclasses.replace(config, rank0_only=False)
    try:
        yield
    finally:
        for unit, config in configs:
            unit._state_dict_config = config


def _mismatch(given: Any, current: Mapping[str, Any]) -> str | None:
    if not isinstance(given, Mapping):
        return f"expected a state dict, not {type(given).__name__}"
    if missing := [key for key in current if key not in given]:
        return f"missing keys {missing}; every rank must pass the whole state dict"
    if unexpected := [key for key in given if key not in current]:
        return f"unexpected keys {unexpected}"
    for key, expected in current.items():
        value = given[key]
        if not isinstance(expected, torch.Tensor):
            continue  # a module's extra state
        if not isinstance(value, torch.Tensor) or (not is_sharded_tensor(value) and value.is_meta):
            return f"{key!r} is not a tensor with data"
        if value.size() != expected.size():
            return f"{key!r} has shape {tuple(value.size())}, expected {tuple(expected.size())}"
        if _kind(value) != _kind(expected) and (_kind(value), _kind(expected)) != (
            "Tensor",
            "DTensor",
        ):
            return (
                f"{key!r} is a {_kind(value)}, expected a {_kind(expected)}; "
                "load under the state-dict type that it was saved with"
            )
    return None


def _kind(tensor: torch.Tensor) -> str:
    return (
        "ShardedTensor"
        if is_sharded_tensor(tensor)
        else "DTensor"
        if is_dtensor(tensor)
        else "Tensor"
    )


def _distribute_like(value: Any, current: Any) -> Any:
    if not is_dtensor(current) or is_dtensor(value):
        return value
    mesh = current.device_mesh
    whole = value.detach().to(mesh.device_type)
    return (
        type(current)
        .from_local(whole, mesh, run_check=False)
        .redistribute(mesh, current.placements)
    )
