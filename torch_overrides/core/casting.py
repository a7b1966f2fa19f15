"""Cast an operation's operands only if torch refuses them as they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.utils import _apply_to_tensors
from torch.overrides import TorchFunctionMode

from .tensors import tensors_in


class CastOnRefusal(TorchFunctionMode):
    """Retry with all floating-point operands in ``dtype`` if mixing it with another raises."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except (RuntimeError, ValueError):
            tensors = tensors_in([args, kwargs])
            dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
            if self._dtype not in dtypes or len(dtypes) == 1:
                raise
        args, kwargs = _apply_to_tensors(self._cast, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _cast(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor
