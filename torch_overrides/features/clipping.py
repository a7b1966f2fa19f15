"""Clip by the norm that the unsharded model's gradients would have.

Our ``clip_grad_norm_`` takes a module, and the wrapper around torch's takes parameters. Both find
this rank's shards of the gradients, and pass them to ``_clip``.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad

from ..core.meeting import data_parallel_around, meet
from ..core.registry import UNITS, require_for, walk
from ..core.tensors import in_backward, is_compiling, is_dtensor, local, sharded_over
from ..core.tracing import log_once
from ..core.units import DataParallel, LocalGradient, NotReduced, Unit, weight_of
from ..patching.patcher import Function, Patcher, traced
from .kept import shard_behind

_ProcessGroups = tuple[dist.ProcessGroup, ...]

_FOREACH_NORM_TAKES_DTYPE = "dtype" in str(torch.ops.aten._foreach_norm.Scalar._schema)
_LOCAL_NORM = (
    "torch's clip_grad_norm_ returns the norm of this rank's FSDP1 shards alone, as on stock "
    "torch, although it clips by the norm over all ranks. torch_overrides.clip_grad_norm_ returns "
    "that norm."
)
_MIXED_GRADIENTS = (
    "torch's clip_grad_norm_ was given DTensors and other tensors together. A parameter outside "
    "every unit counts once, as if all ranks held copies of it."
)
_have_met: weakref.WeakKeyDictionary[dist.ProcessGroup, set[object]] = weakref.WeakKeyDictionary()
"""By process group, the sets of units that all its ranks have clipped together."""


def install(patcher: Patcher) -> None:
    patcher.wrap_in_place(clip_grad, "clip_grad_norm_", _clip_by_the_true_norm)


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> torch.Tensor:
    """Clip the gradients of ``model``, or of any part, and return their norm before clipping.

    Every rank must call this. Each sharded and each replicated gradient counts once.
    """
    require_for(model, "clip_grad_norm_", "fsdp1_structure", "fsdp2_structure")
    if not isinstance(model, nn.Module):
        raise TypeError(
            "clip_grad_norm_ takes the module, not its parameters, to see how they are sharded"
        )
    norm_type = float(norm_type)
    if not norm_type > 0:
        raise ValueError(f"norm_type must be positive or inf, not {norm_type}")
    data_parallels = data_parallel_around(model)
    if not data_parallels:
        return nn.utils.clip_grad_norm_(model.parameters(), max_norm, norm_type, error_if_nonfinite)
    return _clip(
        _local_gradients_of(model),
        data_parallels[0],
        type(model).__name__,
        max_norm,
        norm_type,
        error_if_nonfinite,
    )


def _clip_by_the_true_norm(original: Function) -> Function:
    """Stock torch clips each rank's FSDP1 shards by their own norm, and cannot mix DTensors."""

    @traced
    def clip_grad_norm_(
        parameters: Any,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        *more: object,
        **options: object,
    ) -> torch.Tensor:
        if UNITS and not is_compiling():
            params = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
            # A gradient on an unsharded parameter may be one rank's own, as for a probe.
            params = [
                each if each.is_leaf and each.grad is not None else shard_behind(each)
                for each in params
            ]
            norm = _clip_parameters(params, float(max_norm), float(norm_type), error_if_nonfinite)
            if norm is not None:
                return norm
            parameters = params or (each for each in params)  # torch warns of an empty generator
        return original(parameters, max_norm, norm_type, error_if_nonfinite, *more, **options)

    return clip_grad_norm_


