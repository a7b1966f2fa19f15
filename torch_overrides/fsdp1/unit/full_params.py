"""An FSDP1 unit's weights in full precision, for summons, checkpoints and deep copies."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch.distributed.fsdp import _unshard_param_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState

from ...core.meeting import meet
from ...core.unit.full_params import FullParams, Memo, UnitCopy
from ...patching.patcher import temporarily
from .. import plain
from ..deepcopy import Fsdp1Copy
from ..handles import handles_of, needs_unshard, storage_is_current

if TYPE_CHECKING:
    from . import Fsdp1Unit


class Fsdp1FullParams(FullParams):
    def __init__(self, unit: Fsdp1Unit) -> None:
        super().__init__()
        self._unit, self._fsdp = unit, unit.fsdp
        self.are_saved_on_every_rank = False

    def are_summoned(self) -> bool:
        summoned = HandleTrainingState.SUMMON_FULL_PARAMS
        return self._fsdp.training_state is TrainingState.SUMMON_FULL_PARAMS or any(
            handle._training_state is summoned for handle in handles_of([self._unit])
        )

    def meet_to_summon(self, caller: str, override: str) -> None:
        """Meet the other ranks if a summon of this unit is going to all-gather."""
        handle = self._fsdp._handle
        # Under mixed precision a summon needs the full-precision weights, which are never kept.
        if needs_unshard(handle) or (
            handle.uses_sharded_strategy and handle._uses_param_mixed_precision
        ):
            meet(
                [self._fsdp.process_group],
                self._fsdp.compute_device,
                self._unit.meeting_key,
                caller,
                override,
            )

    def summoned(
        self,
        writeback: bool,
        rank0_only: bool = False,
        offload_to_cpu: bool = False,
        with_grads: bool = False,
    ) -> contextlib.AbstractContextManager[None]:
        """Summon the unit's own weights without initialising it, which would affect inner units."""
        if not storage_is_current(self._fsdp._handle):
            self._fsdp._handle.init_flat_param_attributes()
        return _unshard_param_utils._unshard_fsdp_state_params(
            self._fsdp, self._fsdp, writeback, rank0_only, offload_to_cpu, with_grads
        )

    def all_gather(self) -> list[torch.Tensor]:
        return plain.all_gather(self._unit)

    def bypassing_fsdp(self) -> contextlib.AbstractContextManager[None]:
        return plain.bypassing_fsdp(self._fsdp)

    def start_copy(self, memo: Memo) -> UnitCopy:
        return Fsdp1Copy(self._unit, memo)

    @contextlib.contextmanager
    def saving_on_every_rank(self, full_on_each: bool) -> Iterator[None]:
        config = self._fsdp._state_dict_config
        if full_on_each and getattr(config, "rank0_only", False):
            config = dataclasses.replace(config, rank0_only=False)
        with temporarily(
            self._fsdp, why="each rank checks the keys itself", _state_dict_config=config
        ):
            with temporarily(self, why="no rank is calling alone", are_saved_on_every_rank=True):
                yield
