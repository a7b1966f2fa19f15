"""The one rule for the inputs of a part under mixed precision, on both APIs.

What stock torch runs uncast stays uncast: a cast would round values such as timesteps. Only an
operation that refuses its operands for their dtypes is repeated with them in low precision.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn, overrides
from torch.distributed.utils import _apply_to_tensors

from ..patching.patcher import traced
from .tensors import is_tracing, tensors_in
from .units import Unit

_DTYPE_ERROR = re.compile(r"dtype|scalar type|input type|type promot", re.IGNORECASE)


@contextlib.contextmanager
def casting_where_refused(unit: Unit, module: nn.Module, inputs: object) -> Iterator[None]:
    """Apply the rule to a call of ``module``, unless its inputs and weights all fit each other."""
    with contextlib.ExitStack() as stack:
        dtype = unit.calls.param_dtype()
        if dtype and len(_floating_dtypes(inputs) | unit.calls.weight_dtypes(module)) > 1:
            mode = _CastOnRefusal(unit, dtype, kept_as_they_are=set(map(id, module.buffers())))
            for layer in module.modules():
                if isinstance(layer, nn.RNNBase):  # it refuses in Python, outside any operation
                    stack.enter_context(layer.register_forward_pre_hook(mode.cast_for_an_rnn))
            stack.enter_context(mode)
        yield


def standing_aside() -> contextlib.AbstractContextManager[object]:
    """Suspend a caller's rule for a unit's own forward, which runs as on stock or applies it anew.

    Any torch function mode turns off the fused path of torch's attention, and so changes bits.
    """
    if isinstance(overrides._get_current_function_mode(), _CastOnRefusal):
        return overrides._pop_mode_temporarily()
    return contextlib.nullcontext()


def _floating_dtypes(values: object) -> set[torch.dtype]:
    return {tensor.dtype for tensor in tensors_in(values) if tensor.is_floating_point()}


class _CastOnRefusal(overrides.TorchFunctionMode):
    def __init__(self, unit: Unit, dtype: torch.dtype, kept_as_they_are: set[int]) -> None:
        super().__init__()
        self._unit, self._dtype, self._kept_as_they_are = unit, dtype, kept_as_they_are

    @traced
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if is_tracing():
            return func(*args, **(kwargs or {}))
        try:
            return func(*args, **(kwargs or {}))
        except (RuntimeError, ValueError) as error:
            dtypes = _floating_dtypes([args, kwargs])
            if not (_DTYPE_ERROR.search(str(error)) and dtypes > {self._dtype}):
                raise
            (args, kwargs), copies = self._cast((args, kwargs or {}))
            result = func(*args, **kwargs)
            if any(copy._version for copy in copies):
                raise  # the operation writes in place, and would have changed only a copy
            return result

    def cast_for_an_rnn(self, rnn: nn.Module, args: Any) -> object:
        autocasts = torch.is_autocast_enabled() or torch.is_autocast_cpu_enabled()
        is_low = next(iter(rnn.all_weights[0])).dtype == self._dtype  # type: ignore[index]
        return self._cast(args)[0] if is_low and not autocasts else None

    def _cast(self, operands: object) -> tuple[Any, list[torch.Tensor]]:
        """Return ``operands`` in low precision, and the copies that this took."""
        copies, records_gradients = [], torch.is_grad_enabled()

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            is_other = tensor.is_floating_point() and tensor.dtype != self._dtype
            if not is_other or id(tensor) in self._kept_as_they_are:
                return tensor
            copies.append(tensor.to(self._dtype))
            return copies[-1]

        self._unit.tree.has_cast_where_refused = True
        # An inference tensor would have no version counter.
        with torch.inference_mode(False), torch.set_grad_enabled(records_gradients):
            return _apply_to_tensors(cast, operands), copies
