"""The ``ShardedWeight`` interface on an FSDPParam."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from ..core.registry import UNITS
from ..core.tensors import is_dtensor, local, set_data, version_of
from ..core.unit import Unit
from ..core.unit.weights import ShardedWeight, count_tensors_sharing


class Fsdp2Weight(ShardedWeight):
    def __init__(self, unit: Unit, param: FSDPParam) -> None:
        super().__init__(unit)
        self.param = param

    @property
    def parameter(self) -> Any:
        return self.param.sharded_param

    @property
    def shape(self) -> torch.Size:
        return self.param._sharding_spec.tensor_meta.shape  # type: ignore[union-attr]

    @property
    def span(self) -> tuple[object, ...]:
        spec = self.param._sharding_spec
        return self.shape, spec.mesh, spec.placements

    def local_shard(self) -> torch.Tensor:
        return self.parameter._local_tensor.data

    def local_shard_in_unsharded(self) -> torch.Tensor | None:
        is_plain = type(self.parameter._local_tensor) is torch.Tensor
        if not is_plain or self.param.sharded_state.name != "UNSHARDED":
            return None
        unsharded = local(self.param._unsharded_param).data
        return self.cut(unsharded) if unsharded.shape == self.param._orig_size else None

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

    def is_resharded(self) -> bool:
        return self.param.sharded_state.name == "SHARDED"

    def unsharded_version(self) -> int:
        unsharded = self.param.__dict__.get("_unsharded_param")
        return 0 if unsharded is None else version_of(unsharded)

    def is_aliased(self) -> bool:
        """Whether a tensor other than FSDP's own shares the shard's memory."""
        local_shard, padded = self.parameter._local_tensor, self.param._sharded_param_data
        if type(local_shard) is not torch.Tensor:
            return False
        tensors = (local_shard, padded, local_shard._base, padded._base)
        own = [tensor for tensor in tensors if tensor is not None]
        return count_tensors_sharing(local_shard) > len(set(map(id, own)))

    def is_sharded_alike(self, tensor: Any) -> bool:
        spec = self.param._sharding_spec
        return is_dtensor(tensor) and tensor.shape == self.shape and tensor._spec.mesh == spec.mesh

    def as_shard(self, local_shard: torch.Tensor) -> torch.Tensor:
        return self.param.to_sharded_dtensor(local_shard)

    @torch.no_grad()
    def assign_shard(self, value: Any) -> None:
        param, shard = self.param, self.parameter
        local_shard = self._local_shard_of(value)
        if local_shard.device == self.local_shard().device and local_shard.is_set_to(
            self.local_shard()
        ):
            return
        if is_dtensor(value):
            set_data(shard, value)  # stock torch takes only the device from this assignment
        # Use new memory, as a model without FSDP does, so that `backup = p.data` keeps its values.
        with torch.inference_mode(shard.is_inference()):
            padded = local_shard.new_zeros(param.padded_sharded_param_size, device=shard.device)
            if param.pin_memory and padded.is_cpu:
                padded = padded.pin_memory()
            dim = param.fsdp_placement.dim
            shard._local_tensor = padded.narrow(dim, 0, local_shard.size(dim)).copy_(local_shard)
            param._sharded_param_data = padded.view(-1)

    def _local_shard_of(self, value: Any) -> torch.Tensor:
        shard = self.parameter
        fits = self.is_sharded_alike(value) or not (is_dtensor(value) or self.param.is_dtensor)
        if not fits or (value.shape, value.dtype) != (shard.shape, shard.dtype):
            info = self.param._module_info
            raise RuntimeError(
                f"torch_overrides: cannot assign this {value.dtype} tensor of shape "
                f"{tuple(value.shape)} to {UNITS.path(info.module)}.{info.param_name}.data, which "
                f"fully_shard has sharded as {shard.dtype} of shape {tuple(shard.shape)}; nothing "
                "was changed. Assign it before fully_shard, or convert with module.to(dtype)."
            )
        if is_dtensor(value):
            return value.redistribute(placements=shard.placements).to_local()
        return self.cut(value)

    def assign_unsharded(self, unsharded: torch.Tensor, value: torch.Tensor) -> None:
        set_data(local(unsharded), local(value))

    def reattach_unsharded(self) -> None:
        unsharded, outputs = (
            self.param.__dict__.get("_unsharded_param"),
            self.param.all_gather_outputs,
        )
        if unsharded is not None and self.local_shard_in_unsharded() is not None:
            size = self.param._orig_size
            with torch.inference_mode(unsharded.is_inference()):
                set_data(local(unsharded), outputs[0].data[: size.numel()].view(size))
