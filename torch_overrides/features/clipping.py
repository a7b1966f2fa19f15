"""Clip by the norm that the unsharded model's gradients would have.

Our ``clip_grad_norm_`` takes a module, and the wrapper around torch's takes parameters. Both find
this rank's shards of the gradients, and pass them to ``_clip``.
"""

from __future__ import annotations

import itertools
import math
import sys
import traceback
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad

from ..core.compile import is_compiling, traced
from ..core.meeting import meet
from ..core.ranks import data_parallel_around
from ..core.registry import UNITS, walk
from ..core.tensors import in_backward, is_dtensor, local, sharded_over
from ..core.tracing import log_once
from ..core.unit import Unit
from ..core.unit.gradients import LocalGradient, NotReduced
from ..core.unit.params import DataParallel
from ..core.unit.weights import weight_of
from ..patching.patcher import Function, Patcher
from .requirements import require_for
from .watch.optimizers import parameters_to_clip, reduce_unnoticed_gradients

_FOREACH_NORM_TAKES_DTYPE = "dtype" in str(torch.ops.aten._foreach_norm.Scalar._schema)
_LOCAL_NORM = (
    "with max_norm=inf, torch's clip_grad_norm_ returns the norm of this rank's FSDP1 shards "
    "alone, as on stock torch. For the whole model's, reduce it yourself or call "
    "torch_overrides.clip_grad_norm_(model, float('inf'))."
)
_GLOBAL_NORM = (
    "torch's clip_grad_norm_ now clips a sharded model by the norm over all ranks, and returns "
    "that: do not reduce it again. A parameter outside every unit counts once, as if all ranks "
    "held copies of it."
)
_have_met: weakref.WeakKeyDictionary[Any, set[Any]] = weakref.WeakKeyDictionary()
"""By process group, the call sites that all its ranks have reached, each with its units."""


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
    layouts = data_parallel_around(model)
    if not layouts:
        return nn.utils.clip_grad_norm_(model.parameters(), max_norm, norm_type, error_if_nonfinite)
    for unit in (unit for unit, _ in UNITS.owners(model) if unit.unsharded.watch is not None):
        reduce_unnoticed_gradients(unit, "Clipping")
    return _clip(
        _pieces_of(model), layouts[0], type(model).__name__, max_norm, norm_type, error_if_nonfinite
    )


def _clip_by_the_true_norm(original: Function) -> Function:
    """Stock torch clips each rank's FSDP1 shards by their own norm, and cannot mix DTensors."""

    @traced
    def clip_grad_norm_(
        parameters: Any,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        *more: Any,
        **options: Any,
    ) -> torch.Tensor:
        if UNITS and not is_compiling():
            params = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
            params = parameters_to_clip(params)
            norm = _clip_parameters(params, float(max_norm), float(norm_type), error_if_nonfinite)
            if norm is not None:
                return norm
            parameters = params or (each for each in params)  # torch warns of an empty generator
        return original(parameters, max_norm, norm_type, error_if_nonfinite, *more, **options)

    return clip_grad_norm_


@torch.no_grad()
def _clip_parameters(
    params: list[Any], max_norm: float, norm_type: float, error_if_nonfinite: bool
) -> torch.Tensor | None:
    """Return None if torch's own function is the one to use."""
    owners = _flat_owners(params)
    if not params:  # a list of those with gradients may be empty on this rank alone
        owners = {unit: {0} for unit in UNITS.all() if unit.gradients.local_shards_are_empty()}
    if any(unit in unit.tree.unsynced for unit in owners):
        return None  # no_sync has left each rank whole gradients of its own
    # A summoned unit's gradients are whole, and a running one's are not final.
    sharded = [
        unit
        for unit in owners
        if unit.params.are_flat() and unit.is_idle() and not unit.unsharded.is_on_request
    ]
    if not norm_type > 0 or in_backward():
        return None
    layout: DataParallel | None
    if sharded:
        if math.isinf(max_norm):
            _log_on_the_first_rank(_LOCAL_NORM)
            return None
        layout, name = sharded[0].params.data_parallel()[0], sharded[0].path
    elif (layout := _layout_of_mixed_gradients(params)) is not None:
        name = "the model"
    else:
        return None
    _meet_the_first_time(layout, list(owners))
    _log_on_the_first_rank(_GLOBAL_NORM)
    for unit in owners:
        unit.gradients.are_unclipped = False
    owned = {id(param) for unit in owners for param in unit.params.sharded()}
    pieces = itertools.chain(
        *(unit.gradients.local_shards(sorted(positions)) for unit, positions in owners.items()),
        (_piece_of(param) for param in params if id(param) not in owned),
    )
    return _clip(pieces, layout, name, max_norm, norm_type, error_if_nonfinite)


def _flat_owners(params: list[Any]) -> dict[Unit, set[int]]:
    """Return the FSDP1 units that own any of ``params``, with the positions of those."""
    ids = set(map(id, params))
    units = dict.fromkeys(weight.unit for weight in map(weight_of, params) if weight)
    return {
        unit: {at for at, weight in enumerate(unit.params.weights) if id(weight.parameter) in ids}
        for unit in units
        if not unit.params.are_dtensors
    }


def _layout_of_mixed_gradients(params: list[Any]) -> DataParallel | None:
    """Return where to meet, if torch would refuse these gradients for being on different meshes."""
    meshes = [getattr(param, "device_mesh", None) for param in params if param.grad is not None]
    first = next((param for param in params if is_dtensor(param)), None)
    if first is None or len(set(meshes)) < 2 or first._op_dispatcher._allow_implicit_replication:
        return None
    weight = weight_of(first)
    return None if weight is None else weight.unit.params.data_parallel()[0]


