"""The hidden root that make_root puts above FSDP1 units."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffload, _runtime_utils
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp._common_utils import TrainingState

from ..core.registry import UNITS
from ..core.streams import order_streams
from ..core.tensors import on_device, tensors_in
from ..core.units import StandIn, StandInModule, Unit


class _Root(FSDP):
    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        return iter(())  # a real root would move and cast the buffers outside the units


class Fsdp1StandIn(StandIn):
    def __init__(self, model: nn.Module, top_units: list[Any]) -> None:
        tops = [unit.fsdp for unit in top_units]
        self._fsdp: Any = _Root(
            StandInModule(),
            process_group=tops[0].process_group,
            device_id=tops[0].compute_device,
            use_orig_params=tops[0]._use_orig_params,
            limit_all_gathers=tops[0].limit_all_gathers,
            forward_prefetch=any(top.forward_prefetch for top in tops),
            cpu_offload=CPUOffload(any(top.cpu_offload.offload_params for top in tops)),
        )
        self._fsdp._use_full_prec_in_eval = tops[0]._use_full_prec_in_eval
        self.unit = cast("Unit", UNITS.of(self._fsdp))
        self.unit.is_stand_in, self.unit.module.model = True, model
        UNITS.add(self.unit)

    def run(self, forward: Callable[[], Any]) -> Any:
        outputs = []

        def show_tensors(_: list[Any]) -> list[torch.Tensor]:
            outputs.append(forward())
            return tensors_in(outputs)  # given the output itself, FSDP1 would rebuild it

        self.unit.calls.run_as_forward(show_tensors, [])
        return outputs[0]

    def initialise(self) -> None:
        if self._fsdp._is_root is None:
            _runtime_utils._lazy_init(self._fsdp, self._fsdp)

    def before_top_unit(self, module: Any, args: Any, kwargs: Any) -> Any:
        self.initialise()
        unit: Any = UNITS.of(module)
        if module._use_full_prec_in_eval:  # the buffers change dtype with the mode as well
            args, kwargs = unit.prepare_as_root(args, kwargs, casts=True)
            return tuple(args), kwargs
        # The model's forward may just have written the unit's weights.
        order_streams(first=[module._device_handle.current_stream()], then=unit.unshard_streams())
        args, kwargs = on_device(args, kwargs, module.compute_device)
        return _runtime_utils._root_cast_forward_input(module, module, args, kwargs)

    def join_backward(self) -> None:
        if self._fsdp.training_state is TrainingState.IDLE:
            _runtime_utils._pre_backward_hook(self._fsdp, self._fsdp, None, None)
