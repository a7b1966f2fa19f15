"""Which outputs of an FSDP1 inner call get a pre-backward hook."""

from __future__ import annotations

import torch
from torch import nn
from torch._C import _functorch

from ...core.tensors import tensors_in

ONE_RANKS_CALL = nn.Module()
"""Takes the place of ``module`` in the pre-backward hooks of a call that a rank may make alone."""


class InnerCall:
    """Made just before the call runs."""

    def __init__(self, inputs: list[torch.Tensor], may_be_alone: bool) -> None:
        self._inputs = [(tensor, tensor.grad_fn) for tensor in map(_outside_vmap, inputs)]
        self.may_be_alone = may_be_alone
        """Whether one rank could make this call alone on stock torch, backward included."""

    def computed_among(self, outputs: object) -> list[torch.Tensor]:
        """Return the tensors to hook. An input that is handed back unchanged leads to no weight."""
        unchanged = {id(tensor) for tensor, node in self._inputs if tensor.grad_fn is node}
        tensors = map(_outside_vmap, tensors_in(outputs))
        return [tensor for tensor in tensors if id(tensor) not in unchanged]


def _outside_vmap(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that has the autograd graph, which a batched one hides from FSDP."""
    while _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def is_differentiated_by_torch_func(inputs: object) -> bool:
    """Return whether a transform such as ``torch.func.grad`` is running, even around a ``vmap``."""
    innermost = _functorch.peek_interpreter_stack()
    return innermost is not None and (
        innermost.key() != _functorch.TransformType.Vmap
        or any(map(_functorch.is_gradtrackingtensor, map(_outside_vmap, tensors_in(inputs))))
    )
