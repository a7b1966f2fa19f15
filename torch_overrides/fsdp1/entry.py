"""Whichever unit a forward enters through does the root's duties for that pass."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState

from .._patching import Function, Patcher, require
from .._torch_helpers import (
    expects_backward,
    in_backward,
    split_off_tensors,
    tensors_in,
    warn_of_failed_backward,
)
from . import backward
from .passes import Passes, passes_of
from .roles import PASSES, Unit, acting_as_root, role_of, subtree
from .storage import Footprint, is_armed, make_idle, must_gather, reshards_after_forward

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def install(patcher: Patcher) -> None:
    require(
        _runtime_utils,
        "_root_pre_forward",
        takes=["state", "module", "args", "kwargs"],
        uses=["_is_root", "_all_fsdp_states", "_all_handles", "_wait_for_computation_stream"],
    )
    require(_runtime_utils, "_reshard", takes=["state", "handle", "free_unsharded_flat_param"])
    patcher.wrap(FSDP, "forward", _entering, uses=["_root_pre_forward", "_post_forward_reshard"])
    patcher.wrap(
        _runtime_utils,
        "_post_forward_reshard",
        _keeping_entry_weights,
        takes=["state", "handle"],
        uses=["_is_root"],
        rebind_in="torch.",
    )
    backward.install(patcher)


def root_duties(unit: Unit, args: Args, kwargs: Kwargs, units: list[Unit] | None = None) -> Any:
    """Wait for the optimizer's writes, cast buffers, and return the inputs moved and cast."""
    tensors, merge = split_off_tensors(args, kwargs)
    with acting_as_root(unit, units):
        prepared: Any = _runtime_utils._root_pre_forward(unit, unit, (tensors,), {})
    return merge(prepared[0][0])


def _entering(original: Function) -> Function:
    def forward(self: Unit, /, *args: Any, **kwargs: Any) -> Any:
        shared = self._exec_order_data.__dict__
        if PASSES in shared and shared[PASSES].in_forward:
            return original(self, *args, **kwargs)
        enter = _recompute if in_backward() else _enter
        return enter(original, self, args, kwargs)

    return forward


def _enter(forward: Function, unit: Unit, args: Args, kwargs: Kwargs) -> Any:
    backward.settle(unit)
    _runtime_utils._lazy_init(unit, unit)
    passes, role, units = passes_of(unit), role_of(unit), subtree(unit)
    if (failed := passes.failed_backward) is not None:
        passes.failed_backward = None
        warn_of_failed_backward(failed)
    is_part = role.was_nested or not unit._is_root
    if not role.entered:
        role.entered = True
        if not is_part:
            _restart_forward_order(unit)
    if unit._use_full_prec_in_eval:
        unit._needs_buffer_dtype_restore_check = True  # another entry may have upcast them
    # A real root that runs twice is left to torch, which gathers each unit once for both.
    irregular = is_part or hasattr(type(unit), "_stands_in") or any(passes.awaiting.values())
    if torch.is_grad_enabled() and irregular:
        for member in units:
            if member._handle is not None and is_armed(member._handle):
                role_of(member).reused = True
    footprint = Footprint(units) if is_part else None
    passes.in_forward = True
    passes.keeps_weights = unit if not is_part or role.leads else None
    finished_before = len(unit._exec_order_data.handles_post_forward_order)
    try:
        if not unit._is_root:
            inputs = tensors_in((args, kwargs))
            # Reentrant checkpointing runs its first forward with gradients off.
            if torch.is_grad_enabled() or any(tensor.requires_grad for tensor in inputs):
                role.entry_dtypes.add(tuple(tensor.dtype for tensor in inputs))
            args, kwargs = root_duties(unit, args, kwargs)
        output = forward(unit, *args, **kwargs)
    except BaseException:
        _finish_interrupted(units, finished_before)
        if torch.is_grad_enabled():
            passes.awaiting[unit] = is_part
        elif footprint is not None:
            footprint.erase()
        raise
    finally:
        passes.in_forward = False
        passes.keeps_weights = None
        if unit.forward_prefetch:
            _drop_unused_prefetches(units)
    if footprint is not None and not expects_backward(output):
        footprint.erase()
    elif torch.is_grad_enabled():
        passes.awaiting[unit] = is_part
    return output


def _recompute(forward: Function, unit: Unit, args: Args, kwargs: Kwargs) -> Any:
    """Repeat a checkpointed forward, as an entry only if the first run was one."""
    _runtime_utils._lazy_init(unit, unit)
    entry_dtypes = role_of(unit).entry_dtypes
    if (
        entry_dtypes
        and tuple(tensor.dtype for tensor in tensors_in((args, kwargs))) in entry_dtypes
    ):
        # Over no units: their gradients and prefetches belong to the running backward.
        args, kwargs = root_duties(unit, args, kwargs, units=[])
    passes = passes_of(unit)
    passes.in_forward = True
    try:
        return forward(unit, *args, **kwargs)
    finally:
        passes.in_forward = False


def _keeping_entry_weights(original: Function) -> Function:
    def _post_forward_reshard(state: Unit, handle: Any) -> None:
        shared = state._exec_order_data.__dict__
        passes: Passes | None = shared[PASSES] if PASSES in shared else None  # noqa: SIM401
        if passes is None or (passes.keeps_weights is state) == state._is_root:
            original(state, handle)
            return
        is_root = state._is_root
        state._is_root = passes.keeps_weights is state or (
            is_root and not role_of(state).was_nested
        )
        try:
            original(state, handle)
        finally:
            state._is_root = is_root

    return _post_forward_reshard


def _restart_forward_order(root: Unit) -> None:
    """Forward prefetch follows the first iteration, which must be the root's and not a part's."""
    order = root._exec_order_data
    for handle in order.handles_pre_forward_order:
        handle._pre_forward_order_index = None
    order.handles_pre_forward_order.clear()
    order._iter = 0


def _drop_unused_prefetches(units: list[Unit]) -> None:
    for unit in units:
        handle = unit._handle
        if handle is not None:
            handle._needs_pre_forward_unshard = False
            if handle._prefetched and handle._training_state is HandleTrainingState.IDLE:
                make_idle(unit, free=reshards_after_forward(handle))


def _finish_interrupted(units: list[Unit], finished_before: int) -> None:
    """End a forward that raised as it ends on the ranks where it did not.

    If the forward has freed nothing so far, this rank can repeat it alone, as on stock torch. Then
    nothing is freed now either.
    """
    finished = units[0]._exec_order_data.handles_post_forward_order[finished_before:]
    repeatable = not any(handle.needs_unshard() for handle in finished)
    for unit in reversed(units):
        if unit.training_state is TrainingState.FORWARD_BACKWARD:
            keeps = repeatable or must_gather(unit)
            reshard = None if keeps else _runtime_utils._post_forward_reshard
            output = torch.empty(0, requires_grad=True)  # so that all ranks prefetch alike
            _runtime_utils._post_forward(unit, unit._handle, reshard, unit, None, output)
            make_idle(unit, free=False)
