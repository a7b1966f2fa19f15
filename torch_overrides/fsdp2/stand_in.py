"""The hidden root that make_root puts above FSDP2 units."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from ..core.registry import UNITS
from ..core.streams import order_streams
from ..core.tensors import on_device
from ..core.unit import Holder, StandIn
from .groups import State, gather_streams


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
        state = module._get_fsdp_state()
        # The model's forward may just have written the unit's weights.
        order_streams(
            first=[state._device_handle.current_stream()], then=gather_streams(state._comm_ctx)
        )
        return None if state._device.type == "cpu" else on_device(args, kwargs, state._device)

    def join_backward(self) -> None:
        self._state._register_root_post_backward_final_callback()
