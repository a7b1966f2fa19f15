"""Questions about an FSDPState and its FSDPParamGroups, which hold a unit's weights."""

from __future__ import annotations

import inspect
from typing import Any

import torch.distributed as dist
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

from ..core.streams import order_streams

State = Any  # torch does not type the private attributes of these two
Group = Any
UNIT = "_overrides_unit"
"""The key of our unit in the ``__dict__`` of an FSDPState and of its FSDPParamGroups."""
RESHARDING_METHODS = ("_to_sharded", "_to_sharded_post_forward")
IDLE, FORWARD = TrainingState.IDLE, TrainingState.FORWARD
PRE_BACKWARD, POST_BACKWARD = TrainingState.PRE_BACKWARD, TrainingState.POST_BACKWARD


def param_groups_of(*states: State) -> list[Group]:
    groups = []
    for state in states:
        if "_fsdp_param_groups" in state.__dict__:
            groups += state._fsdp_param_groups
        elif state._fsdp_param_group is not None:
            groups += [state._fsdp_param_group]
    return groups


def init_state(state: State, modules: tuple[Any, ...], like: State, mp_policy: Any) -> None:
    """Do for ``state`` what fully_shard does before it shards the parameters."""
    name = "auto_reshard_after_forward"
    takes_it = name in inspect.signature(state.init).parameters
    state.init(modules, like._device, mp_policy, **({name: True} if takes_it else {}))


def needs_unshard(group: Group) -> bool:
    return not group.is_unsharded and group._all_gather_result is None


def unshard_streams(comm: Any) -> list[Any]:
    """Return none for a unit that is not initialised yet."""
    names = ("all_gather_copy_in_stream", "all_gather_stream")
    return [comm.__dict__[name] for name in names if name in comm.__dict__]


def reshard_now(group: Group) -> None:
    """Drop the group's gathered weights, and any gather in flight. Never communicates."""
    result, group._all_gather_result = group._all_gather_result, None
    if result is not None and isinstance(result.all_gather_work, dist.Work):
        result.all_gather_work.wait()
    # Any of these may reuse the memory, and the next gather must see the latest edit.
    streams = [group.device_handle.current_stream(), *unshard_streams(group.comm_ctx)]
    order_streams(first=streams, then=streams)
    group._to_sharded()


def wait_for_reductions(state: State) -> None:
    reductions = (state._comm_ctx.reduce_scatter_stream, state._comm_ctx.all_reduce_stream)
    order_streams(first=reductions, then=[state._device_handle.current_stream()])
