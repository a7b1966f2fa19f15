"""Inspect and reset FSDP2 units, using only attributes that stock torch has.

Imports nothing of FSDP2, which torch 2.5 and earlier lack.
"""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import nn

from .._hierarchy import FSDP2_UNITS as UNITS

State = Any  # an FSDPState
Group = Any  # an FSDPParamGroup


def state_of(unit: nn.Module) -> State:
    from torch.distributed._composable_state import _get_module_state

    return _get_module_state(unit)


def states_in(*modules: nn.Module) -> list[State]:
    units = (inner for module in modules for inner in module.modules() if inner in UNITS)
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


def abandon_forward(entry: State) -> None:
    """Undo a forward that raised. Unlike torch's ``reset_iter_state``, this keeps gradients."""
    context = entry._state_ctx
    for state in (entry, *context.all_states):
        interrupted = is_in(state, "FORWARD")
        state._modules_to_run_forward.clear()
        if interrupted:
            put_in(state, "IDLE")
        for group in groups_of(state):
            if interrupted or group._all_gather_result is not None:
                put_in(group, "IDLE")
                release(group)
    context.iter_forward_root = None


class Footprint:
    """What some units held before a forward, so that one with no backward can leave no trace."""

    def __init__(self, states: list[State]) -> None:
        self.states = states
        self._comm = states[0]._comm_ctx
        self._recorded = len(self._comm.post_forward_order)
        self._sharded = [group for group in groups_of(*states) if group.is_sharded]

    def erase(self) -> None:
        for state in self.states:
            if state._modules_to_run_forward:  # only some modules of a grouped unit ran
                state._modules_to_run_forward.clear()
                for holder in (state, *groups_of(state)):
                    put_in(holder, "IDLE")
        for group in self._sharded:
            release(group)
        # Otherwise the next backward would prefetch this forward's units.
        order = self._comm.post_forward_order
        for group in set(order[self._recorded :]):
            indices = group._post_forward_indices
            indices[:] = [index for index in indices if index < self._recorded]
        del order[self._recorded :]
