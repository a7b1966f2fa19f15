"""Clip by the norm that the unsharded model's gradients would have."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from .._groups import fsdp1_layout, layouts_around, require_for
from .._hierarchy import FSDP1_UNITS, FSDP2_UNITS, walk
from .._torch_helpers import is_dtensor
from ..fsdp1.ownership import outer_weights
from ..fsdp2.units import groups_of, state_of, states_in


class _Piece(NamedTuple):
    """This rank's piece of one gradient."""

    parameter: torch.Tensor
    gradient: torch.Tensor | None
    sharded_over: tuple[Any, ...] | None
    """The groups whose ranks hold the other pieces; None if the parameter is not sharded."""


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
    pieces = list(_pieces_of(model))
    total = _total_norm(pieces, norm_type, *layouts[0])
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"The gradient norm of order {norm_type} of {type(model).__name__} is non-finite, so "
            "it cannot be clipped. Skip this step, or pass error_if_nonfinite=False."
        )
    scale = (float(max_norm) / (total + 1e-6)).clamp(max=1.0)
    for piece in pieces:
        if piece.gradient is not None:
            piece.gradient.mul_(scale.to(piece.gradient.device))
    return total


def _total_norm(
    pieces: list[_Piece], norm_type: float, replicas: tuple[Any, ...], device: torch.device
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
    for sharded_over, found in norms.items():
        local = torch.stack(found)
        # MAX does not reliably carry a NaN between ranks, but does carry infinity.
        term = local.max().nan_to_num(math.inf, math.inf) if is_max else local.pow(norm_type).sum()
        for group in replicas if sharded_over is None else sharded_over:
            dist.all_reduce(term, dist.ReduceOp.MAX if is_max else dist.ReduceOp.SUM, group=group)
            if sharded_over is None and not is_max:
                term /= group.size()  # the mean: ranks must agree even on rank-local gradients
        terms.append(term)
    return torch.stack(terms).max() if is_max else torch.stack(terms).sum().pow(1 / norm_type)


def _pieces_of(model: nn.Module) -> Iterator[_Piece]:
    seen: set[int] = set()
    for unit, positions in _fsdp1_owners(model):
        flat_param = unit._handle.flat_param
        seen.update(
            map(id, (flat_param, *(flat_param._params or ()), *(flat_param._shared_params or ())))
        )
        yield from _fsdp1_pieces(model, unit, positions)
    inside = {id(module) for module in walk(model)}
    owners = [*states_in(model), *map(state_of, FSDP2_UNITS.owners_outside(model))]
    for group in groups_of(*dict.fromkeys(owners)):
        for param in group.fsdp_params:
            info = param._module_info
            if any(id(module) in inside for module in (info.module, *info.shared_modules)):
                gathered = param.__dict__.get("_unsharded_param")
                if (
                    getattr(gathered, "grad", None) is not None
                    or param.unsharded_accumulated_grad is not None
                ):
                    raise _not_reduced(model)
                # After a forward the module shows the gathered parameter, which has no gradient.
                seen.add(id(getattr(info.module, info.param_name)))
                yield _piece_of(param.sharded_param)
    yield from (_piece_of(param) for param in model.parameters() if id(param) not in seen)


def _piece_of(param: Any) -> _Piece:
    if not is_dtensor(param):
        return _Piece(param, param.grad, None)
    split_dims = [
        dim for dim, placement in enumerate(param.placements) if not placement.is_replicate()
    ]
    groups = tuple(param.device_mesh.get_group(dim) for dim in split_dims)
    return _Piece(param, None if param.grad is None else param.grad._local_tensor, groups)


def _fsdp1_owners(model: nn.Module) -> list[tuple[Any, list[int] | None]]:
    """Pair each unit that owns weights of ``model`` with their positions, or None for all."""
    inner: list[Any] = [module for module in walk(model) if module in FSDP1_UNITS]
    return [
        *((unit, None) for unit in inner if unit._handle is not None),
        *(
            (unit, sorted({weight.position for weight in weights}))
            for unit, weights in outer_weights(model)
        ),
    ]


def _fsdp1_pieces(model: nn.Module, unit: Any, positions: list[int] | None) -> Iterator[_Piece]:
    handle = unit._handle
    flat_param = handle.flat_param
    groups = fsdp1_layout(unit).groups[:1] if handle.uses_sharded_strategy else None
    handle._reset_flat_param_grad_info_if_needed()
    gradient = flat_param.grad
    if gradient is not None and gradient.shape != flat_param.shape:
        raise _not_reduced(model)
    if handle._use_orig_params:
        for at in range(len(flat_param._params)) if positions is None else positions:
            yield _Piece(flat_param, flat_param._params[at].grad, groups)
    elif positions is None or gradient is None:
        yield _Piece(flat_param, gradient, groups)
    else:
        for info in (flat_param._shard_param_infos[at] for at in positions):
            piece = (
                gradient.narrow(0, info.offset_in_shard, info.numel_in_shard)
                if info.in_shard
                else None
            )
            yield _Piece(flat_param, piece, groups)


def _not_reduced(model: nn.Module) -> RuntimeError:
    return RuntimeError(
        f"{type(model).__name__} has gradients that no_sync left unreduced. "
        "Run a backward outside no_sync before clipping."
    )
