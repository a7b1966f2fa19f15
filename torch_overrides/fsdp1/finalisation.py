"""End an FSDP1 backward for the units that it reached. See [Note: Who finalises a backward]."""

from __future__ import annotations

import math

import torch
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState
from torch.distributed.fsdp._flat_param import FlatParameter, FlatParamHandle

from ..core.passes import resume_watching
from ..core.tree import Tree
from .unit import Fsdp1Unit

_PRE, _POST = HandleTrainingState.BACKWARD_PRE, HandleTrainingState.BACKWARD_POST


def finalise(tree: Tree[Fsdp1Unit], is_autograd_grad: bool, creates_graph: bool) -> None:
    acting_root = _choose_acting_root(list(tree.in_backward))
    finished = _forget_post_forward_order(acting_root)
    if acting_root.fsdp._sync_gradients:
        _reduce_what_no_sync_left(tree)
    reached = list(tree.in_backward)
    _reduce_and_note_gradients(tree, reached, is_autograd_grad)
    _run_torchs_final_callback(acting_root, reached)
    tree.in_backward = {}
    _put_other_entries_back_to_wait(tree, reached)
    _reshard_unused_prefetches(tree, finished)
    if creates_graph:  # a backward through that graph leads into the units, past their outputs
        for unit in reached:
            if unit.fsdp._handle is not None:
                unit.join_on_gradient()
    resume_watching(reached)


def _choose_acting_root(reached: list[Fsdp1Unit]) -> Fsdp1Unit:
    """Choose the unit whose settings tell torch whether to wait for reductions and offloading."""
    syncing = [unit for unit in reached if unit.fsdp._sync_gradients] or reached
    offloading = [unit for unit in syncing if unit.fsdp.cpu_offload.offload_params]
    return (offloading or syncing)[0]


def _forget_post_forward_order(unit: Fsdp1Unit) -> list[FlatParamHandle]:
    """Return the handles in torch's post-forward order, and drop their indices into it.

    Torch is about to clear that order, including the handles that this backward did not reach.
    """
    finished = list(unit.fsdp._exec_order_data.handles_post_forward_order)
    for handle in finished:
        handle._post_forward_index = None
    return finished


def _reduce_what_no_sync_left(tree: Tree[Fsdp1Unit]) -> None:
    """An earlier backward may have accumulated in units that this one did not reach."""
    for unit in list(tree.unsynced):
        if unit.fsdp._sync_gradients:
            del tree.unsynced[unit]
            tree.in_backward[unit] = None
            if unit.fsdp._handle._training_state is not _POST:
                _reduce_now(unit)


def _reduce_and_note_gradients(
    tree: Tree[Fsdp1Unit], reached: list[Fsdp1Unit], is_autograd_grad: bool
) -> None:
    # In the order of a usual backward. A rank that has repeated a forward alone reduces some units
    # here that the other ranks have reduced from their hooks.
    for unit in sorted(reached, key=_place_in_forward)[::-1]:
        if unit.entry_dtypes:
            unit.entry_dtypes_after_backward |= unit.entry_dtypes
            unit.entry_dtypes.clear()
        if (handle := unit.fsdp._handle) is None:
            continue
        if not is_autograd_grad:
            unit.backward_may_be_alone = False
        handle._needs_pre_forward_unshard = False  # set by a root that was recomputed
        # Casting or moving a parameter replaces its AccumulateGrad, and only the first has a hook.
        may_lack_hook = handle._uses_param_mixed_precision or handle._offload_params
        # torch.autograd.grad adds to no gradient, so it leaves nothing to reduce.
        if handle._training_state is _PRE and may_lack_hook and not is_autograd_grad:
            _reduce_now(unit)
        if handle._training_state is _POST and not unit.fsdp._sync_gradients:
            tree.unsynced[unit] = None


def _place_in_forward(unit: Fsdp1Unit) -> float:
    """Return where the unit ran in the first iteration, or infinity if it did not."""
    index = unit.fsdp._handle and unit.fsdp._handle._pre_forward_order_index
    return math.inf if index is None else index


