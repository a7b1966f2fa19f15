"""Save and load one named part of a sharded model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..core.meeting import meet_to_look_up, raise_together
from ..core.registry import UNITS, require_for
from ..core.tensors import is_dtensor, is_sharded_tensor
from ..core.units import DataParallel


def get_part_state_dict(model: nn.Module, name: str) -> dict[str, Any]:
    """Return the state dict of the submodule ``name``, whichever units own its weights.

    Every rank must call this. ``name`` and the keys are as in the unwrapped model.
    FSDP1 values follow the configured state-dict type; FSDP2 values are DTensors.
    """
    require_for(model, "get_part_state_dict", "fsdp1_part_state", "fsdp2_structure")
    part, _ = _find_part(model, name, "get_part_state_dict")
    with _saving_on_every_rank(part, full_on_each=False):
        return part.state_dict()


def set_part_state_dict(model: nn.Module, name: str, state: Mapping[str, Any]) -> None:
    """Load ``state``, as ``get_part_state_dict`` returns it, into the submodule ``name``.

    Every rank must call this. FSDP2 also takes full tensors. An unknown name, or
    a wrong key or shape on any rank, raises ``ValueError`` on all and changes nothing.
    Every rank passes the whole ``state``, even under ``rank0_only``.
    """
    require_for(model, "set_part_state_dict", "fsdp1_part_state", "fsdp2_whole_checkpoints")
    part, data_parallel = _find_part(model, name, "set_part_state_dict")
    with _saving_on_every_rank(part, full_on_each=True):
        current = part.state_dict()
        problem = _mismatch(state, current)
        raise_together(
            problem and f"Cannot load {name!r} of {_describe(model)}: {problem}", data_parallel
        )
        current.update(state)  # this dict is reused because it carries the modules' versions
        part.load_state_dict(current)


def _find_part(model: nn.Module, name: str, function: str) -> tuple[nn.Module, DataParallel | None]:
    """Meet the other ranks, and return the submodule ``name`` with the model's ranks.

    ``function`` is the public function to name in errors.
    """
    part: Any = model
    if name:
        for step in name.split("."):
            part = getattr(part, step, None)  # FSDP, checkpoint and compile wrappers forward this
    found = isinstance(part, nn.Module)
    problem = None if found else f"{_describe(model)} has no submodule {name!r}"
    return part, meet_to_look_up(function, model, name, problem)


def _describe(model: nn.Module) -> str:
    unit = UNITS.of(model)
    return type(model if unit is None else unit.module).__name__


@contextlib.contextmanager
def _saving_on_every_rank(part: nn.Module, full_on_each: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for unit in (*UNITS.within(part), *UNITS.ancestors(part)):
            stack.enter_context(unit.saving_on_every_rank(full_on_each))
        yield


def _mismatch(given: object, current: Mapping[str, Any]) -> str | None:
    """Return why ``given`` cannot be loaded in the place of ``current``, or None if it can."""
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
        given_kind, expected_kind = _kind(value), _kind(expected)
        can_be_distributed = (given_kind, expected_kind) == ("Tensor", "DTensor")
        if given_kind != expected_kind and not can_be_distributed:
            return (
                f"{key!r} is a {given_kind}, expected a {expected_kind}; "
                "load under the state-dict type that it was saved with"
            )
    return None


def _kind(tensor: torch.Tensor) -> str:
    if is_sharded_tensor(tensor):
        return "ShardedTensor"
    return "DTensor" if is_dtensor(tensor) else "Tensor"
