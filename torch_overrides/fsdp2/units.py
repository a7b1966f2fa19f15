"""Inspect and reset FSDP2 units, using only attributes that stock torch has.

Imports nothing of FSDP2, which torch 2.5 and earlier lack.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.utils import _apply_to_tensors

from .._hierarchy import FSDP2_UNITS as UNITS
from .._hierarchy import path_of, walk
from .._patching import lent
from .._torch_helpers import in_backward, warn_of_failed_backward

FINISHED_BEFORE = "_overrides_finished_before"
FOOTPRINT = "_overrides_footprint"
WEIGHT_HOOKS = "_overrides_weight_hooks"
State = Any  # an FSDPState
Group = Any  # an FSDPParamGroup


def state_of(unit: nn.Module) -> State:
    from torch.distributed._composable_state import _get_module_state

    return _get_module_state(unit)


def states_in(*modules: nn.Module) -> list[State]:
    units = (inner for module in modules for inner in walk(module) if inner in UNITS)
    return list(dict.fromkeys(state_of(unit) for unit in units))


def groups_of(*states: State) -> list[Group]:
    groups = []
    for state in states:
        if "_fsdp_param_groups" in state.__dict__:
            groups += state._fsdp_param_groups
        elif state._fsdp_param_group is not None:
            groups += [state._fsdp_param_group]
    return groups


def is_in(holder: State | Group, training_state: str) -> bool:
    return holder._training_state._name_ == training_state


def put_in(holder: State | Group, training_state: str) -> None:
    holder._training_state = type(holder._training_state)[training_state]


def release(group: Group) -> None:
    """Drop the group's gathered weights, and any gather in flight. Never communicates."""
    result, group._all_gather_result = group._all_gather_result, None
    if result is not None:
        if result.all_gather_event is not None:
            group.device_handle.current_stream().wait_event(result.all_gather_event)
        if isinstance(result.all_gather_work, dist.Work):
            result.all_gather_work.wait()
    group._to_sharded()


def sees(outer: State, unit: nn.Module) -> bool:
    """Whether ``outer`` can be the root of ``unit``: ``replicate`` takes only its own kind."""
    return not hasattr(outer, "_get_state_for_module") or bool(outer._get_state_for_module(unit))


def cast_inputs(state: State, inputs: Any) -> Any:
    dtype = state._mp_policy.param_dtype
    if not (state._mp_policy.cast_forward_inputs and dtype):
        return inputs
    return _apply_to_tensors(
        lambda each: each.to(dtype) if each.is_floating_point() else each, inputs
    )


def must_gather(group: Group) -> bool:
    return not group.is_unsharded and group._all_gather_result is None


@contextlib.contextmanager
def staying_gathered(state: State) -> Iterator[None]:
    """Set aside the unit's ``reshard_after_forward``."""
    with contextlib.ExitStack() as stack:
        for group in groups_of(state):
            stack.enter_context(lent(group, post_forward_mesh_info=None))
        yield


def finish_interrupted(entry: State) -> None:
    """End a forward that raised as it ends on the ranks where it did not.

    If the forward has freed nothing so far, this rank can repeat it alone, as on stock torch. Then
    nothing is freed now either.
    """
    context = entry._state_ctx
    finished_before = context.__dict__.get(FINISHED_BEFORE, 0)
    finished = getattr(entry._comm_ctx, "post_forward_order", [])[finished_before:]
    repeatable = all(group.is_unsharded for group in finished)
    for state in reversed((entry, *context.all_states)):
        state._modules_to_run_forward.clear()
        if is_in(state, "FORWARD"):
            put_in(state, "IDLE")
            with staying_gathered(state) if repeatable else contextlib.nullcontext():
                for group in groups_of(state):
                    if group.is_unsharded and state._is_root is not None:
                        put_in(group, "FORWARD")
                        group.post_forward(None, None, None)
                    put_in(group, "IDLE")
    footprint = entry.__dict__.pop(FOOTPRINT, None)
    if footprint is not None and not torch.is_grad_enabled():
        footprint.erase()
    context.iter_forward_root = None


def discard_failed_backward(member: State) -> None:
    """Make units idle whose backward raised, and so never reached its callback."""
    context = member._state_ctx
    if not context.post_backward_final_callback_queued or in_backward():
        return
    context.post_backward_final_callback_queued = False
    context.iter_forward_root = None
    for stream in (member._comm_ctx.reduce_scatter_stream, member._comm_ctx.all_reduce_stream):
        member._device_handle.current_stream().wait_stream(stream)
    for state in context.all_states:
        state._modules_to_run_forward.clear()
        put_in(state, "IDLE")
    for group in groups_of(*context.all_states):
        put_in(group, "IDLE")
        group._partial_reduce_output = None
        if group.reshard_after_backward:
            release(group)
        for param in group.fsdp_params:
            param.sharded_param.grad = param.unsharded_accumulated_grad = None
            if "_unsharded_param" in param.__dict__:
                param._unsharded_param.grad = None
    warn_of_failed_backward(path_of(context.all_states[0]._modules[0]))


class Footprint:
    """What a forward sets up for its backward, so that it can be undone if none will follow."""

    def __init__(self, states: list[State]) -> None:
        self.states = states
        self._comm = states[0]._comm_ctx
        self._recorded = len(self._comm.post_forward_order)

    def erase(self) -> None:
        for state in self.states:
            if state._modules_to_run_forward:  # only some modules of a grouped unit ran
                state._modules_to_run_forward.clear()
                for holder in (state, *groups_of(state)):
                    put_in(holder, "IDLE")
        # Otherwise the next backward would prefetch this forward's units.
        order = self._comm.post_forward_order
        for group in set(order[self._recorded :]):
            indices = group._post_forward_indices
            indices[:] = [index for index in indices if index < self._recorded]
        del order[self._recorded :]