def _run_torchs_final_callback(acting_root: Fsdp1Unit, reached: list[Fsdp1Unit]) -> None:
    """Torch's callback expects a gradient for each unit, so repair the units that got none."""
    gradients = _gradients_to_keep(reached)
    # Torch takes a NO_SHARD unit for idle, although its modules hold views in place of parameters
    # if it was prefetched but not used, or prepared for a backward that gave it no gradient.
    with_views = [
        unit
        for unit in reached
        if (handle := unit.fsdp._handle) and not handle.uses_sharded_strategy
        if handle._prefetched or handle._training_state is _PRE
    ]
    with acting_root.acting_as_root(reached):
        _runtime_utils._post_backward_final_callback(acting_root.fsdp, acting_root.fsdp)
    for unit in with_views:
        unit.make_idle(free=False)
    for flat_param, gradient in gradients:
        flat_param.grad = gradient


def _gradients_to_keep(
    reached: list[Fsdp1Unit],
) -> list[tuple[FlatParameter, torch.Tensor | None]]:
    """Return what the units that got no gradient from this backward had before it."""
    gradients = []
    for unit in reached:
        handle = unit.fsdp._handle
        if handle is None or handle.flat_param._post_backward_called:
            continue
        flat_param = handle.flat_param
        if unit.fsdp._sync_gradients and "_saved_grad_shard" in flat_param.__dict__:
            gradients.append((flat_param, flat_param._saved_grad_shard))  # torch would drop it
        elif handle._offload_params and handle._training_state is not _PRE:
            gradients.append((flat_param, flat_param.grad))  # torch would restore an older one
    return gradients


def _put_other_entries_back_to_wait(tree: Tree[Fsdp1Unit], reached: list[Fsdp1Unit]) -> None:
    """Make the units below the entry units that this backward did not reach idle again.

    Their backward is yet to come, but this one may have prefetched them or changed their state.
    """
    if tree.run_by_several_entries:
        tree.run_by_several_entries.difference_update(reached)
    for entry in list(tree.awaiting_backward):
        if entry in reached:
            del tree.awaiting_backward[entry]
            continue
        for unit in entry.subtree():
            is_in_pass = unit.fsdp.training_state is TrainingState.FORWARD_BACKWARD
            if unit.fsdp._handle and (unit.fsdp._handle._prefetched or is_in_pass):
                unit.make_idle()


def _reshard_unused_prefetches(tree: Tree[Fsdp1Unit], finished: list[FlatParamHandle]) -> None:
    """Torch prefetches any finished forward's units, even if its entry unit is gone or adopted."""
    if unused := [handle for handle in finished if handle._prefetched]:
        for unit in tree.units or ():
            if unit.fsdp._handle in unused:
                unit.make_idle()


def _reduce_now(unit: Fsdp1Unit) -> None:
    """Run the post-backward hook for a gradient that autograd will not run it for."""
    fsdp, handle = unit.fsdp, unit.fsdp._handle
    if handle._training_state is HandleTrainingState.IDLE:
        _runtime_utils._reset_flat_param_grad_info_if_needed([handle])  # honour zero_grad()
    if handle.flat_param.grad is None or not handle.flat_param.requires_grad:
        handle.flat_param._post_backward_called = False  # or torch would look for a reduced one
        return
    fsdp.training_state = TrainingState.FORWARD_BACKWARD
    handle._training_state = _PRE
    is_resharded, free_events = handle.needs_unshard(), fsdp._free_event_queue._queue
    if is_resharded:  # the hook frees this buffer, and torch 2.2 insists on finding it
        handle._alloc_padded_unsharded_flat_param()
    queued = len(free_events)
    _runtime_utils._post_backward_hook(fsdp, handle, handle.flat_param)
    if is_resharded and len(free_events) > queued:
        # limit_all_gathers expects one event for each all-gather; with more, it stops limiting.
        free_events.pop()
