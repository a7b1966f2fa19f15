"""A unit's weights as FSDP2 holds them: in the FSDPParams of its FSDPParamGroups."""

from __future__ import annotations

import dataclasses
import inspect

import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.autograd.graph import increment_version
from torch.distributed.fsdp._fully_shard._fsdp_api import MixedPrecisionPolicy
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPCommContext, FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from ..core.registry import UNITS
from ..core.tensors import (
    full_tensor,
    get_data,
    is_dtensor,
    local,
    order_streams,
    set_data,
    shares_memory,
)
from ..core.units import ShardedWeight, Unit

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


def groups_to_all_gather(state: FSDPState) -> list[FSDPParamGroup]:
    """Return the parameter groups whose next unshard communicates, which ``replicate``'s do not."""
    return [
        param_group
        for param_group in param_groups_of(state)
        if needs_unshard(param_group) and hasattr(param_group.mesh_info, "shard_process_group")
    ]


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


class Fsdp2Weight(ShardedWeight):
    def __init__(self, unit: Unit, param: FSDPParam) -> None:
        super().__init__(unit)
        self.param = param

    @property
    def parameter(self) -> DTensor:
        return self.param.sharded_param  # type: ignore[return-value]

    @property
    def shape(self) -> torch.Size:
        return self.param._sharding_spec.tensor_meta.shape  # type: ignore[union-attr]

    def local_shard(self) -> torch.Tensor:
        return self.parameter._local_tensor.data

    def local_shard_in_unsharded(self) -> torch.Tensor | None:
        is_plain = type(self.parameter._local_tensor) is torch.Tensor
        if not is_plain or self.param.sharded_state.name != "UNSHARDED":
            return None
        return self.cut(get_data(local(self.param._unsharded_param)))

    def was_converted(self) -> bool:
        unsharded, output = local(self.param._unsharded_param), self.param.all_gather_outputs[0]
        is_plain = type(self.parameter._local_tensor) is torch.Tensor
        expected = (self.param._orig_size, output.dtype, output.device)
        return is_plain and (unsharded.shape, unsharded.dtype, unsharded.device) != expected

    def cut(self, full: torch.Tensor) -> torch.Tensor:
        full, local_shard = local(full), self.parameter._local_tensor
        if local_shard.numel() == 0:
            return full.new_empty(local_shard.shape)
        dim = self.param.fsdp_placement.dim
        rank = getattr(self.param.mesh_info, "shard_mesh_rank", 0)
        return full.narrow(
            dim, rank * self.param.padded_sharded_param_size[dim], local_shard.size(dim)
        )

    @property
    def tensor_parallel_spec(self) -> DTensorSpec | None:
        """How the weight was distributed before fully_shard, if it was a DTensor."""
        attributes = vars(self.param)
        return attributes.get("_unsharded_dtensor_spec", attributes.get("_tp_spec"))

    def cut_plain(self, full: torch.Tensor) -> torch.Tensor:
        """Return this rank's elements of a plain full tensor, under tensor parallelism too."""
        if (spec := self.tensor_parallel_spec) is not None:
            replicated = DTensor.from_local(full, spec.mesh, run_check=False)
            # From a replicated tensor, each rank only keeps its own chunk.
            full = replicated.redistribute(placements=spec.placements)
        return self.cut(full)

    @torch.no_grad()
    def load(self, full: torch.Tensor) -> None:
        self.local_shard().copy_(self.cut_plain(full))

    def all_gather(self) -> torch.Tensor:
        """Return the whole weight as a new plain tensor. Every rank must call this."""
        shard, cause = self.parameter.detach(), None
        try:
            # A clone, because the full tensor may be a view of padded memory, or of the shard.
            full = full_tensor(shard).clone()
            if type(full) is torch.Tensor or is_fake(full):
                return full
        except Exception as error:
            if type(local(shard)) is torch.Tensor:
                raise
            cause = error
        info = self.param._module_info
        raise NotImplementedError(
            f"torch_overrides cannot make a plain weight of {UNITS.path(info.module)}."
            f"{info.param_name}, whose shard is a {type(local(shard)).__name__}; nothing was "
            "changed. Summon only modules of other units, or call unshard() on that one."
        ) from cause

    def distribute(self, local_shard: torch.Tensor) -> DTensor:
        """Wrap a local shard of any dtype in a DTensor that is sharded as this weight is."""
        spec = self.param._sharding_spec
        meta = TensorMeta(spec.tensor_meta.shape, spec.tensor_meta.stride, local_shard.dtype)  # type: ignore[union-attr]
        return DTensor(
            local_shard, dataclasses.replace(spec, tensor_meta=meta), requires_grad=False
        )

    def replace_shard(self, shard: torch.nn.Parameter) -> None:
        """Put another parameter in the shard's place, as ``load_state_dict(assign=True)`` does."""
        self.param._setattr_on_modules(shard)
        self.param.reset_sharded_param()  # which pads it, and pins it for offloading
        self.param._init_extensions()

    @property
    def unsharded(self) -> torch.Tensor | None:
        attributes = self.param.__dict__
        in_between = attributes.get("_sharded_post_forward_param")  # on a smaller mesh
        is_in_between = self.param.sharded_state._name_ == "SHARDED_POST_FORWARD"
        return in_between if is_in_between else attributes.get("_unsharded_param")

    @torch.no_grad()
    def assign_shard(self, value: torch.Tensor) -> bool:
        """Do ``shard.data = value``, whose values torch would drop, if shape and dtype agree."""
        param, shard = self.param, self.parameter
        if (value.shape, value.dtype) != (shard.shape, shard.dtype) or value.is_meta:
            return False
        if not is_dtensor(value):
            local_shard = self.cut_plain(value)
        elif value.device_mesh == shard.device_mesh:
            local_shard = value.redistribute(placements=shard.placements).to_local()
            set_data(shard, value)  # torch takes only the device from this assignment
        else:
            return False
        if (
            type(local_shard) is not torch.Tensor
            or local_shard.untyped_storage() is local(shard).untyped_storage()
        ):
            return True
        # Use new memory, as a model without FSDP does, so that `backup = p.data` keeps its values.
        with torch.inference_mode(shard.is_inference()):
            padded = local_shard.new_zeros(param.padded_sharded_param_size, device=shard.device)
            if param.pin_memory and padded.is_cpu:
                padded = padded.pin_memory()
            dim = param.fsdp_placement.dim
            shard._local_tensor = padded.narrow(dim, 0, local_shard.size(dim)).copy_(local_shard)
            param._sharded_param_data = padded.view(-1)
        increment_version(self.shard_edits)
        return True

    def take_assignment(self) -> bool:
        if self.local_shard_in_unsharded() is None:
            return True
        unsharded, outputs = local(self.param._unsharded_param), self.param.all_gather_outputs
        if shares_memory(unsharded, outputs[0]):
            return True
        # Torch lets a DTensor be assigned, and leaves the parameter without any memory.
        has_values = unsharded.data_ptr() != 0 or unsharded.numel() == 0
        with torch.inference_mode(unsharded.is_inference()):
            outputs[0] = outputs[0].clone()  # so that `backup = p.data` keeps its values
            own = get_data(outputs[0])[: unsharded.numel()].view(unsharded.shape)
            set_data(unsharded, own.copy_(get_data(unsharded)) if has_values else own)
        return has_values
