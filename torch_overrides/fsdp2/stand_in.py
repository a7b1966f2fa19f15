"""The hidden root that make_root puts above FSDP2 units."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from ..core.registry import UNITS
from ..core.streams import order_streams
from ..core.tensors import on_device
from ..core.units import StandIn, StandInModule, Unit
from .param_groups import init_state, unshard_streams


class Fsdp2StandIn(StandIn):
    def __init__(self, model: nn.Module, like: FSDPState) -> None:
        module = StandInModule()
        self._state = type(like)()
        module.model = model
        init_state(self._state, (module,), like, type(like._mp_policy)())
        self.unit = cast("Unit", UNITS.of(module))

    def run(self, forward: Callable[[], Any]) -> Any:
        return self.unit.calls.run_as_forward(lambda _: forward(), [])

    def initialise(self) -> None:
        self._state._lazy_init()

    def before_top_unit(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self.initialise()
        state = module._get_fsdp_state()  # type: ignore[operator]
        # The model's forward may just have written the unit's weights.
        order_streams(
            first=[state._device_handle.current_stream()], then=unshard_streams(state._comm_ctx)
        )
        return None if state._device.type == "cpu" else on_device(args, kwargs, state._device)

    def join_backward(self) -> None:
        self._state._register_root_post_backward_final_callback()
