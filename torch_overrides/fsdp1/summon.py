"""Mend FSDP1's own ``summon_full_params``: for inference inside it, for layers, and for edits."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils, _unshard_param_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState

from ..core.entry import is_between_passes, pause_watching, refresh, resume_watching
from ..core.meeting import meet
from ..core.registry import UNITS
from ..core.tensors import get_data, is_dtensor
from ..core.tracing import recorded
from ..core.units import DataParallel, ParamInfo
from ..patching.activation import ACTIVATION
from ..patching.patcher import Function, Patcher, temporarily
from .unit import UNIT, Fsdp1Unit, units_in
from .weights import is_idle, is_other_memory_alike, needs_unshard


def install(patcher: Patcher) -> None:
    """There is nothing to replace: the wrapper in forward.py asks whether this is active."""


def forward_in_a_summon(fsdp: FSDP, forward: Callable[[], object]) -> object:
    """Stock torch reshards after the forward, then writes the shard back as if it were full."""
    if torch.is_grad_enabled() or not ACTIVATION.is_active("fsdp1_summon"):
        return forward()
    state, handle = fsdp.training_state, fsdp._handle
    # A layer's summon has not initialised the unit. That needs the handle, which is hidden below.
    _runtime_utils._lazy_init(fsdp, fsdp)
    try:
        if handle and handle._uses_param_mixed_precision:
            return _in_low_precision(fsdp, forward)
        with temporarily(fsdp, why="with no handle, torch skips unshard and reshard", _handle=None):
            return forward()
    finally:
        fsdp.training_state = state


def _in_low_precision(fsdp: Any, forward: Callable[[], object]) -> object:
    handle = fsdp._handle
    handle._training_state = HandleTrainingState.IDLE  # or torch would leave the inputs uncast
    summoned = getattr(handle.flat_param, "_full_prec_full_param_padded", None)
    if summoned is not None and summoned.untyped_storage().size() > 0 and handle.needs_unshard():
        # Cast here: an all-gather would be a collective, and would miss edits made in the summon.
        handle._alloc_padded_unsharded_flat_param().copy_(summoned)
    try:
        return forward()
    finally:
        # The full-precision unsharded parameter is still allocated, so this does not communicate.
        handle._training_state = HandleTrainingState.SUMMON_FULL_PARAMS
        stream = fsdp._device_handle.current_stream()
        if handle.uses_sharded_strategy:
            # ``_unshard`` frees the low-precision parameter, which may be another stream's memory.
            _runtime_utils._no_dispatch_record_stream(handle.flat_param._full_param_padded, stream)
        _runtime_utils._unshard(fsdp, handle, stream, stream)
        handle._use_unsharded_views(as_params=True)


def install_for_layers(patcher: Patcher) -> None:
    takes = ["module", "recurse", "writeback", "rank0_only", "offload_to_cpu", "with_grads"]
    patcher.wrap(
        _unshard_param_utils, "_unshard_params", _summon_the_owners, takes=takes, rebind_in="torch."
    )


def _summon_the_owners(original: Function) -> Function:
    """Stock torch finds no unit in such a layer, all-gathers nothing, and shows its shards."""

    @contextlib.contextmanager
    def _unshard_params(
        module: nn.Module, recurse: bool, *args: Any, **kwargs: Any
    ) -> Iterator[None]:
        if recurse:
            refresh(units_in(module), "summon_full_params of {}")
        with contextlib.ExitStack() as stack:
            for owner, infos in recover_owners_outside(module):
                if recurse or any(info.module is module for info in infos):
                    meet_to_summon(owner, f"summon_full_params({UNITS.path(module)})", "calls")
                    stack.enter_context(recorded("all_gather_for_a_part", owner.path))
                    stack.enter_context(owner.summoned(*args, **kwargs))
            stack.enter_context(original(module, recurse, *args, **kwargs))
            yield

    return _unshard_params


def meet_to_summon(unit: Fsdp1Unit, caller: str, override: str) -> None:
    """Meet the other ranks if a summon of this unit is going to all-gather."""
    handle = unit.fsdp._handle
    # Under mixed precision a summon needs the full-precision weights, which are never kept.
    if needs_unshard(handle) or (
        handle.uses_sharded_strategy and handle._uses_param_mixed_precision
    ):
        ranks = DataParallel((unit.fsdp.process_group,), unit.fsdp.compute_device)
        meet(ranks, unit.meeting_key, caller, override)


def recover_owners_outside(part: nn.Module) -> list[tuple[Fsdp1Unit, list[ParamInfo]]]:
    """Recover the outside owners of the part's weights from a failed backward; return idle ones.

    The weights of an owner that is running or summoned are in place already.
    """
    owned = [
        (owner, infos)
        for owner, infos in UNITS.owners_outside(part)
        if isinstance(owner, Fsdp1Unit)
    ]
    for owner, _ in owned:
        owner.recover()
    return [(owner, infos) for owner, infos in owned if is_idle(owner.fsdp._handle)]


@contextlib.contextmanager
def _keeping_assignments(unit: Fsdp1Unit) -> Iterator[None]:
    """Within a summon, write each ``p.data = new`` into the view that torch will write back.

    A weight that is cast or moved in a summon is usually meant for export only, so it is skipped.
    """
    params = [getattr(info.module, info.name, None) for info in unit.param_infos()]
    views = [
        (param, get_data(param))
        for param in params
        if isinstance(param, torch.Tensor) and not is_dtensor(param)
    ]
    yield
    # If a forward with gradients ran in the summon, it has resharded the unit.
    if views and unit.fsdp._handle._training_state is HandleTrainingState.SUMMON_FULL_PARAMS:
        for param, view in views:
            if is_other_memory_alike(param, view):
                view.copy_(get_data(param))


def announce_summon(original: Function) -> Function:
    """A stock summon or state dict reads a kept unit's parameters, even if the shard is newer."""

    @contextlib.contextmanager
    def _unshard_fsdp_state_params(
        module: nn.Module, state: FSDP, writeback: bool, *args: object, **kwargs: object
    ) -> Iterator[None]:
        unit: Fsdp1Unit | None = state.__dict__.get(UNIT)
        if unit is None or not unit.is_idle() or unit.is_unsharded_by_user:
            with original(module, state, writeback, *args, **kwargs):
                yield
            return
        with contextlib.ExitStack() as stack:
            if is_between_passes(unit):
                stack.callback(resume_watching, [unit])
            pause_watching([unit], refresh_for="a summon of {}")
            unit.before_reshard()  # torch itself writes back edits made in a summon
            stack.enter_context(temporarily(unit, why="it is summoned", is_unsharded_by_user=True))
            stack.enter_context(original(module, state, writeback, *args, **kwargs))
            if writeback:
                stack.enter_context(_keeping_assignments(unit))
            yield

    return _unshard_fsdp_state_params
