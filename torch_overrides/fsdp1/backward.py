"""End a backward that entered anywhere. See [Note: Who finalises a backward]."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd import Variable
from torch.autograd.graph import Node
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState
from torch.distributed.fsdp._flat_param import FlatParamHandle

from ..core.passes import pause_watching
from ..core.tensors import in_autograd_grad
from ..core.tree import Tree
from ..patching.activation import ACTIVATION
from ..patching.patcher import Function, Patcher, require
from .finalisation import finalise
from .handles import HOOK_STATE, handles_of, reshards_after_forward
from .root import adopting_inner_units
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
    """Torch reshards a frozen unit from a hook on its inputs.

    If one of them is a leaf, that hook raises in ``torch.autograd.grad``.
    """

    def register_multi_grad_hook(
        tensors: Sequence[torch.Tensor], hook: functools.partial[None], *args: Any, **kwargs: Any
    ) -> Any:
        if (unit := unit_of(hook.args[0])) is not None:
            unit.has_hook_on_a_leaf = any(tensor.is_leaf for tensor in tensors)
        return original(tensors, hook, *args, **kwargs)

    return register_multi_grad_hook


def _share_one_tree(original: Function) -> Function:
    """Units that torch initialises together must see each other's passes."""

    def _share_state_and_init_handle_attrs(root_state: FSDP, root_module: nn.Module) -> None:
        units = list(filter(None, map(unit_of, root_state._all_fsdp_states)))
        top = unit_of(root_state)
        with contextlib.ExitStack() as stack:
            if top is not None and ACTIVATION.is_active("fsdp1_root"):
                stack.enter_context(adopting_inner_units(top, units))
            for unit in units:
                unit.recover()  # only its former tree knows of a backward that failed
            original(root_state, root_module)
            Tree.adopting(units)

    return _share_state_and_init_handle_attrs


def _join_the_backward(original: Function) -> Function:
    """A stock backward that misses the root is never finalised, and its gradients are lost."""

    def _pre_backward_hook(
        state: FSDP, module: nn.Module, handle: FlatParamHandle | None, grad: Any, *args: Any
    ) -> object:
        unit = state.__dict__.get(UNIT)
        if unit is None:
            return original(state, module, handle, grad, *args)
        if unit not in unit.tree.in_backward:
            _join(unit)
        if state._is_root:
            # ``finalise`` does that callback's work.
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
        finish = functools.partial(finalise, tree, in_autograd_grad(), creates_graph)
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
