"""An FSDP1 unit's side of a forward."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import torch
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState

from ...core.tensors import split_off_tensors, tensors_in
from ...core.unit.forward import Forward
from ..handles import needs_unshard

if TYPE_CHECKING:
    from . import Fsdp1Unit


class Fsdp1Forward(Forward):
    def __init__(self, unit: Fsdp1Unit) -> None:
        super().__init__()
        self._unit, self._fsdp = unit, unit.fsdp
        self.has_been_entry = False
        self.interrupted: Literal["forward", "inner call"] | None = None
        """What raised and left the unit unsharded. Only a repeat of that reshards it."""
        self.received: Any = None
        """The ``(args, kwargs)`` that FSDP gave the running forward, if they are to be checked."""
        self.entry_dtypes: set[tuple[torch.dtype, ...]] = set()
        """Input dtypes of the direct calls that activation checkpointing may repeat."""
        self.entry_dtypes_after_backward: set[tuple[torch.dtype, ...]] = set()
        """Input dtypes kept after backward, for later reentrant recomputations."""

    def prepare_as_root(self, args: Any, kwargs: Any, over: list[Fsdp1Unit] | None = None) -> Any:
        """Wait for the optimizer's writes, cast buffers, and return the inputs moved and cast."""
        tensors, merge = split_off_tensors(args, kwargs)
        left_alone = set(map(id, self.containers_to_leave_alone(tensors)))
        given = [None if id(value) in left_alone else value for value in tensors]
        with self._unit.nesting.acting_as_root(over):
            prepared: Any = _runtime_utils._root_pre_forward(self._fsdp, self._fsdp, (given,), {})
        return merge([old if new is None else new for old, new in zip(tensors, prepared[0][0])])

    def containers_to_leave_alone(self, arguments: list[Any]) -> list[Any]:
        """Return the dicts and lists among ``arguments`` that must not be cast.

        A cast would round what they hold, such as a running total. A caller that passes
        low-precision inputs knows that stock torch casts nothing for a nested unit.
        """
        dtype = self._fsdp.mixed_precision.param_dtype
        if dtype is None or not self._unit.nesting.is_adopted or self._unit.calls.running:
            return []

        def dtypes(value: object) -> set[torch.dtype]:
            return {tensor.dtype for tensor in tensors_in(value) if tensor.is_floating_point()}

        tensor_dtypes = dtypes([arg for arg in arguments if torch.is_tensor(arg)])
        if dtype not in dtypes(arguments) or tensor_dtypes - {dtype}:
            return []
        return [arg for arg in arguments if isinstance(arg, (dict, list)) and dtypes(arg) - {dtype}]

    def note_entry_dtypes(self, inputs: object) -> None:
        """Have a recomputation of this direct call cast its inputs."""
        tensors = tensors_in(inputs)
        # Reentrant checkpointing runs its first forward with gradients off.
        if torch.is_grad_enabled() or any(tensor.requires_grad for tensor in tensors):
            self.entry_dtypes.add(tuple(tensor.dtype for tensor in tensors))

    def unshard_streams(self) -> tuple[torch.Stream, torch.Stream]:
        return self._fsdp._pre_unshard_stream, self._fsdp._unshard_stream

    def is_running(self) -> bool:
        handle = self._fsdp._handle  # None while inference runs inside a summon
        return handle is None or handle._training_state is HandleTrainingState.FORWARD

    def count_finished(self) -> int:
        return len(self._fsdp._exec_order_data.handles_post_forward_order)

    def forget_finished(self, keep: int) -> None:
        finished = self._fsdp._exec_order_data.handles_post_forward_order
        for handle in finished[keep:]:
            if (handle._post_forward_index or 0) >= keep:
                handle._post_forward_index = None
        del finished[keep:]

    def has_resharded_since(self, finished: int) -> bool:
        handles = self._fsdp._exec_order_data.handles_post_forward_order[finished:]
        return any(map(needs_unshard, handles))
