"""Enter and leave a summon, with all ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ...core.meeting import Excuse, meet
from ...core.passes import is_between_passes
from ...core.registry import UNITS, walk
from ...core.tensors import is_dtensor, local
from ...core.unit import Unit
from ...core.unit.params import DataParallel
from ...patching.patcher import temporarily
from ..requirements import require_for
from .edits import Edits, keep_edits
from .plain import PlainWeights, shown_as_plain


@contextlib.contextmanager
def summon_full_params(module: nn.Module, *, writeback: bool = True) -> Iterator[None]:
    """Give ``module`` plain, whole weights in full precision, under their unwrapped names.

    Every rank must enter and leave this. Inside, any one rank may read, save and edit the weights,
    and run forwards; a backward raises. Edits are kept unless ``writeback`` is False. It does
    nothing if ``module`` is not sharded.
    """
    require_for(module, "summon_full_params", "fsdp1_entry", "fsdp2_entry")
    caller = f"summon_full_params({UNITS.path(module)})"
    units = [unit for unit in _units_of(module) if not unit.full_params.are_plain]
    with contextlib.ExitStack() as stack:
        if not writeback and (_units_of(module) or UNITS.around(module)):
            stack.enter_context(_restoring_other_tensors(module, units))
        if units:
            stack.enter_context(_summoned(units, caller, writeback))
            why = "transformers' generate() would wait for the other ranks after each token"
            for each in walk(module):
                if "_is_fsdp_managed_module" in vars(each):
                    stack.enter_context(temporarily(each, why=why, _is_fsdp_managed_module=False))
        yield


@contextlib.contextmanager
def _summoned(units: list[Unit], caller: str, writeback: bool) -> Iterator[None]:
    ranks = _meet(units, caller, override="")
    weights = [PlainWeights.gather(unit) for unit in units]
    edits = [Edits(each) for each in weights] if writeback else []
    try:
        with shown_as_plain(weights, caller):
            yield
    except Exception:  # the other ranks are waiting to leave, and may have edits
        _leave(edits, ranks, caller)
        raise
    _leave(edits, ranks, caller)


def _leave(edits: list[Edits], ranks: DataParallel | None, caller: str) -> None:
    if edits and ranks is not None:
        topic = f"summoned/{edits[0].unit.meeting_key}"
        advice = " The edits that were made inside are dropped."
        meet(ranks.process_groups, ranks.device, topic, f"Leaving {caller}", "", advice)
        keep_edits(edits, ranks, caller)


def needs_gathering(module: nn.Module) -> bool:
    """Whether a state dict of ``module`` would now lack whole, plain weights on stock torch."""
    outside = [unit for unit, _ in UNITS.owners_outside(module)]
    return any(
        unit.params.are_dtensors
        or (unit in outside and unit.params.are_flat() and not unit.unsharded.is_on_request)
        for unit, _ in UNITS.owners(module)
        if not unit.full_params.are_plain
    )


@contextlib.contextmanager
def whole_on_the_cpu(
    module: nn.Module, here: bool, name: str, override: str, unless: Excuse | None = None
) -> Iterator[None]:
    """As a summon without writeback, after which only the ranks with ``here`` hold the weights.

    The devices hold one whole unit at a time. ``name`` is that of the method that needs this.
    ``unless`` is as for ``meet``.
    """
    caller = f"{UNITS.path(module)}.{name}()"
    units = [unit for unit in _units_of(module) if not unit.full_params.are_plain]
    _meet(units, caller, override, unless)
    weights = []
    for unit in units:
        gathered = PlainWeights.gather(unit)
        if here:
            weights.append(gathered.on_the_cpu())
        del gathered  # before the next is gathered
    with shown_as_plain(weights, caller):
        yield


def _units_of(module: nn.Module) -> list[Unit]:
    return [*(unit for unit, _ in UNITS.owners_outside(module)), *UNITS.within(module)]


def _meet(
    units: list[Unit], caller: str, override: str, unless: Excuse | None = None
) -> DataParallel | None:
    """Return the units' ranks; None if they have no weights."""
    for unit in units:
        unit.backward.recover()
        if not (unit.unsharded.is_on_request or is_between_passes(unit)):
            raise RuntimeError(
                f"torch_overrides: {caller} cannot run during a forward or a backward through "
                f"{unit.path}. There, use torch_overrides.get_full_parameter."
            )
    groups: dict[Any, None] = {}
    for unit in units:
        groups.update(
            (group, None)
            for layout in unit.params.data_parallel()
            for group in layout.process_groups
        )
        for shard in filter(is_dtensor, unit.params.sharded()):  # for tensor parallelism
            groups.update(dict.fromkeys(shard.device_mesh.get_all_groups()))  # type: ignore[attr-defined]
    if not groups:
        return None
    device = next(layout.device for unit in units for layout in unit.params.data_parallel())
    meet(groups, device, f"{caller}/{units[0].meeting_key}", caller, override, unless=unless)
    return DataParallel(tuple(groups), device)


@contextlib.contextmanager
def _restoring_other_tensors(module: nn.Module, units: list[Unit]) -> Iterator[None]:
    """Drop edits of buffers, and of parameters in an outer summon or outside every unit."""
    gathered = {(id(each.module), each.name) for unit in units for each in unit.params.infos()}
    flat = {id(param) for unit in units for param in unit.params.sharded()}
    saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {
        id(param): (param, local(param).detach().clone())
        for holder in walk(module)
        for name, param in holder._parameters.items()
        if param is not None and (id(holder), name) not in gathered and id(param) not in flat
    }
    buffers = [(holder._buffers, dict(holder._buffers)) for holder in walk(module)]
    for buffer in (each for _, before in buffers for each in before.values() if each is not None):
        saved[id(buffer)] = (buffer, local(buffer).detach().clone())
    try:
        yield
    finally:
        for table, before in buffers:
            table.update(before)  # a cast puts a new tensor in a buffer's place
        for param, value in saved.values():
            data = local(param).data
            # Not through the parameter, which a backward that is yet to come may have saved.
            if data.shape == value.shape:
                with torch.inference_mode(data.is_inference()):
                    data.copy_(value)
