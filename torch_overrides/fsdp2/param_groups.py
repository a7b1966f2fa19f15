"""Helpers for an FSDPState and its FSDPParamGroups, which hold a unit's weights."""

from __future__ import annotations

import inspect

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_api import MixedPrecisionPolicy
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPCommContext, FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from ..core.streams import order_streams

UNIT = "_overrides_unit"
"""The key of our unit in the ``__dict__`` of an FSDPState and of its FSDPParamGroups."""
RESHARDING_METHODS = ("_to_sharded", "_to_sharded_post_forward")
IDLE, FORWARD = TrainingState.IDLE, TrainingState.FORWARD
PRE_BACKWARD, POST_BACKWARD = TrainingState.PRE_BACKWARD, TrainingState.POST_BACKWARD


def param_groups_of(*states: FSDPState) -> list[FSDPParamGroup]:
    param_groups: list[FSDPParamGroup] = []
    for state in states:
        if "_fsdp_param_groups" in state.__dict__:
            param_groups += state._fsdp_param_groups
        elif state._fsdp_param_group is not None:
            param_groups += [state._fsdp_param_group]
    return param_groups


def init_state(
    state: FSDPState,
    modules: tuple[nn.Module, ...],
    like: FSDPState,
    mp_policy: MixedPrecisionPolicy,
) -> None:
    """Do for ``state`` what fully_shard does before it shards the parameters."""
    name = "auto_reshard_after_forward"
    takes_it = name in inspect.signature(state.init).parameters
    state.init(modules, like._device, mp_policy, **({name: True} if takes_it else {}))


def needs_unshard(param_group: FSDPParamGroup) -> bool:
    return not param_group.is_unsharded and param_group._all_gather_result is None


def unshard_streams(comm_ctx: FSDPCommContext) -> list[torch.Stream]:
    """Return the all-gather streams. The list is empty until the unit is initialised."""
    names = ("all_gather_copy_in_stream", "all_gather_stream")
    return [comm_ctx.__dict__[name] for name in names if name in comm_ctx.__dict__]


def reshard_now(param_group: FSDPParamGroup) -> None:
    """Reshard the parameter group, and drop any all-gather in flight. Never communicates."""
    result, param_group._all_gather_result = param_group._all_gather_result, None
    if result is not None and isinstance(result.all_gather_work, dist.Work):
        result.all_gather_work.wait()
    # Any of these streams may reuse the memory, and the next all-gather must see the latest edit.
    streams = [param_group.device_handle.current_stream(), *unshard_streams(param_group.comm_ctx)]
    order_streams(first=streams, then=streams)
    param_group._to_sharded()


def wait_for_reductions(state: FSDPState) -> None:
    reductions = (state._comm_ctx.reduce_scatter_stream, state._comm_ctx.all_reduce_stream)
    order_streams(first=reductions, then=[state._device_handle.current_stream()])
