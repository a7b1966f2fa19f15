"""Run a function other than ``forward`` as an FSDP1 unit's forward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import TrainingState

from .._torch_helpers import in_backward, method_expects_backward
from .backward import settle
from .roles import Unit, handles_of, subtree
from .storage import Footprint, meet_ranks, must_gather, reshards_after_forward

_WRAPPED = "_fsdp_wrapped_module"


class _Detour:
    """Shadows the wrapped module until FSDP calls it, and runs ``function`` in its place."""

    def __init__(self, unit: Unit, function: Callable[[list[Any]], Any]) -> None:
        self._unit, self._function = unit, function

    def __getattr__(self, name: str) -> Any:
        return getattr(self._unit._modules[_WRAPPED], name)

    def __call__(self, tensors: list[Any]) -> Any:
        del self._unit.__dict__[_WRAPPED]
        return self._function(tensors)


def run_as_forward(unit: Unit, function: Callable[[list[Any]], Any], tensors: list[Any]) -> Any:
    """Call ``function`` on the prepared ``tensors``, with the unit's weights gathered."""
    if unit.training_state is TrainingState.FORWARD_BACKWARD and not in_backward():
        return function(tensors)  # called from the unit's own forward
    grad_enabled = torch.is_grad_enabled()
    summoned = unit.training_state is TrainingState.SUMMON_FULL_PARAMS
    if summoned and len(subtree(unit)) == 1:
        return function(tensors)  # every weight is in place, in full precision
    unit.__dict__[_WRAPPED] = _Detour(unit, _in_grad_mode(function, grad_enabled))
    try:
        # generate() turns gradients off only inside, too late to keep the weights summoned.
        with torch.set_grad_enabled(grad_enabled and not summoned):
            return FSDP.forward(unit, tensors)
    finally:
        unit.__dict__.pop(_WRAPPED, None)


def run_method(
    unit: Unit, function: Callable[[list[Any]], Any], tensors: list[Any], caller: str, override: str
) -> Any:
    """As ``run_as_forward``, for a call that gathers nothing on stock torch."""
    settle(unit)
    if unit.training_state is not TrainingState.IDLE or in_backward():
        return run_as_forward(unit, function, tensors)
    _runtime_utils._lazy_init(unit, unit)
    units = subtree(unit)
    if must_gather(unit) or any(
        must_gather(inner) and reshards_after_forward(inner._handle) for inner in units
    ):
        meet_ranks(unit, caller, override)
    footprint = Footprint(units)
    output = None
    try:
        output = run_as_forward(unit, function, tensors)
        return output
    finally:
        if not method_expects_backward(output):
            footprint.erase()


def works_as_it_is(unit: Unit) -> bool:
    """Whether the unit's weights are whole and usable in full precision, outside its forward."""
    handle = unit._handle
    is_whole = unit.training_state is TrainingState.SUMMON_FULL_PARAMS or (
        handle is not None
        and not handle.uses_sharded_strategy
        and handle._use_orig_params
        and not torch.is_grad_enabled()
    )
    autocasts = torch.is_autocast_enabled() or torch.is_autocast_cpu_enabled()
    inner = handles_of(FSDP.fsdp_modules(unit)[1:]) if is_whole and not autocasts else []
    return is_whole and not any(each._uses_param_mixed_precision for each in inner)


def _in_grad_mode(
    function: Callable[[list[Any]], Any], enabled: bool
) -> Callable[[list[Any]], Any]:
    def run(tensors: list[Any]) -> Any:
        with torch.set_grad_enabled(enabled):
            return function(tensors)

    return run
