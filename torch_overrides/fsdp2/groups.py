"""Questions about an FSDPState and its FSDPParamGroups, which hold a unit's weights."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

State = Any  # torch does not type the private attributes of these two
Group = Any
IDLE, FORWARD = TrainingState.IDLE, TrainingState.FORWARD
PRE_BACKWARD, POST_BACKWARD = TrainingState.PRE_BACKWARD, TrainingState.POST_BACKWARD


def groups_of(*states: State) -> list[Group]:
    groups = []
    for state in states:
        if "_fsdp_param_groups" in state.__dict__:
            groups += state._fsdp_param_groups
        elif state._fsdp_param_group is not None:
            groups += [state._fsdp_param_group]
    return groups


def must_gather(group: Group) -> bool:
    return not group.is_unsharded and group._all_gather_result is None


def free(group: Group) -> None:
    """Drop the group's gathered weights, and any gather in flight. Never communicates."""
    result, group._all_gather_result = group._all_gather_result, None
    if result is not None:
        if result.all_gather_event is not None:
            group.device_handle.current_stream().wait_event(result.all_gather_event)
        if isinstance(result.all_gather_work, dist.Work):
            result.all_gather_work.wait()
    group._to_sharded()


def wait_for_reductions(state: State) -> None:
    for stream in (state._comm_ctx.reduce_scatter_stream, state._comm_ctx.all_reduce_stream):
        state._device_handle.current_stream().wait_stream(stream)
