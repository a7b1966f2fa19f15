"""Where an FSDP1 unit stands among the others."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.distributed.fsdp import _runtime_utils

from ...core.registry import UNITS
from ...core.unit.nesting import Nesting, StandIn
from ...patching.patcher import temporarily
from ..handles import handles_of
from ..stand_in import Fsdp1StandIn

if TYPE_CHECKING:
    from . import Fsdp1Unit


class Fsdp1Nesting(Nesting):
    def __init__(self, unit: Fsdp1Unit) -> None:
        super().__init__()
        self._unit, self._fsdp = unit, unit.fsdp
        self.was_named_root = False
        """Whether ``check_is_root()`` has returned True."""
        self.checked_at = self.listed_at = -1
        """The registry's epochs when the storage was last checked, and torch's lists updated."""

    def set_is_root(self, is_initialised: bool = True) -> None:
        self._fsdp._is_root = not self.is_nested if is_initialised else None

    def update_torchs_lists(self) -> None:
        """Torch lists the units below a root once, and modules may have been replaced since."""
        if self.listed_at != UNITS.epoch:
            units, self.listed_at = self._unit.subtree(), UNITS.epoch
            self._fsdp._all_fsdp_states = [unit.fsdp for unit in units]
            self._fsdp._all_handles = handles_of(units)

    def takes_in(self, inner: Fsdp1Unit) -> bool:
        """Return whether ``inner``, a unit in this one's modules, counts as in its subtree.

        It does unless it was attached after this unit initialised.
        """
        members = self._unit.tree.units
        return (
            inner is self._unit
            or self._fsdp._is_root is None
            or members is None
            or inner in members
        )

    def acting_as_root(
        self, over: list[Fsdp1Unit] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Let torch's root-only code run on this unit, over these units (default: its subtree)."""
        subtree = self._unit.subtree()
        units = subtree if over is None else over
        return temporarily(
            self._fsdp,
            why="torch does a root's duties only where it finds a root, for the units it lists",
            _is_root=True,
            _all_fsdp_states=[unit.fsdp for unit in units],
            _all_handles=handles_of(units),
        )

    def shared_settings(self) -> dict[str, Any]:
        names = _runtime_utils.HOMOGENEOUS_ATTR_NAMES
        return {name.lstrip("_"): getattr(self._fsdp, name) for name in names}

    def make_stand_in(self, model: nn.Module, top_units: list[Any]) -> StandIn:
        return Fsdp1StandIn(model, top_units)
