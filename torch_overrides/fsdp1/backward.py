"""Finalise, at the end of a backward, the units through which it entered.

Only those: another part may be waiting for a backward of its own, as a
generator does while its discriminator trains.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch.autograd import Variable
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState

from .._patching import Function, Patcher, require
from .._torch_helpers import in_backward
from .passes import Passes, passes_of
from .roles import PASSES, ROLE, Unit, acting_as_root, handles_of, role_of, subtree
from .storage import HOOK_STATE, disarm, make_idle

# Units whose gradient from no_sync() is not reduced yet, in an order that all ranks share.
_unsynced: weakref.WeakKeyDictionary[Unit, None] = weakref.WeakKeyDictionary()


def install(patcher: Patcher) -> None:
    require(
        _runtime_utils,
        "_post_backward_final_callback",
        takes=["state", "module"],
        uses=["_all_fsdp_states", "_sync_gradients", "_post_forward_index"],
    )
    require(_runtime_utils, "_post_backward_hook", takes=["state", "handle"])
    require(
        _runtime_utils, "_register_post_backward_hook", takes=["state", "handle"], uses=[HOOK_STATE]
    )
    require(
        _runtime_utils,
        "_unshard",
        takes=["state", "handle", "unshard_stream", "pre_unshard_stream"],
    )
    require(_runtime_utils, "_reset_flat_param_grad_info_if_needed", takes=["handles"])
    patcher.wrap(
        _runtime_utils,
        "_pre_backward_hook",
        _joining,
        takes=["state", "module", "handle"],
        uses=[
            "_post_backward_callback_queued",
            "_ran_pre_backward_hook",
            "_needs_pre_backward_unshard",
        ],
    )
    patcher.wrap(
        _runtime_utils,
        "_share_state_and_init_handle_attrs",
        _settling_before_adoption,
        takes=["root_state", "root_module"],
    )


def settle(member: Unit) -> None:
    """Make units idle whose backward raised, and so never reached its callback."""
    passes = passes_of(member)
    if not passes.covered or in_backward():
        return
    passes.failed_backward = type(passes.joined[0].module).__name__
    for unit in passes.covered:
        handle = unit._handle
        make_idle(unit)
        if handle is not None:
            disarm(handle)
            handle.flat_param.__dict__.pop("_saved_grad_shard", None)
            handle.flat_param._post_backward_called = False
            for param in (handle.flat_param, *(handle.flat_param._params or ())):
                param.grad = None
    passes.joined, passes.covered = [], {}


def _settling_before_adoption(original: Function) -> Function:
    def _share_state_and_init_handle_attrs(root_state: Unit, root_module: Any) -> None:
        # Adoption replaces a part's passes, and with them the only trace of a failed backward.
        failed = None
        for unit in root_state._all_fsdp_states:
            if PASSES in unit._exec_order_data.__dict__:
                settle(unit)
                failed = failed or passes_of(unit).failed_backward
        original(root_state, root_module)
        passes_of(root_state).failed_backward = failed

    return _share_state_and_init_handle_attrs


def _joining(original: Function) -> Function:
    def _pre_backward_hook(state: Unit, module: Any, handle: Any, *args: Any) -> Any:
        shared = state._exec_order_data.__dict__
        if PASSES not in shared or state not in shared[PASSES].covered:
            if not isinstance(state, FSDP):  # the composable FSDP1 of torch 2.5 and earlier
                return original(state, module, handle, *args)
            _join(state)
        if state._is_root:
            state._post_backward_callback_queued = True  # ours stands for it
        if handle is not None:
            if not handle._ran_pre_backward_hook:
                handle._needs_pre_backward_unshard = True  # a later forward may have cleared it
                if HOOK_STATE not in handle.flat_param.__dict__:
                    _reopen(state, handle)
            elif (
                handle._training_state is HandleTrainingState.BACKWARD_POST
                and role_of(state).reused
            ):
                _reopen(state, handle)
        return original(state, module, handle, *args)

    return _pre_backward_hook


def _join(entry: Unit) -> None:
    passes = passes_of(entry)
    if passes.in_forward and torch.is_grad_enabled():
        return  # create_graph inside a forward: the outer backward still needs the weights
    if not passes.covered:
        Variable._execution_engine.queue_callback(functools.partial(_finish, passes))
    new = [unit for unit in subtree(entry) if unit not in passes.covered]
    passes.joined.append(entry)
    passes.covered.update(dict.fromkeys(new))
    _runtime_utils._reset_flat_param_grad_info_if_needed(handles_of(new))


@torch.enable_grad()
def _reopen(unit: Unit, handle: Any) -> None:
    """Prepare a unit again that the backward of another forward has already closed."""
    disarm(handle)
    # Gather as a forward does, which rebuilds the parameter views that were dropped.
    handle._training_state = HandleTrainingState.FORWARD
    unit._unshard_stream.wait_stream(unit._device_handle.current_stream())
    unit._pre_unshard_stream.wait_stream(unit._device_handle.current_stream())
    _runtime_utils._unshard(unit, handle, unit._unshard_stream, unit._pre_unshard_stream)
    _runtime_utils._register_post_backward_hook(unit, handle)
    handle._needs_pre_backward_unshard = handle._prefetched = True
    handle._ran_pre_backward_hook = False
    unit.training_state = TrainingState.IDLE


def _finish(passes: Passes) -> None:
    joined, covered = passes.joined, passes.covered
    order = joined[0]._exec_order_data
    for handle in order.handles_post_forward_order:
        handle._post_forward_index = None  # torch is about to clear the list that these index
    # torch reads from this one unit whether to wait for reductions and offloading.
    lead = max(joined, key=lambda unit: (unit._sync_gradients, unit.cpu_offload.offload_params))
    if _unsynced and lead._sync_gradients:
        for unit in list(_unsynced):
            if unit._exec_order_data is order and unit._sync_gradients:
                del _unsynced[unit]
                covered[unit] = None
                if unit._handle._training_state is not HandleTrainingState.BACKWARD_POST:
                    _reduce_now(unit)
    for unit in covered:
        handle = unit._handle
        if handle is None:
            continue
        handle._needs_pre_forward_unshard = False  # set by a root that was recomputed
        # Casting or moving a parameter replaces its AccumulateGrad, and only the first has a hook.
        if handle._training_state is HandleTrainingState.BACKWARD_PRE and (
            handle._uses_param_mixed_precision or handle._offload_params
        ):
            _reduce_now(unit)
        if not unit._sync_gradients and handle._training_state is HandleTrainingState.BACKWARD_POST:
            _unsynced[unit] = None
    with acting_as_root(lead, list(covered)):
        _runtime_utils._post_backward_final_callback(lead, lead)
    passes.joined, passes.covered = [], {}
    _forget_entries(passes, covered)


def _reduce_now(unit: Unit) -> None:
    """Run the post-backward hook for a gradient that autograd will not run it for."""
    handle = unit._handle
    if handle._training_state is HandleTrainingState.IDLE:
        _runtime_utils._reset_flat_param_grad_info_if_needed([handle])  # honour zero_grad()
    if handle.flat_param.grad is not None and handle.flat_param.requires_grad:
        unit.training_state = TrainingState.FORWARD_BACKWARD
        handle._training_state = HandleTrainingState.BACKWARD_PRE
        if (
            handle.needs_unshard()
        ):  # the hook frees this buffer, and torch 2.2 insists on finding it
            handle._alloc_padded_unsharded_flat_param()
        _runtime_utils._post_backward_hook(unit, handle, handle.flat_param)
    else:
        handle.flat_param._post_backward_called = False  # or torch would look for a reduced one


def _forget_entries(passes: Passes, finalised: dict[Unit, None]) -> None:
    for unit in finalised:
        if ROLE in unit.__dict__:
            role = unit.__dict__[ROLE]
            role.reused = False
            if role.entry_dtypes:
                role.entry_dtypes.clear()
    for entry in list(passes.awaiting):
        if entry in finalised:
            del passes.awaiting[entry]
            continue
        # This backward may have prefetched a waiting unit, or woken a frozen one by its inputs.
        for unit in subtree(entry):
            handle = unit._handle
            if handle and (
                handle._prefetched or unit.training_state is TrainingState.FORWARD_BACKWARD
            ):
                make_idle(unit)
