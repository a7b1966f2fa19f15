"""An FSDP1 unit's side of a forward."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import torch
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState

from ...core.tensors import on_device, split_off_tensors, tensors_in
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
        self.stays_unsharded = False
        """Whether the unit skips resharding after forward, although it is not a root."""
        self.entry_dtypes: set[tuple[torch.dtype, ...]] = set()
        """Input dtypes of the direct calls that activation checkpointing may repeat."""
        self.entry_dtypes_after_backward: set[tuple[torch.dtype, ...]] = set()
        """Input dtypes kept after backward, for later reentrant recomputations."""

    def prepare_as_root(
        self, args: Any, kwargs: Any, casts: bool, over: list[Fsdp1Unit] | None = None
    ) -> Any:
        """Wait for the optimizer's writes, cast buffers, and move and perhaps cast the inputs."""
        tensors, merge = split_off_tensors(args, kwargs)
        with self._unit.nesting.acting_as_root(over):
            given = (tensors if casts else [],)
            prepared: Any = _runtime_utils._root_pre_forward(self._fsdp, self._fsdp, given, {})
        if not casts:
            prepared = on_device((tensors,), {}, self._fsdp.compute_device)
        return merge(prepared[0][0])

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
