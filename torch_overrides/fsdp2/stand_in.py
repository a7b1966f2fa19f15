"""The hidden root that make_root puts above FSDP2 units."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from ..core.registry import UNITS
from ..core.tensors import on_device
from ..core.unit import Holder, StandIn
from .groups import State


class Fsdp2StandIn(StandIn):
    def __init__(self, model: nn.Module, like: State) -> None:
        holder, self._state = Holder(), type(like)()
        holder.model = model
        takes_it = "auto_reshard_after_forward" in inspect.signature(self._state.init).parameters
        options = {"auto_reshard_after_forward": True} if takes_it else {}
        self._state.init((holder,), like._device, type(like._mp_policy)(), **options)
        self.unit = UNITS.of(holder)

    def run(self, forward: Callable[[], Any]) -> Any:
        return self.unit.run_as_forward(lambda _: forward(), [])

    def initialise(self) -> None:
        self._state._lazy_init()

    def before_top_unit(self, module: Any, args: Any, kwargs: Any) -> Any:
        self.initialise()
        device = module._get_fsdp_state()._device
        return None if device.type == "cpu" else on_device((args, kwargs), device)

    def join_backward(self) -> None:
        self._state._register_root_post_backward_final_callback()
