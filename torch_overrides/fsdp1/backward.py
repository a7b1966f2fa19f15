"""End a backward that entered anywhere. See [Note: Who finalises a backward]."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.autograd import Variable
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState

from ..core.backward import GRAD_CALL
from ..core.passes import Tree, pause_watching, resume_watching
from ..core.streams import order_streams
from ..patching.patcher import Function, Patcher, lend, require
from .handles import HOOK_STATE, handles_of, has_views
from .unit import UNIT, Fsdp1Unit, unit_of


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
    require(_runtime_utils.FlatParamHandle, "pre_unshard", uses=["_skip_writeback_check"])
    patcher.wrap(
        _runtime_utils,
        "_unshard",
        _gather_after_reducing,
        takes=["state", "handle", "unshard_stream", "pre_unshard_stream"],
        rebind_in="torch.",
    )
    require(_runtime_utils, "_reset_flat_param_grad_info_if_needed", takes=["handles"])
    patcher.wrap(
        _runtime_utils,
        "_pre_backward_hook",
        _join_the_backward,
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
        _share_one_tree,
        takes=["root_state", "root_module"],
    )
    patcher.wrap(_runtime_utils, "register_multi_grad_hook", _note_leaf_inputs)


def _note_leaf_inputs(original: Function) -> Function:
    """This is the hook that reshards a frozen unit. For a leaf, it raises in ``autograd.grad``."""

    def register_multi_grad_hook(tensors: Any, hook: Any, *args: Any, **kwargs: Any) -> Any:
        if (unit := unit_of(hook.args[0])) is not None:
            unit.backward.has_hook_on_a_leaf = any(each.is_leaf for each in tensors)
        return original(tensors, hook, *args, **kwargs)

    return register_multi_grad_hook


def _share_one_tree(original: Function) -> Function:
    """Units that torch initialises together must see each other's passes."""

    def _share_state_and_init_handle_attrs(root_state: Any, root_module: Any) -> None:
        units = list(filter(None, map(unit_of, root_state._all_fsdp_states)))
        for unit in units:
            unit.settle()  # while its own tree still knows of a backward that failed
        original(root_state, root_module)
        Tree.adopting(units)

    return _share_state_and_init_handle_attrs


def _join_the_backward(original: Function) -> Function:
    """A stock backward that misses the root is never finalised, and its gradients are lost."""

    def _pre_backward_hook(state: Any, module: Any, handle: Any, *args: Any) -> Any:
        unit = state.__dict__.get(UNIT)
        if unit is None:
            return original(state, module, handle, *args)
        if GRAD_CALL.reached is not None:
            GRAD_CALL.reached[unit] = None
        if unit not in unit.tree.in_backward:
            _join(unit)
        if state._is_root:
            state._post_backward_callback_queued = True  # _finalise does that callback's work
        if handle is not None:
            if not handle._ran_pre_backward_hook:
                handle._needs_pre_backward_unshard = True  # a later forward may have cleared it
                if HOOK_STATE not in handle.flat_param.__dict__:
                    unit.backward.reopen()
            elif (
                handle._training_state is HandleTrainingState.BACKWARD_POST
                and unit in unit.tree.shared
            ):
                unit.backward.reopen()
            is_frozen = not handle.flat_param.requires_grad
            if GRAD_CALL.reached is not None and is_frozen and unit.backward.has_hook_on_a_leaf:
                unit.backward.remove_post_backward_hook()
        return original(state, module, handle, *args)

    return _pre_backward_hook


