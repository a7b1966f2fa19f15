"""Which calls of an inner module need their inputs cast, as the unit's forward would cast them."""

from __future__ import annotations

from typing import Any

from torch import nn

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
    # An RNN checks the dtype in Python, where no operation is refused that could be repeated.
    return isinstance(module, nn.RNNBase) or type(module).forward.__module__.startswith("torch.nn.")


def casting_only_where_torch_refuses(work: Body, policy: Any) -> Body:
    def careful_work(tensors: list[Any]) -> Any:
        floats = [each for each in tensors_in(tensors) if each.is_floating_point()]
        if all(each.dtype == policy.param_dtype for each in floats):
            return work(tensors)
        with CastOnRefusal(policy.param_dtype):
            return work(tensors)

    return careful_work if policy.param_dtype and policy.cast_forward_inputs else work
