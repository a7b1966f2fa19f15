"""Make ``torch.nn.utils.clip_grad_norm_`` clip a sharded model by its true norm."""

from __future__ import annotations

import itertools
import math
import sys
import traceback
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad

from ..core.compile import is_compiling, traced
from ..core.meeting import meet
from ..core.notices import log_once
from ..core.registry import UNITS
from ..core.tensors import in_backward, is_dtensor
from ..core.unit import Layout, Unit
from ..patching.patcher import Function, Patcher
from .clipping import clip_pieces, piece_of
from .freshness.optimizers import parameters_to_clip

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
    patcher.on_revert(UNITS.subscribe(_OWNERS.note))


class _Owners:
    """Finds a parameter's unit by its id, so that a call pays for its own parameters only."""

    def __init__(self) -> None:
        self._units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()

    def note(self, unit: Unit) -> None:
        self._units.update(dict.fromkeys(map(id, unit.parameters()), unit))

    def positions(self, params: list[Any]) -> dict[Unit, set[int]]:
        """Return the FSDP1 units that own any of ``params``, with the positions of those."""
        ids = set(map(id, params))
        found = {}
        for unit in dict.fromkeys(filter(None, map(self._units.get, map(id, params)))):
            own, every = unit.parameters(), {weight.position for weight in unit.weights()}
            # One flat parameter stands for all of a unit's weights.
            found[unit] = {at for at in every if id(own[min(at, len(own) - 1)]) in ids}
        return {unit: positions for unit, positions in found.items() if positions}


_OWNERS = _Owners()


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
    owners = _OWNERS.positions(params)
    if not params:  # a list of those with gradients may be empty on this rank alone
        owners = {unit: {0} for unit in UNITS.all() if unit.has_gradients_elsewhere_only()}
    if any(unit in unit.tree.unsynced for unit in owners):
        return None  # no_sync has left each rank whole gradients of its own
    # A summoned unit's gradients are whole, and a running one's are not final.
    sharded = [
        unit
        for unit in owners
        if unit.has_flat_shards() and unit.is_idle() and not unit.is_gathered_on_request
    ]
    if not norm_type > 0 or in_backward():
        return None
    layout: Layout | None
    if sharded:
        if math.isinf(max_norm):
            _log_on_the_first_rank(_LOCAL_NORM)
            return None
        layout, name = sharded[0].layouts()[0], sharded[0].path
    elif (layout := _layout_of_mixed_gradients(params)) is not None:
        name = "the model"
    else:
        return None
    _meet_the_first_time(layout, list(owners))
    _log_on_the_first_rank(_GLOBAL_NORM)
    for unit in owners:
        unit.has_unclipped_gradients = False
    owned = {id(param) for unit in owners for param in unit.parameters()}
    pieces = itertools.chain(
        *(unit.gradient_pieces(sorted(positions)) for unit, positions in owners.items()),
        (piece_of(param) for param in params if id(param) not in owned),
    )
    return clip_pieces(pieces, layout, name, max_norm, norm_type, error_if_nonfinite)


def _layout_of_mixed_gradients(params: list[Any]) -> Layout | None:
    """Return where to meet, if torch would refuse these gradients for being on different meshes."""
    meshes = [getattr(param, "device_mesh", None) for param in params if param.grad is not None]
    first = next((param for param in params if is_dtensor(param)), None)
    if first is None or len(set(meshes)) < 2 or first._op_dispatcher._allow_implicit_replication:
        return None
    unit = next(
        (each for each in UNITS.all() if any(own is first for own in each.parameters())), None
    )
    return None if unit is None else unit.layouts()[0]


def _meet_the_first_time(layout: Layout, units: list[Unit]) -> None:
    """A line that all ranks have run with these units is trusted, so steps stay off the store."""
    call = _call_site(), frozenset(map(weakref.ref, units))
    known = _have_met.setdefault(layout.groups[0], set())
    if call not in known:
        meet(layout.groups, layout.device, "clip_grad_norm_", "clip_grad_norm_", "clip_grad_norm")
        known.add(call)


def _call_site() -> tuple[str, int] | None:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not frame.f_globals.get("__name__", "").startswith(("torch.", "torch_overrides.")):
            return frame.f_code.co_filename, line
    return None


def _log_on_the_first_rank(message: str) -> None:
    if dist.get_rank() == 0:
        log_once(message)
