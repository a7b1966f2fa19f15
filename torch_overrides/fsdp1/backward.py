"""End a backward that entered anywhere. See [Note: Who finalises a backward]."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import nn
from torch.autograd import Variable
from torch.autograd.graph import Node
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState
from torch.distributed.fsdp._flat_param import FlatParameter, FlatParamHandle

from ..core.entry import pause_watching, resume_watching
from ..core.tensors import in_autograd_grad
from ..core.units import Tree
from ..patching.patcher import Function, Patcher, require
from .root import share_one_tree
from .unit import UNIT, Fsdp1Unit, unit_of
from .weights import HOOK_STATE, handles_of, reshards_after_forward

_PRE, _POST = HandleTrainingState.BACKWARD_PRE, HandleTrainingState.BACKWARD_POST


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
        share_one_tree,
        takes=["root_state", "root_module"],
    )
    patcher.wrap(_runtime_utils, "register_multi_grad_hook", _note_leaf_inputs)


def _note_leaf_inputs(original: Function) -> Function:
    """Torch reshards a frozen unit from a hook on its inputs.

    If one of them is a leaf, that hook raises in ``torch.autograd.grad``.
    """

    def register_multi_grad_hook(
        tensors: Sequence[torch.Tensor],
        hook: functools.partial[None],
        *args: object,
        **kwargs: object,
    ) -> object:
        if (unit := unit_of(hook.args[0])) is not None:
            unit.has_hook_on_a_leaf = any(tensor.is_leaf for tensor in tensors)
        return original(tensors, hook, *args, **kwargs)

    return register_multi_grad_hook


def _join_the_backward(original: Function) -> Function:
    """A stock backward that misses the root is never finalised, and its gradients are lost."""

    def _pre_backward_hook(
        state: FSDP, module: nn.Module, handle: FlatParamHandle | None, grad: object, *args: object
    ) -> object:
        unit = state.__dict__.get(UNIT)
        if unit is None:
            return original(state, module, handle, grad, *args)
        if unit not in unit.tree.in_backward:
            _join(unit)
        if unit.backward_may_be_alone and grad is not None and not in_autograd_grad():
            unit.backward_may_be_alone = False  # FSDP's own hook has fired, so stock reduces too
        if state._is_root:
            # ``_finalise`` does that callback's work.
            state._post_backward_callback_queued = True  # type: ignore[assignment]
        if handle is not None:
            if not handle._ran_pre_backward_hook:  # type: ignore[attr-defined]
                handle._needs_pre_backward_unshard = True  # a later forward may have cleared it
                if HOOK_STATE not in handle.flat_param.__dict__:
                    _reopen(unit)
            elif (
                handle._training_state is HandleTrainingState.BACKWARD_POST
                and unit in unit.tree.run_by_several_entries
            ):
                _reopen(unit)
            _remove_hook_that_would_raise(unit, handle)
        return original(state, module, handle, grad, *args)

    return _pre_backward_hook


def _remove_hook_that_would_raise(unit: Fsdp1Unit, handle: FlatParamHandle) -> None:
    """In ``torch.autograd.grad``, remove a frozen unit's hook if it is on a leaf."""
    is_frozen = not handle.flat_param.requires_grad
    if is_frozen and unit.has_hook_on_a_leaf and in_autograd_grad():
        unit.remove_post_backward_hook()


def _join(entry: Fsdp1Unit) -> None:
    """Add ``entry`` and its subtree to the units that the running backward will finalise."""
    tree = entry.tree
    creates_graph = torch.is_grad_enabled()
    if tree.running_pass is not None and (creates_graph or in_autograd_grad()):
        # A gradient inside a forward: the outer backward still needs the weights.
        if not entry.is_in_forward():
            finish = functools.partial(_return_to_forward, entry, creates_graph)
            Variable._execution_engine.queue_callback(finish)
        return
    if not tree.in_backward:
        finish = functools.partial(_finalise, tree, in_autograd_grad(), creates_graph)
        Variable._execution_engine.queue_callback(finish)
    new = [unit for unit in entry.subtree() if unit not in tree.in_backward]
    pause_watching(new)
    tree.in_backward.update(dict.fromkeys(new))
    _runtime_utils._reset_flat_param_grad_info_if_needed(handles_of(new))


def expect_backward_inside_forward(entry: Fsdp1Unit) -> None:
    """Prepare for a backward that starts before the entry unit's forward has returned.

    Lightning's manual optimisation runs one, and stock torch finds the entry unit unprepared.
    """
    node = _node_with_post_backward_hook(entry)
    if node is not None and entry.tree.running_pass is not None:
        hook = node.register_prehook(functools.partial(_leave_the_forward, entry))
        entry.tree.running_pass.cleanup.callback(hook.remove)


def _leave_the_forward(entry: Fsdp1Unit, _gradients: object) -> None:
    """End the entry's forward where it stands, just before its first gradient arrives."""
    fsdp, tree = entry.fsdp, entry.tree
    if tree.running_pass is None or not entry.is_in_forward():
        return
    tree.running_pass = None  # so that each unit that it calls from now on is an entry unit
    entry.make_idle(free=False)
    fsdp._handle._ran_pre_backward_hook = False
    _runtime_utils._pre_backward_hook(fsdp, fsdp, fsdp._handle, None)


@torch.enable_grad()
def _reopen(unit: Fsdp1Unit) -> None:
    """Set up the unit's backward again, after the backward of another forward has ended it."""
    fsdp, handle = unit.fsdp, unit.fsdp._handle
    # Unshard as a forward does, which rebuilds the parameter views that were dropped.
    handle._training_state = HandleTrainingState.FORWARD
    unit.cancel_backward()
    _runtime_utils._unshard(fsdp, handle, fsdp._unshard_stream, fsdp._pre_unshard_stream)
    _runtime_utils._register_post_backward_hook(fsdp, handle)
    handle._needs_pre_backward_unshard = handle._prefetched = True
    handle._ran_pre_backward_hook = False
    fsdp.training_state = TrainingState.IDLE


def _return_to_forward(unit: Fsdp1Unit, backward_follows: bool) -> None:
    """Make the unit idle after a ``torch.autograd.grad`` inside another unit's forward."""
    for handle in handles_of([unit]):
        # If a backward follows, stock torch leaves the unit unsharded for it too.
        unit.make_idle(free=not backward_follows and reshards_after_forward(handle))
        handle._ran_pre_backward_hook = False  # type: ignore[attr-defined]
        handle._needs_pre_backward_unshard = True
        if "_saved_grad_shard" in handle.flat_param.__dict__ and handle.flat_param.grad is None:
            handle.flat_param.grad = handle.flat_param.__dict__.pop("_saved_grad_shard")
    finished = unit.fsdp._exec_order_data.handles_post_forward_order
    if prefetched := [handle for handle in finished if handle._prefetched]:
        for other in unit.tree.units or ():
            if other.fsdp._handle in prefetched and other.is_idle():
                other.make_idle(free=reshards_after_forward(other.fsdp._handle))


def _node_with_post_backward_hook(unit: Fsdp1Unit) -> Node | None:
    """Return the AccumulateGrad that has the hook. A frozen unit's hook is on its inputs."""
    hook_state = unit.fsdp._handle.flat_param.__dict__.get(HOOK_STATE, ())
    return hook_state[0] if len(hook_state) == 2 else None


# The end of a backward, for the units that it reached


def _finalise(tree: Tree[Fsdp1Unit], is_autograd_grad: bool, creates_graph: bool) -> None:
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
