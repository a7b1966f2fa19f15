"""Which calls of an inner module need their inputs cast, as the unit's forward would cast them."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.distributed.utils import _apply_to_tensors
from torch.overrides import TorchFunctionMode

from ..core.tensors import tensors_in
from ..core.unit import Work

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
    return type(module).forward.__module__.startswith("torch.nn.")


def casting_only_where_torch_refuses(work: Work, policy: Any) -> Work:
    def careful_work(tensors: list[Any]) -> Any:
        floats = [each for each in tensors_in(tensors) if each.is_floating_point()]
        if all(each.dtype == policy.param_dtype for each in floats):
            return work(tensors)
        with _CastOnRefusal(policy.param_dtype):
            return work(tensors)

    return careful_work if policy.param_dtype and policy.cast_forward_inputs else work


class _CastOnRefusal(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except (RuntimeError, ValueError):
            dtypes = {each.dtype for each in tensors_in([args, kwargs]) if each.is_floating_point()}
            if self._dtype not in dtypes or len(dtypes) == 1:
                raise
        args, kwargs = _apply_to_tensors(self._cast, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _cast(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor
