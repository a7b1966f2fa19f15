"""The ``Unit`` interface on a FullyShardedDataParallel instance."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils, _traversal_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState

from ...core.registry import UNITS, RegisteredUnit
from ...core.unit.tree import Tree
from .backward import Fsdp1Backward
from .calls import Fsdp1Calls
from .forward import Fsdp1Forward
from .full_params import Fsdp1FullParams
from .gradients import Fsdp1Gradients
from .nesting import Fsdp1Nesting
from .params import Fsdp1Params
from .unsharded import Fsdp1Unsharded

# Read through __dict__, because FSDP forwards unknown attributes to the module that it wraps.
UNIT = "_overrides_unit"


class Fsdp1Unit(RegisteredUnit):
    tree: Tree[Fsdp1Unit]  # type: ignore[assignment]
    nesting: Fsdp1Nesting
    forward: Fsdp1Forward
    backward: Fsdp1Backward
    calls: Fsdp1Calls
    params: Fsdp1Params
    unsharded: Fsdp1Unsharded
    full_params: Fsdp1FullParams
    gradients: Fsdp1Gradients

    def __init__(self, fsdp: FSDP) -> None:
        super().__init__((fsdp,))
        self.fsdp: Any = fsdp
        """The FullyShardedDataParallel instance. It is untyped because torch declares ``_handle``
        and its like as optional, also where they cannot be None."""
        fsdp.__dict__[UNIT] = self
        self.nesting = Fsdp1Nesting(self)
        self.forward = Fsdp1Forward(self)
        self.backward = Fsdp1Backward(self)
        self.calls = Fsdp1Calls(self)
        self.params = Fsdp1Params(self)
        self.unsharded = Fsdp1Unsharded(self)
        self.full_params = Fsdp1FullParams(self)
        self.gradients = Fsdp1Gradients(self)
        self._subtree: tuple[int, list[Fsdp1Unit]] = (-1, [])

    @property
    def module(self) -> nn.Module:
        return self.fsdp._modules["_fsdp_wrapped_module"]

    def subtree(self) -> list[Fsdp1Unit]:
        if self._subtree[0] != UNITS.epoch:
            below = map(unit_of, _traversal_utils._get_fsdp_states(self.fsdp))
            self._subtree = (
                UNITS.epoch,
                [unit for unit in below if unit and self.nesting.takes_in(unit)],
            )
        return self._subtree[1]

    def forget_subtree(self) -> None:
        """Call after initialising, which changes the units that count as this one's subtree."""
        self._subtree, self.nesting.listed_at = (-1, []), -1

    def is_idle(self) -> bool:
        return self.fsdp.training_state is TrainingState.IDLE

    def make_idle(self, free: bool = True) -> None:
        """Reset torch's training state and point the parameters at the shard. Never communicates.

        ``free`` says whether to free the unsharded flat parameter's memory as well.
        """
        self.fsdp.training_state = TrainingState.IDLE
        if (handle := self.fsdp._handle) is not None:
            handle._training_state = HandleTrainingState.IDLE
            free = free and handle.uses_sharded_strategy and not handle.needs_unshard()
            _runtime_utils._reshard(self.fsdp, handle, free)


def units_in(module: nn.Module) -> list[Fsdp1Unit]:
    return [unit for unit in UNITS.within(module) if isinstance(unit, Fsdp1Unit)]


def unit_of(fsdp: object) -> Any:
    """Return the ``Fsdp1Unit`` of a FullyShardedDataParallel instance.

    Return None if it was built while the overrides were off, and for a state of the composable
    FSDP1 that torch 2.5 and earlier have.
    """
    return fsdp.__dict__.get(UNIT)