@torch.no_grad()
def _clip_parameters(
    params: list[torch.Tensor], max_norm: float, norm_type: float, error_if_nonfinite: bool
) -> torch.Tensor | None:
    """Clip by the norm over all ranks. Return torch's result, or None to leave the job to torch."""
    owners = _flat_owners(params)
    if any(unit in unit.tree.unsynced for unit in owners):
        return None  # no_sync has left each rank whole gradients of its own
    # Leave out summoned units, whose gradients are full, and running ones, whose are not final.
    sharded = [
        unit
        for unit in owners
        if unit.has_flat_shards() and unit.is_idle() and not unit.is_unsharded_by_user
    ]
    if not norm_type > 0 or in_backward() or (sharded and math.isinf(max_norm)):
        return None
    data_parallel: DataParallel | None
    if sharded:
        data_parallel, name = sharded[0].data_parallel()[0], sharded[0].path
    elif (data_parallel := _data_parallel_of_mixed_gradients(params)) is not None:
        name = "the model"
    else:
        return None
    _meet_the_first_time(data_parallel, list(owners))
    if dist.get_rank() == 0:
        log_once(_LOCAL_NORM if sharded else _MIXED_GRADIENTS)
    owned = {id(param) for unit in owners for param in unit.sharded_params()}
    shards = itertools.chain(
        *(unit.local_gradients(sorted(positions)) for unit, positions in owners.items()),
        (_local_gradient_of(param) for param in params if id(param) not in owned),
    )
    own_norm = _own_norm(params, norm_type, data_parallel.device) if sharded else None
    norm = _clip(shards, data_parallel, name, max_norm, norm_type, error_if_nonfinite)
    if own_norm is None:
        return norm
    # Programs reduce this result by hand. Those that skip a bad step must all skip the same one.
    return own_norm.where(norm.isfinite().to(own_norm.device), norm.to(own_norm))


def _own_norm(params: list[torch.Tensor], norm_type: float, device: torch.device) -> torch.Tensor:
    """Return the norm of this rank's gradients, in the dtype that stock torch gives it."""
    gradients = _dense_values([local(param.grad) for param in params if param.grad is not None])
    groups = _by_device_and_dtype(gradients) or [[torch.zeros(1, device=device)]]
    norms = [norm for alike in groups for norm in torch._foreach_norm(alike, norm_type)]
    norms = [norm.to(norms[0].device) for norm in norms]
    return torch.linalg.vector_norm(torch.stack(norms), norm_type)


def _dense_values(gradients: list[torch.Tensor]) -> list[torch.Tensor]:
    return [grad.coalesce().values() if grad.is_sparse else grad for grad in gradients]


def _flat_owners(params: list[torch.Tensor]) -> dict[Unit, set[int]]:
    """Return the FSDP1 units that own any of ``params``, each with their positions in it."""
    ids = set(map(id, params))
    units = dict.fromkeys(weight.unit for weight in map(weight_of, params) if weight)
    return {
        unit: {at for at, weight in enumerate(unit.weights) if id(weight.parameter) in ids}
        for unit in units
        if not unit.has_dtensors
    }


def _data_parallel_of_mixed_gradients(params: list[Any]) -> DataParallel | None:
    """Return where to meet, if torch would refuse these gradients for being on different meshes."""
    meshes = [getattr(param, "device_mesh", None) for param in params if param.grad is not None]
    first = next((param for param in params if is_dtensor(param)), None)
    if first is None or len(set(meshes)) < 2 or first._op_dispatcher._allow_implicit_replication:
        return None
    weight = weight_of(first)
    return None if weight is None else weight.unit.data_parallel()[0]


def _meet_the_first_time(data_parallel: DataParallel, units: list[Unit]) -> None:
    """Hold a meeting the first time that these units are clipped together.

    After that all ranks are trusted to clip them, so that later steps do not use the store.
    """
    call = frozenset(map(weakref.ref, units))
    known = _have_met.setdefault(data_parallel.process_groups[0], set())
    if call not in known:
        meet(data_parallel, "clip_grad_norm_", "clip_grad_norm_", "clip_grad_norm")
        known.add(call)


def _clip(
    local_gradients: Iterable[LocalGradient],
    data_parallel: DataParallel,
    name: str,
    max_norm: float,
    norm_type: float,
    error_if_nonfinite: bool,
) -> torch.Tensor:
    """Scale this rank's gradients by the norm over all ranks, and return that norm."""
    try:
        shards = list(local_gradients)
    except NotReduced:
        raise RuntimeError(
            f"{name} has gradients that no_sync left unreduced, or that no backward hook of FSDP "
            "has seen. Run a backward outside no_sync, through the model's output, before clipping."
        ) from None
    total = _total_norm(shards, norm_type, *data_parallel)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"The gradient norm of order {norm_type} of {name} is non-finite, so "
            "it cannot be clipped. Skip this step, or pass error_if_nonfinite=False."
        )
    scale = (float(max_norm) / (total + 1e-6)).clamp(max=1.0)
    gradients = [shard.gradient for shard in shards if shard.gradient is not None]
    for alike in _by_device_and_dtype(gradients):
        torch._foreach_mul_(alike, scale.to(alike[0].device))
    return total


