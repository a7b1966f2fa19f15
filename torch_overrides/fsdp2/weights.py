"""The ``ShardedWeight`` interface on an FSDPParam."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import TensorMeta

from ..core.registry import UNITS
from ..core.tensors import is_dtensor, local, set_data, version_of
from ..core.unit import Unit
from ..core.unit.weights import ShardedWeight, count_tensors_sharing


class Fsdp2Weight(ShardedWeight):
    def __init__(self, unit: Unit, param: Any) -> None:
        super().__init__(unit)
        self.param = param

    @property
    def parameter(self) -> Any:
        return self.param.sharded_param

    @property
    def shape(self) -> torch.Size:
        return self.param._sharding_spec.tensor_meta.shape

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
        copy = local(self.param._unsharded_param).data
        return self.cut(copy) if copy.shape == self.param._orig_size else None

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        whole, piece = local(whole), self.parameter._local_tensor
        if piece.numel() == 0:
            return whole.new_empty(piece.shape)
        dim, rank = (
            self.param.fsdp_placement.dim,
            getattr(self.param.mesh_info, "shard_mesh_rank", 0),
        )
        return whole.narrow(dim, rank * self.param.padded_sharded_param_size[dim], piece.size(dim))

    @property
    def tensor_parallel_spec(self) -> Any:
        """How the weight was distributed before fully_shard, if it was a DTensor."""
        attributes = vars(self.param)
        return attributes.get("_unsharded_dtensor_spec", attributes.get("_tp_spec"))

    def cut_plain(self, whole: torch.Tensor) -> torch.Tensor:
        """As ``cut``, for a tensor that tensor parallelism has not split either."""
        if (spec := self.tensor_parallel_spec) is not None:
            replicated = DTensor.from_local(whole, spec.mesh, run_check=False)
            whole = replicated.redistribute(placements=spec.placements)  # each keeps its chunk
        return self.cut(whole)

    @torch.no_grad()
    def load(self, whole: torch.Tensor) -> None:
        self.local_shard().copy_(self.cut_plain(whole))

    def distribute(self, piece: torch.Tensor) -> DTensor:
        """As ``as_shard``, for a piece of any dtype."""
        spec = self.param._sharding_spec
        meta = TensorMeta(spec.tensor_meta.shape, spec.tensor_meta.stride, piece.dtype)
        return DTensor(piece, dataclasses.replace(spec, tensor_meta=meta), requires_grad=False)

    def replace_shard(self, shard: torch.Tensor) -> None:
        """Put another parameter in the shard's place, as ``load_state_dict(assign=True)`` does."""
        self.param._setattr_on_modules(shard)
        self.param.reset_sharded_param()  # which pads it, and pins it for offloading
        self.param._init_extensions()

    def is_resharded(self) -> bool:
        return self.param.sharded_state.name == "SHARDED"

    def unsharded_version(self) -> int:
        copy = self.param.__dict__.get("_unsharded_param")
        return 0 if copy is None else version_of(copy)

    def is_aliased(self) -> bool:
        """Whether a tensor other than FSDP's own shares the shard's memory."""
        piece, padded = self.parameter._local_tensor, self.param._sharded_param_data
        if type(piece) is not torch.Tensor:
            return False
        own = [each for each in (piece, padded, piece._base, padded._base) if each is not None]
        return count_tensors_sharing(piece) > len(set(map(id, own)))

    def is_sharded_alike(self, tensor: Any) -> bool:
        spec = self.param._sharding_spec
        return is_dtensor(tensor) and tensor.shape == self.shape and tensor._spec.mesh == spec.mesh

    def as_shard(self, piece: torch.Tensor) -> torch.Tensor:
        return self.param.to_sharded_dtensor(piece)

    @torch.no_grad()
    def assign_shard(self, value: Any) -> None:
        param, shard = self.param, self.parameter
        piece = self._piece_of(value)
        if piece.device == self.local_shard().device and piece.is_set_to(self.local_shard()):
            return
        if is_dtensor(value):
            set_data(shard, value)  # for its device, which is all that stock torch takes from it
        # New memory, as on an unsharded model: an earlier `backup = p.data` keeps its values.
        with torch.inference_mode(shard.is_inference()):
            padded = piece.new_zeros(param.padded_sharded_param_size, device=shard.device)
            padded = padded.pin_memory() if param.pin_memory and padded.is_cpu else padded
            dim = param.fsdp_placement.dim
            shard._local_tensor = padded.narrow(dim, 0, piece.size(dim)).copy_(piece)
            param._sharded_param_data = padded.view(-1)

    def _piece_of(self, value: Any) -> torch.Tensor:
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

    def assign_unsharded(self, copy: torch.Tensor, value: torch.Tensor) -> None:
        set_data(local(copy), local(value))

    def reattach_unsharded(self) -> None:
        copy, outputs = self.param.__dict__.get("_unsharded_param"), self.param.all_gather_outputs
        if copy is not None and self.local_shard_in_unsharded() is not None:
            size = self.param._orig_size
            with torch.inference_mode(copy.is_inference()):
                set_data(local(copy), outputs[0].data[: size.numel()].view(size))
