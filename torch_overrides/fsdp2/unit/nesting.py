"""Where an FSDP2 unit stands among the others."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import nn

from ...core.unit.nesting import Nesting, StandIn
from ..stand_in import Fsdp2StandIn

if TYPE_CHECKING:
    from . import Fsdp2Unit


class Fsdp2Nesting(Nesting):
    def __init__(self, unit: Fsdp2Unit) -> None:
        super().__init__()
        self._unit, self._state = unit, unit.state

    def set_is_root(self, is_initialised: bool = True) -> None:
        self._state._is_root = not self.is_nested if is_initialised else None

    def shared_settings(self) -> dict[str, Any]:
        return {}

    def can_adopt(self, inner: Fsdp2Unit) -> bool:
        """Return whether this unit can be the root of ``inner``.

        A unit that ``replicate`` made can be the root only of others of its kind.
        """
        find_state = getattr(self._state, "_get_state_for_module", None)
        return find_state is None or find_state(inner.module) is not None

    def make_stand_in(self, model: nn.Module, top_units: list[Fsdp2Unit]) -> StandIn:
        return Fsdp2StandIn(model, self._state)
