"""Decide which inner calls need their inputs cast, as the unit's forward would cast them."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_api import MixedPrecisionPolicy

from ..core.casting import CastOnRefusal
from ..core.tensors import tensors_in
from ..core.unit.calls import Body

_STRICT_LAYERS = (
    nn.Linear,
    nn.Bilinear,
    nn.modules.conv._ConvNd,
    nn.LayerNorm,
    nn.MultiheadAttention,
    nn.RNNBase,
    nn.RNNCellBase,
    nn.PReLU,
)


def is_strict_about_dtypes(module: nn.Module) -> bool:
    """Whether torch's layer of this kind refuses inputs whose dtype is not its weights'."""
    return isinstance(module, _STRICT_LAYERS)


def has_torchs_forward(module: nn.Module) -> bool:
    # Any RNN counts: it checks the dtype in Python, so CastOnRefusal has no operation to retry.
    return isinstance(module, nn.RNNBase) or type(module).forward.__module__.startswith("torch.nn.")


def casting_only_where_torch_refuses(body: Body, policy: MixedPrecisionPolicy) -> Body:
    """Wrap ``body`` so that an operation that refuses mixed dtypes is retried with a cast."""

    def body_with_retries(tensors: list[Any]) -> Any:
        floats = [tensor for tensor in tensors_in(tensors) if tensor.is_floating_point()]
        if all(tensor.dtype == policy.param_dtype for tensor in floats):
            return body(tensors)
        with CastOnRefusal(policy.param_dtype):  # type: ignore[arg-type]
            return body(tensors)

    return body_with_retries if policy.param_dtype and policy.cast_forward_inputs else body
