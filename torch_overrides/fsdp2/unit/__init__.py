"""The ``Unit`` interface on one call of fully_shard."""

from __future__ import annotations

from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.utils.hooks import RemovableHandle

from ...core.registry import UNITS, RegisteredUnit
from ...core.unit.tree import Tree
from ..param_groups import IDLE, UNIT
from .backward import Fsdp2Backward
from .calls import Fsdp2Calls
from .forward import Fsdp2Forward
from .full_params import Fsdp2FullParams
from .gradients import Fsdp2Gradients
from .nesting import Fsdp2Nesting
from .params import Fsdp2Params
from .unsharded import Fsdp2Unsharded


class Fsdp2Unit(RegisteredUnit):
    tree: Tree[Fsdp2Unit]  # type: ignore[assignment]
    nesting: Fsdp2Nesting
    forward: Fsdp2Forward
    backward: Fsdp2Backward
    calls: Fsdp2Calls
    params: Fsdp2Params
    unsharded: Fsdp2Unsharded
    full_params: Fsdp2FullParams
    gradients: Fsdp2Gradients

    def __init__(self, state: FSDPState) -> None:
        super().__init__(tuple(state._modules))
        self.state = state
        state.__dict__[UNIT] = self
        self.nesting = Fsdp2Nesting(self)
        self.forward = Fsdp2Forward(self)
        self.backward = Fsdp2Backward(self)
        self.calls = Fsdp2Calls(self)
        self.params = Fsdp2Params(self)
        self.unsharded = Fsdp2Unsharded(self)
        self.full_params = Fsdp2FullParams(self)
        self.gradients = Fsdp2Gradients(self)
        self.hooks: list[RemovableHandle] = []
        """The handles of our hooks on the unit's modules."""
        self._subtree: tuple[int, list[Fsdp2Unit]] = (-1, [])
        """The ``UNITS.epoch`` at which ``subtree()`` was last computed, and its result."""

    def subtree(self) -> list[Fsdp2Unit]:
        if self._subtree[0] != UNITS.epoch or self.state._is_root is None:
            self._subtree = (UNITS.epoch, super().subtree())
        return self._subtree[1]

    def is_idle(self) -> bool:
        return self.state._training_state is IDLE or self.forward.is_left_open()
