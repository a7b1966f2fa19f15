"""Enter and leave a summon, with all ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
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
    units = [unit for unit in _units_of(module) if not unit.full_params.are_summoned_as_plain]
    with contextlib.ExitStack() as stack:
        if not writeback and (_units_of(module) or UNITS.around(module)):
            stack.enter_context(_restoring_other_tensors(module, units))
        if units:
            stack.enter_context(_summoned(units, caller, writeback))
            why = "transformers' generate() would wait for the other ranks after each token"
            for inner in walk(module):
                if "_is_fsdp_managed_module" in vars(inner):
                    stack.enter_context(temporarily(inner, why=why, _is_fsdp_managed_module=False))
        yield


@contextlib.contextmanager
def _summoned(units: list[Unit], caller: str, writeback: bool) -> Iterator[None]:
    data_parallel = _meet(units, caller, override="")
    weights = [PlainWeights.all_gather(unit) for unit in units]
    edits = [Edits(unit_weights) for unit_weights in weights] if writeback else []
    try:
        with shown_as_plain(weights, caller):
            yield
    except Exception:  # the other ranks are waiting to leave, and may have edits
        _leave(edits, data_parallel, caller)
        raise
    _leave(edits, data_parallel, caller)


def _leave(edits: list[Edits], data_parallel: DataParallel | None, caller: str) -> None:
    """Meet the other ranks, and write the edits to the shards. Without writeback, do nothing."""
    if edits and data_parallel is not None:
        meeting_key = f"summoned/{edits[0].unit.meeting_key}"
        advice = " The edits that were made inside are dropped."
        process_groups, device = data_parallel
        meet(process_groups, device, meeting_key, f"Leaving {caller}", "", advice)
        keep_edits(edits, data_parallel, caller)


def has_flat_shards(module: nn.Module) -> bool:
    """Whether computing with the weights of ``module`` would now use FSDP1's flat local shards."""
    return any(
        unit.params.are_flat() and not unit.unsharded.user_asked_for_them and unit.is_idle()
        for unit, _ in UNITS.owners(module)
    )


def editable_weights(layer: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Let code that knows nothing of FSDP compute with the weights of ``layer``, and edit them."""
    if has_flat_shards(layer):
        return summon_full_params(layer)
    # DTensors compute as full weights do, but not together with unsharded parameters.
    for unit, _ in UNITS.owners(layer):
        if unit.is_idle() and not unit.unsharded.user_asked_for_them:
            unit.unsharded.reshard()
    return contextlib.nullcontext()


def lacks_full_weights(module: nn.Module) -> bool:
    """Whether a state dict of ``module`` would now lack whole, plain weights on stock torch."""
    outside = [unit for unit, _ in UNITS.owners_outside(module)]
    return any(
        unit.params.are_dtensors
        or (unit in outside and unit.params.are_flat() and not unit.unsharded.user_asked_for_them)
        for unit, _ in UNITS.owners(module)
        if not unit.full_params.are_summoned_as_plain
    )


@contextlib.contextmanager
def full_on_the_cpu(
    module: nn.Module, here: bool, name: str, override: str, unless: Excuse | None = None
) -> Iterator[None]:
    """Summon ``module`` without writeback, on the CPU of only the ranks that pass ``here=True``.

    Every rank must enter this. The devices hold one unsharded unit at a time. ``name`` is the
    method of ``module`` to name in errors. ``override`` and ``unless`` are passed to ``meet``.
    """
    caller = f"{UNITS.path(module)}.{name}()"
    units = [unit for unit in _units_of(module) if not unit.full_params.are_summoned_as_plain]
    _meet(units, caller, override, unless)
    weights = []
    for unit in units:
        on_device = PlainWeights.all_gather(unit)
        if here:
            weights.append(on_device.on_the_cpu())
        del on_device  # free its memory before the next all-gather
    with shown_as_plain(weights, caller):
        yield


def _units_of(module: nn.Module) -> list[Unit]:
    """Return the enclosing units that own weights of ``module``, and all units inside it."""
    return [*(unit for unit, _ in UNITS.owners_outside(module)), *UNITS.within(module)]


def _meet(
    units: list[Unit], caller: str, override: str, unless: Excuse | None = None
) -> DataParallel | None:
    """Wait for all ranks that hold shards of ``units``, and return their process groups.

    Return None if the units have no weights. Raise if a pass through one of them is running.
    """
    for unit in units:
        unit.backward.recover()
        if not (unit.unsharded.user_asked_for_them or is_between_passes(unit)):
            raise RuntimeError(
                f"torch_overrides: {caller} cannot run during a forward or a backward through "
                f"{unit.path}. There, use torch_overrides.get_full_parameter."
            )
    process_groups: dict[dist.ProcessGroup, None] = {}
    for unit in units:
        for data_parallel in unit.params.data_parallel():
            process_groups.update(dict.fromkeys(data_parallel.process_groups))
        for shard in filter(is_dtensor, unit.params.sharded()):  # for tensor parallelism
            process_groups.update(dict.fromkeys(shard.device_mesh.get_all_groups()))  # type: ignore[attr-defined]
    if not process_groups:
        return None
    device = next(
        data_parallel.device for unit in units for data_parallel in unit.params.data_parallel()
    )
    meeting_key = f"{caller}/{units[0].meeting_key}"
    meet(process_groups, device, meeting_key, caller, override, unless=unless)
    return DataParallel(tuple(process_groups), device)


@contextlib.contextmanager
def _restoring_other_tensors(module: nn.Module, units: list[Unit]) -> Iterator[None]:
    """On leaving, undo the edits of the tensors that summoning ``units`` does not replace.

    These are buffers, and parameters that are in an outer summon or outside every unit.
    """
    summoned = {(id(info.module), info.name) for unit in units for info in unit.params.infos()}
    shard_ids = {id(param) for unit in units for param in unit.params.sharded()}
    saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {
        id(param): (param, local(param).detach().clone())
        for inner in walk(module)
        for name, param in inner._parameters.items()
        if param is not None and (id(inner), name) not in summoned and id(param) not in shard_ids
    }
    buffers = [(inner._buffers, dict(inner._buffers)) for inner in walk(module)]
    for _, before in buffers:
        for buffer in before.values():
            if buffer is not None:
                saved[id(buffer)] = (buffer, local(buffer).detach().clone())
    try:
        yield
    finally:
        for table, before in buffers:
            table.update(before)  # a cast puts a new tensor in a buffer's place
        for param, value in saved.values():
            # Write through .data, since a backward that is yet to come may have saved the tensor.
            data = local(param).data
            if data.shape == value.shape:
                with torch.inference_mode(data.is_inference()):
                    data.copy_(value)
