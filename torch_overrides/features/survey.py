"""Find out what lies outside a model's units, and refuse what make_root cannot do right."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..core.meeting import all_gather_objects, data_parallel_around
from ..core.originals import original_of
from ..core.registry import UNITS, walk
from ..core.tensors import is_dtensor
from ..core.units import DataParallel

Ignored = Iterable["torch.Tensor | nn.Module"]


class Replicated(NamedTuple):
    """The tensors outside every unit that all ranks should hold alike, by name."""

    parameters: dict[str, nn.Parameter]
    buffers: dict[str, torch.Tensor]


def refuse_by_shape(model: nn.Module, has_root: bool) -> None:
    """Raise ValueError if the module tree rules out ``make_root``."""
    apis = {type(unit) for unit in UNITS.within(model)}
    if not apis:
        raise ValueError(_refusal(model, "it holds no FSDP unit. Shard its blocks first."))
    if len(apis) > 1:
        why = "it mixes FullyShardedDataParallel and fully_shard. Use one of the two."
        raise ValueError(_refusal(model, why))
    if not has_root and UNITS.parents(model):
        why = "it is part of a model that has a root. Pass the outermost module."
        raise ValueError(_refusal(model, why))


def find_replicated(model: nn.Module, ignored: Ignored) -> Replicated:
    skipped = {id(tensor) for tensor in tensors_of([*ignored, *managed_elsewhere(model)])}
    replicated = Replicated({}, {})
    for path, module in (((), model), *UNITS.region(model)):
        if module in UNITS:
            continue
        pairs: Any = zip(replicated, (module._parameters, module._buffers))
        for found, own in pairs:
            for name, tensor in own.items():
                if tensor is not None and id(tensor) not in skipped:
                    skipped.add(id(tensor))  # list a tied tensor only once
                    found[".".join((*path, name))] = tensor
    return replicated


def trains_outside_its_units(model: nn.Module) -> bool:
    return any(param.requires_grad for param in find_replicated(model, ()).parameters.values())


def find_problem(model: nn.Module, replicated: Replicated) -> str | None:
    on_meta = [
        name
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if tensor.is_meta
    ]
    if on_meta:
        return _refusal(model, f"{on_meta[0]} is on the meta device. Materialise the model first.")
    for name, param in replicated.parameters.items():
        if original_of(param) is not None:
            return _refusal(
                model,
                f"{name} is outside every unit but tied to a weight that FSDP has sharded. Put the "
                "modules that share it in one unit, or leave them all unwrapped.",
            )
        if nn.parameter.is_lazy(param) or (
            is_dtensor(param) and _spans_data_parallel_ranks(param, model)
        ):
            return _refusal(
                model,
                f"{name} is outside every unit and is not initialised yet, or is a DTensor over "
                "the data-parallel ranks. Put it in a unit, or pass it in ignored_params.",
            )
    return None


def find_differing_setting(model: nn.Module) -> str | None:
    first, *others = (unit.shared_settings() for unit in UNITS.within(model))
    for setting, value in first.items():
        if any(other[setting] != value for other in others):
            return _refusal(model, f"its units differ in {setting}. Give them all one value.")
    return None


def choose_data_parallel(model: nn.Module, process_group: dist.ProcessGroup | None) -> DataParallel:
    """Return the process groups to average over. Under hybrid sharding this is a collective."""
    data_parallels = data_parallel_around(model)
    if process_group is not None:
        return DataParallel((process_group,), data_parallels[0].device)
    candidates = set()
    for data_parallel in data_parallels:
        first, *others = data_parallel.process_groups
        ranks = all_gather_objects(dist.get_process_group_ranks(first), others)
        candidates.add(tuple(sorted(ranks)))
    if len(candidates) > 1:
        raise ValueError(
            _refusal(
                model,
                f"its units span different ranks, {sorted(candidates)}, so the group to average "
                "over is ambiguous. Pass process_group.",
            )
        )
    return data_parallels[0]


def _spans_data_parallel_ranks(dtensor: Any, model: nn.Module) -> bool:
    """Whether the mesh has several data-parallel ranks, which a tensor-parallel mesh does not."""
    process_groups = data_parallel_around(model)[0].process_groups
    peers = {
        rank
        for process_group in process_groups
        for rank in dist.get_process_group_ranks(process_group)
    }
    return len(peers.intersection(dtensor.device_mesh.mesh.flatten().tolist())) > 1


def _refusal(model: nn.Module, why: str) -> str:
    return f"make_root cannot take this {type(model).__name__}: {why}"


def managed_elsewhere(model: nn.Module) -> list[Any]:
    """List what the user told FSDP to ignore, and what DDP already synchronises."""
    modules = walk(model)
    ignored = {id(item): item for module in modules for item in UNITS.ignored.get(module, ())}
    return [
        *ignored.values(),
        *(module for module in modules if isinstance(module, DistributedDataParallel)),
    ]


def tensors_of(items: Ignored) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    for item in items:
        if isinstance(item, nn.Module):
            tensors += [*item.parameters(), *item.buffers()]
        elif isinstance(item, torch.Tensor):
            tensors.append(item)
        else:
            raise TypeError(f"ignored_params takes parameters, buffers and modules, not {item!r}")
    return tensors
