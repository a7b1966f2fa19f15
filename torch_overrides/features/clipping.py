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
    for piece in pieces:
        if piece.gradient is not None:
            piece.gradient.mul_(scale.to(piece.gradient.device))
    return total


def _total_norm(
    pieces: list[GradientPiece], norm_type: float, replicas: tuple[Any, ...], device: torch.device
) -> torch.Tensor:
    is_max = math.isinf(norm_type)
    dtype = (
        torch.float64
        if any(piece.parameter.dtype == torch.float64 for piece in pieces)
        else torch.float32
    )
    # Keyed by parameter, not gradient, so that every rank issues the same collectives.
    norms: dict[Any, list[torch.Tensor]] = {}
    for piece in pieces:
        found = norms.setdefault(piece.sharded_over, [torch.zeros((), dtype=dtype, device=device)])
        if (gradient := piece.gradient) is not None and gradient.numel() > 0:
            values = gradient.coalesce().values() if gradient.is_sparse else gradient
            found.append(torch.linalg.vector_norm(values, norm_type, dtype=dtype).to(device))
    terms = [torch.zeros((), dtype=dtype, device=device)]
    for groups, found in norms.items():
        local = torch.stack(found)
        # MAX does not reliably carry a NaN between ranks, but does carry infinity.
        term = local.max().nan_to_num(math.inf, math.inf) if is_max else local.pow(norm_type).sum()
        for group in replicas if groups is None else groups:
            dist.all_reduce(term, dist.ReduceOp.MAX if is_max else dist.ReduceOp.SUM, group=group)
            if groups is None and not is_max:
                term /= group.size()  # the mean: ranks must agree even on rank-local gradients
        terms.append(term)
    return torch.stack(terms).max() if is_max else torch.stack(terms).sum().pow(1 / norm_type)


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