def _gather_after_reducing(original: Function) -> Function:
    """Stock torch lets a gather, or what follows it, write a gradient that is still in use."""

    def _unshard(state: Any, handle: Any, unshard_stream: Any, pre_unshard_stream: Any) -> None:
        if not handle or (handle.uses_sharded_strategy and not handle._use_orig_params):
            return original(state, handle, unshard_stream, pre_unshard_stream)
        if not (handle.uses_sharded_strategy or handle._skip_writeback_check) and has_views(handle):
            # A recomputed root prefetches a unit that is already in its backward.
            why = "torch would take the views for new parameters, and drop the optimizer's"
            with lend(handle, why=why, _skip_writeback_check=True):
                return _unshard(state, handle, unshard_stream, pre_unshard_stream)
        # A second gather in one backward: the first reduction may still be writing.
        is_reducing = handle.flat_param._post_backward_called
        # Torch zeroes the gradients of frozen and cleared parameters, and nothing waits for that.
        may_zero = handle.flat_param.grad is not None and not handle._offload_params
        if not (is_reducing or may_zero):
            return original(state, handle, unshard_stream, pre_unshard_stream)
        compute = state._device_handle.current_stream()
        users = (compute, state._post_backward_stream, state._all_reduce_stream)
        order_streams(first=users if is_reducing else (), then=[pre_unshard_stream])
        original(state, handle, unshard_stream, pre_unshard_stream)
        order_streams(first=[pre_unshard_stream], then=users)

    return _unshard


def _join(entry: Fsdp1Unit) -> None:
    tree = entry.tree
    if tree.forward is not None and (torch.is_grad_enabled() or GRAD_CALL.reached is not None):
        return  # a gradient inside a forward: the outer backward still needs the weights
    if not tree.in_backward:
        Variable._execution_engine.queue_callback(functools.partial(_finalise, tree))
    new = [unit for unit in entry.subtree() if unit not in tree.in_backward]
    pause_watching(new)
    tree.in_backward.update(dict.fromkeys(new))
    _runtime_utils._reset_flat_param_grad_info_if_needed(handles_of(new))


def expect_backward_inside_forward(entry: Fsdp1Unit) -> None:
    """Lightning's manual optimisation does this, and stock torch finds the entry unprepared."""
    hook_state = entry.fsdp._handle.flat_param.__dict__.get(HOOK_STATE, ())
    if len(hook_state) == 2 and entry.tree.forward is not None:  # else the unit is frozen
        hook = hook_state[0].register_prehook(functools.partial(_leave_the_forward, entry))
        entry.tree.forward.lent.callback(hook.remove)


def _leave_the_forward(entry: Fsdp1Unit, _gradients: Any) -> None:
    """End the entry's forward where it stands, just before its first gradient arrives."""
    fsdp, tree = entry.fsdp, entry.tree
    if tree.forward is None or not entry.is_in_forward():
        return
    tree.forward = None  # so that the units that it calls from now on are entries themselves
    entry.make_idle(free=False)
    fsdp._handle._ran_pre_backward_hook = False
    _runtime_utils._pre_backward_hook(fsdp, fsdp, fsdp._handle, None)


