"""An FSDP2 unit's weights in full precision, for summons, checkpoints and deep copies."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from ...core.module_hooks import do_nothing
from ...core.tensors import full_tensor
from ...core.unit.full_params import FullParams, Memo, UnitCopy
from ...patching.patcher import temporarily
from ..deepcopy import Fsdp2Copy
from ..param_groups import RESHARDING_METHODS, param_groups_of

if TYPE_CHECKING:
    from . import Fsdp2Unit


class Fsdp2FullParams(FullParams):
    def __init__(self, unit: Fsdp2Unit) -> None:
        super().__init__()
        self._unit, self._state = unit, unit.state

    def saving_on_every_rank(self, full_on_each: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()  # its state dict never communicates

    @contextlib.contextmanager
    def editing(self, caller: str, override: str) -> Iterator[None]:
        # DTensors compute as full weights do, but not together with unsharded parameters.
        self._unit.unsharded.reshard()
        yield

    def all_gather(self) -> list[torch.Tensor]:
        # Clones, because a DTensor's full tensor may be a view of padded memory, or of the shard.
        return [full_tensor(shard.detach()).clone() for shard in self._unit.params.sharded()]

    @contextlib.contextmanager
    def bypassing_fsdp(self) -> Iterator[None]:
        why = "each of these would put FSDP's own parameters back on the modules"
        no_ops = dict.fromkeys(("unshard", "wait_for_unshard", *RESHARDING_METHODS), do_nothing)
        with contextlib.ExitStack() as stack:
            for param_group in param_groups_of(self._state):
                stack.enter_context(temporarily(param_group, why=why, **no_ops))
            for param in self._unit.params.fsdp_params():
                stack.enter_context(temporarily(param, why=why, reset_sharded_param=do_nothing))
            yield

    def start_copy(self, memo: Memo) -> UnitCopy:
        return Fsdp2Copy(self._unit, memo)
