"""Clip by the norm that the unsharded model's gradients would have."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..core.ranks import layouts_around
from ..core.registry import UNITS, walk
from ..core.tensors import is_dtensor, local, sharded_over
from ..core.unit import GradientPiece, Layout, NotReduced
from .freshness.optimizers import reduce_stray_gradients
from .requirements import require_for

_FOREACH_NORM_TAKES_DTYPE = "dtype" in str(torch.ops.aten._foreach_norm.Scalar._schema)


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
    layouts = layouts_around(model)
    if not layouts:
        return nn.utils.clip_grad_norm_(model.parameters(), max_norm, norm_type, error_if_nonfinite)
    for unit in (unit for unit, _ in UNITS.owners(model) if unit.watch is not None):
        reduce_stray_gradients(unit, "Clipping")
    return clip_pieces(
        _pieces_of(model), layouts[0], type(model).__name__, max_norm, norm_type, error_if_nonfinite
    )


def clip_pieces(
    found: Iterable[GradientPiece],
    layout: Layout,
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
    pieces: list[GradientPiece], norm_type: float, replicas: tuple[Any, ...], device: torch.device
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


def _pieces_of(model: nn.Module) -> Iterator[GradientPiece]:
    owned: set[tuple[int, str]] = set()
    seen: set[int] = set()
    for unit, weights in UNITS.owners(model):
        owned.update((id(weight.holder), weight.name) for weight in weights)
        seen.update(map(id, unit.parameters()))
        yield from unit.gradient_pieces(sorted({weight.position for weight in weights}))
    for module in walk(model):
        for name, param in module._parameters.items():
            if param is not None and (id(module), name) not in owned and id(param) not in seen:
                seen.add(id(param))
                yield piece_of(param)


def piece_of(param: Any) -> GradientPiece:
    if not is_dtensor(param):
        return GradientPiece(param, param.grad, None)
    return GradientPiece(
        param, param.grad if param.grad is None else local(param.grad), sharded_over(param)
    )