def _finalise(tree: Tree) -> None:
    reached = tree.in_backward
    # torch reads from this one unit whether to wait for reductions and offloading.
    syncing = [unit for unit in reached if unit.fsdp._sync_gradients] or list(reached)
    lead = ([unit for unit in syncing if unit.fsdp.cpu_offload.offload_params] or syncing)[0]
    finished = list(lead.fsdp._exec_order_data.handles_post_forward_order)
    for handle in finished:
        handle._post_forward_index = None  # torch is about to clear the list that these index
    for unit in list(tree.unsynced) if lead.fsdp._sync_gradients else ():
        if unit.fsdp._sync_gradients:
            del tree.unsynced[unit]
            reached[unit] = None
            if unit.fsdp._handle._training_state is not HandleTrainingState.BACKWARD_POST:
                _reduce_now(unit)
    for unit in reached:
        if unit.entry_dtypes:
            unit.spent_dtypes |= unit.entry_dtypes
            unit.entry_dtypes.clear()
        if (handle := unit.fsdp._handle) is None:
            continue
        handle._needs_pre_forward_unshard = False  # set by a root that was recomputed
        # Casting or moving a parameter replaces its AccumulateGrad, and only the first has a hook.
        if handle._training_state is HandleTrainingState.BACKWARD_PRE and (
            handle._uses_param_mixed_precision
            or handle._offload_params
            or unit.backward.reduces_at_the_end
        ):
            _reduce_now(unit)
        unit.backward.reduces_at_the_end = False
        has_gradient = handle._training_state is HandleTrainingState.BACKWARD_POST
        unit.has_unclipped_gradients = has_gradient
        if has_gradient and not unit.fsdp._sync_gradients:
            tree.unsynced[unit] = None
    # Under CPU offload, torch gives each unit the last gradient that it ever offloaded.
    not_reduced = [
        (handle.flat_param, handle.flat_param.grad)
        for handle in handles_of(list(reached))
        if handle._offload_params and not handle.flat_param._post_backward_called
        if handle._training_state is not HandleTrainingState.BACKWARD_PRE
    ]
    # Torch drops what a unit had accumulated if this backward prepared it and added nothing.
    not_reduced += [
        (flat_param, flat_param._saved_grad_shard)
        for unit in reached
        if unit.fsdp._sync_gradients
        for flat_param in (handle.flat_param for handle in handles_of([unit]))
        if not flat_param._post_backward_called and "_saved_grad_shard" in flat_param.__dict__
    ]
    # Torch takes a NO_SHARD unit for idle, although its modules hold views in place of parameters
    # if it was prefetched in vain, or prepared for a backward that gave it no gradient.
    with_views = [
        unit
        for unit in reached
        if (each := unit.fsdp._handle) and not each.uses_sharded_strategy
        if each._prefetched or each._training_state is HandleTrainingState.BACKWARD_PRE
    ]
    with lead.acting_as_root(list(reached)):
        _runtime_utils._post_backward_final_callback(lead.fsdp, lead.fsdp)
    for unit in with_views:
        unit.make_idle(free=False)
    for flat_param, gradient in not_reduced:
        flat_param.grad = gradient
    tree.in_backward = {}
    if tree.shared:
        tree.shared.difference_update(reached)
    for entry in list(tree.awaiting):
        if entry in reached:
            del tree.awaiting[entry]
        else:
            _put_back_to_wait(entry)
    # Torch prefetches any finished forward's units, also if its entry is gone or has been adopted.
    if in_vain := [handle for handle in finished if handle._prefetched]:
        for unit in tree.members or ():
            if unit.fsdp._handle in in_vain:
                unit.make_idle()
    resume_watching(list(reached))


def _reduce_now(unit: Fsdp1Unit) -> None:
    """Run the post-backward hook for a gradient that autograd will not run it for."""
    fsdp, handle = unit.fsdp, unit.fsdp._handle
    if handle._training_state is HandleTrainingState.IDLE:
        _runtime_utils._reset_flat_param_grad_info_if_needed([handle])  # honour zero_grad()
    if handle.flat_param.grad is None or not handle.flat_param.requires_grad:
        handle.flat_param._post_backward_called = False  # or torch would look for a reduced one
        return
    fsdp.training_state = TrainingState.FORWARD_BACKWARD
    handle._training_state = HandleTrainingState.BACKWARD_PRE
    is_freed, free_events = handle.needs_unshard(), fsdp._free_event_queue._queue
    if is_freed:  # the hook frees this buffer, and torch 2.2 insists on finding it
        handle._alloc_padded_unsharded_flat_param()
    queued = len(free_events)
    _runtime_utils._post_backward_hook(fsdp, handle, handle.flat_param)
    if is_freed and len(free_events) > queued:
        free_events.pop()  # limit_all_gathers expects one for each gather, and stops limiting


def _put_back_to_wait(entry: Fsdp1Unit) -> None:
    """Another entry's backward may have prefetched these units, or woken a frozen one."""
    for unit in entry.subtree():
        is_awake = unit.fsdp.training_state is TrainingState.FORWARD_BACKWARD
        if unit.fsdp._handle and (unit.fsdp._handle._prefetched or is_awake):
            unit.make_idle()