def _by_device_and_dtype(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Sort the non-empty tensors into lists for which a foreach operation is one kernel."""
    alike: dict[tuple[torch.device, torch.dtype, torch.layout], list[torch.Tensor]] = {}
    for tensor in tensors:
        if tensor.numel() > 0:
            alike.setdefault((tensor.device, tensor.dtype, tensor.layout), []).append(tensor)
    return list(alike.values())


def _local_term(
    gradients: list[torch.Tensor], norm_type: float, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Return this rank's share of the norm, in a form that can be summed or maximised."""
    norms = [torch.zeros(1, dtype=dtype, device=device)]
    for alike in _by_device_and_dtype(_dense_values(gradients)):
        norms.append(torch.stack([*_norms(alike, norm_type)]).to(device, dtype))
    all_norms = torch.cat(norms)
    if math.isinf(norm_type):
        # MAX does not reliably carry a NaN between ranks, but does carry infinity.
        return all_norms.max().nan_to_num(math.inf, math.inf)
    return all_norms.pow(norm_type).sum()


def _norms(alike: list[torch.Tensor], norm_type: float) -> Sequence[torch.Tensor]:
    """Return the norm of each tensor, computed in at least float32."""
    if alike[0].element_size() >= 4:
        return torch._foreach_norm(alike, norm_type)
    if _FOREACH_NORM_TAKES_DTYPE:
        return torch._foreach_norm(alike, norm_type, dtype=torch.float32)
    return [torch.linalg.vector_norm(tensor, norm_type, dtype=torch.float32) for tensor in alike]


def _total_norm(
    shards: list[LocalGradient],
    norm_type: float,
    data_parallel_groups: _ProcessGroups,
    device: torch.device,
) -> torch.Tensor:
    """Return the norm over all ranks, in which each element of each gradient counts once."""
    is_max = math.isinf(norm_type)
    is_double = any(shard.parameter.dtype == torch.float64 for shard in shards)
    dtype = torch.float64 if is_double else torch.float32
    # Sort the gradients by the process groups that they are sharded over. A parameter without a
    # gradient adds its key too, so that every rank issues the same collectives.
    by_sharding: dict[_ProcessGroups, list[torch.Tensor]] = {(): []}
    for shard in shards:
        gradients = by_sharding.setdefault(shard.sharded_over or (), [])
        if shard.gradient is not None:
            gradients.append(shard.gradient)
    # All gradients that lie on the data-parallel ranks are reduced together, since only some ranks
    # may have an ignored parameter. Replicated gradients add their mean over the ranks, because all
    # ranks must agree on the result.
    terms: dict[_ProcessGroups, list[torch.Tensor]] = {}
    for sharded_groups, gradients in by_sharding.items():
        is_data_parallel = set(sharded_groups) <= set(data_parallel_groups)
        reduce_over = data_parallel_groups if is_data_parallel else sharded_groups
        replicated_groups = (other for other in reduce_over if other not in sharded_groups)
        replicas = 1 if is_max else math.prod(other.size() for other in replicated_groups)
        terms.setdefault(reduce_over, []).append(
            _local_term(gradients, norm_type, dtype, device) / replicas
        )
    combine: Any = torch.max if is_max else torch.sum
    totals = [combine(torch.stack(local_terms)) for local_terms in terms.values()]
    reduce_op = dist.ReduceOp.MAX if is_max else dist.ReduceOp.SUM
    for reduce_over, total in zip(terms, totals):
        for process_group in reduce_over:
            dist.all_reduce(total, reduce_op, group=process_group)
    total = combine(torch.stack(totals))
    return total if is_max else total.pow(1 / norm_type)


def _local_gradients_of(model: nn.Module) -> Iterator[LocalGradient]:
    """Yield this rank's part of each gradient of ``model``: first the units', then the others."""
    owned: set[tuple[int, str]] = set()
    seen: set[int] = set()
    for unit, infos in UNITS.owners(model):
        owned.update((id(info.module), info.name) for info in infos)
        seen.update(map(id, unit.sharded_params()))
        yield from unit.local_gradients(sorted({info.position for info in infos}))
    for module in walk(model):
        for name, param in module._parameters.items():
            if param is not None and (id(module), name) not in owned and id(param) not in seen:
                seen.add(id(param))
                yield _local_gradient_of(param)


def _local_gradient_of(param: torch.Tensor) -> LocalGradient:
    if not is_dtensor(param):
        return LocalGradient(param, param.grad, None)
    return LocalGradient(
        param, param.grad if param.grad is None else local(param.grad), sharded_over(param)
    )