def _meet_the_first_time(layout: DataParallel, units: list[Unit]) -> None:
    """A line that all ranks have run with these units is trusted, so steps stay off the store."""
    call = _call_site(), frozenset(map(weakref.ref, units))
    known = _have_met.setdefault(layout.process_groups[0], set())
    if call not in known:
        meet(
            layout.process_groups,
            layout.device,
            "clip_grad_norm_",
            "clip_grad_norm_",
            "clip_grad_norm",
        )
        known.add(call)


def _call_site() -> tuple[str, int] | None:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not frame.f_globals.get("__name__", "").startswith(("torch.", "torch_overrides.")):
            return frame.f_code.co_filename, line
    return None


def _log_on_the_first_rank(message: str) -> None:
    if dist.get_rank() == 0:
        log_once(message)


def _clip(
    found: Iterable[LocalGradient],
    layout: DataParallel,
    name: str,
    max_norm: float,
    norm_type: float,
    error_if_nonfinite: bool,
) -> torch.Tensor:
    try:
        pieces = list(found)
    except NotReduced:
        raise RuntimeError(
            f"{name} has gradients that no_sync left unreduced. "
            "Run a backward outside no_sync before clipping."
        ) from None
    total = _total_norm(pieces, norm_type, *layout)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"The gradient norm of order {norm_type} of {name} is non-finite, so "
            "it cannot be clipped. Skip this step, or pass error_if_nonfinite=False."
        )
    scale = (float(max_norm) / (total + 1e-6)).clamp(max=1.0)
    gradients = [piece.gradient for piece in pieces if piece.gradient is not None]
    for alike in _by_device_and_dtype(gradients):
        torch._foreach_mul_(alike, scale.to(alike[0].device))
    return total


def _by_device_and_dtype(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """A foreach operation is one kernel only for tensors that are alike."""
    groups: dict[Any, list[torch.Tensor]] = {}
    for tensor in (each for each in tensors if each.numel() > 0):
        groups.setdefault((tensor.device, tensor.dtype, tensor.layout), []).append(tensor)
    return list(groups.values())


def _local_term(
    gradients: list[torch.Tensor], norm_type: float, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Return this rank's share of the norm, in a form that can be summed or maximised."""
    norms = [torch.zeros(1, dtype=dtype, device=device)]
    values = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    for alike in _by_device_and_dtype(values):
        norms.append(torch.stack(_norms(alike, norm_type)).to(device, dtype))
    every = torch.cat(norms)
    if math.isinf(norm_type):
        # MAX does not reliably carry a NaN between ranks, but does carry infinity.
        return every.max().nan_to_num(math.inf, math.inf)
    return every.pow(norm_type).sum()


def _norms(alike: list[torch.Tensor], norm_type: float) -> Any:
    if alike[0].element_size() >= 4:
        return torch._foreach_norm(alike, norm_type)
    if _FOREACH_NORM_TAKES_DTYPE:
        return torch._foreach_norm(alike, norm_type, dtype=torch.float32)
    return [torch.linalg.vector_norm(each, norm_type, dtype=torch.float32) for each in alike]


def _total_norm(
    pieces: list[LocalGradient], norm_type: float, replicas: tuple[Any, ...], device: torch.device
) -> torch.Tensor:
    is_max = math.isinf(norm_type)
    is_double = any(piece.parameter.dtype == torch.float64 for piece in pieces)
    dtype = torch.float64 if is_double else torch.float32
    # Keyed by parameter, not gradient, so that every rank issues the same collectives.
    gradients: dict[tuple[Any, ...], list[torch.Tensor]] = {(): []}
    for piece in pieces:
        found = gradients.setdefault(piece.sharded_over or (), [])
        found += [] if piece.gradient is None else [piece.gradient]
    # One term for all that lies on the data-parallel ranks, since only some may have an ignored
    # parameter. Where ranks hold copies it takes their mean: all must agree on the result.
    terms: dict[tuple[Any, ...], list[torch.Tensor]] = {}
    for groups, found in gradients.items():
        over = replicas if set(groups) <= set(replicas) else groups
        copies = 1 if is_max else math.prod(each.size() for each in over if each not in groups)
        terms.setdefault(over, []).append(_local_term(found, norm_type, dtype, device) / copies)
    combine: Any = torch.max if is_max else torch.sum
    totals = [combine(torch.stack(found)) for found in terms.values()]
    for groups, total in zip(terms, totals):
        for group in groups:
            dist.all_reduce(total, dist.ReduceOp.MAX if is_max else dist.ReduceOp.SUM, group=group)
    total = combine(torch.stack(totals))
    return total if is_max else total.pow(1 / norm_type)


def _pieces_of(model: nn.Module) -> Iterator[LocalGradient]:
    owned: set[tuple[int, str]] = set()
    seen: set[int] = set()
    for unit, weights in UNITS.owners(model):
        owned.update((id(weight.module), weight.name) for weight in weights)
        seen.update(map(id, unit.params.sharded()))
        yield from unit.gradients.local_shards(sorted({weight.position for weight in weights}))
    for module in walk(model):
        for name, param in module._parameters.items():
            if param is not None and (id(module), name) not in owned and id(param) not in seen:
                seen.add(id(param))
                yield _piece_of(param)


def _piece_of(param: Any) -> LocalGradient:
    if not is_dtensor(param):
        return LocalGradient(param, param.grad, None)
    return LocalGradient(
        param, param.grad if param.grad is None else local(param.grad), sharded_over(param)
    )
