"""The hidden unit, with no weights of its own, that is the root of a plain module's units."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffload, _runtime_utils
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp._common_utils import TrainingState
from torch.distributed.utils import _apply_to_tensors

from .._hierarchy import FSDP1_UNITS
from .._torch_helpers import tensors_in
from ..fsdp1 import methods as fsdp1_methods
from ..fsdp1.entry import root_duties
from ..fsdp2 import methods as fsdp2_methods
from ..fsdp2.units import state_of


class Holder(nn.Module):
    """What the stand-in wraps. It gets the model only afterwards, so that nothing is sharded."""


class _Fsdp1Root(FSDP):
    _stands_in = True
    # What a torch with the patch series reads before refusing a unit's root-only calls.
    _ran_forward = property(lambda self: False, lambda self, value: None)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        return iter(())  # a real root would move and cast the buffers outside the units


class Fsdp1StandIn:
    def __init__(self, model: nn.Module, top_units: list[Any]) -> None:
        first, holder = top_units[0], Holder()
        self.unit: Any = _Fsdp1Root(
            holder,
            process_group=first.process_group,
            device_id=first.compute_device,
            use_orig_params=first._use_orig_params,
            limit_all_gathers=first.limit_all_gathers,
            forward_prefetch=any(unit.forward_prefetch for unit in top_units),
            cpu_offload=CPUOffload(any(unit.cpu_offload.offload_params for unit in top_units)),
        )
        self.unit._use_full_prec_in_eval = first._use_full_prec_in_eval
        holder.model = model
        FSDP1_UNITS.add(self.unit)
        # A torch with the patch series keeps links of its own, made when the holder was empty.
        if link_nested_states := getattr(_runtime_utils, "_link_nested_states", None):
            link_nested_states(self.unit, self.unit)

    def run(self, function: Callable[[], Any]) -> Any:
        outputs = []

        def show_tensors(_: list[Any]) -> list[torch.Tensor]:
            outputs.append(function())
            return tensors_in(outputs)  # FSDP1 would hand back a rebuilt copy of the output itself

        fsdp1_methods.run_as_forward(self.unit, show_tensors, [])
        return outputs[0]

    def initialise(self) -> None:
        if self.unit._is_root is None:
            _runtime_utils._lazy_init(self.unit, self.unit)

    def before_top_unit(self, unit: Any, args: Any, kwargs: Any) -> Any:
        """Prepare a top unit's inputs as it did for itself while it was a root."""
        self.initialise()
        if unit._use_full_prec_in_eval:  # the buffers change dtype with the mode as well
            args, kwargs = root_duties(unit, args, kwargs)
            return tuple(args), kwargs
        args, kwargs = _on_device((args, kwargs), unit.compute_device)
        return _runtime_utils._root_cast_forward_input(unit, unit, args, kwargs)

    def join_backward(self) -> None:
        """Have the running backward reduce what the units accumulated, even if it reaches none."""
        if self.unit.training_state is TrainingState.IDLE:
            _runtime_utils._pre_backward_hook(self.unit, self.unit, None, None)

    def dissolve(self) -> None:
        del self.unit.module.model


class Fsdp2StandIn:
    def __init__(self, model: nn.Module, top_units: list[Any]) -> None:
        first = state_of(top_units[0])
        self.unit: Any = Holder()
        self.unit.model = model
        self._state = type(first)()
        optional = {"auto_reshard_after_forward": True}
        accepted = inspect.signature(self._state.init).parameters
        self._state.init(
            (self.unit,),
            first._device,
            type(first._mp_policy)(),
            **{name: value for name, value in optional.items() if name in accepted},
        )

    def run(self, function: Callable[[], Any]) -> Any:
        return fsdp2_methods.run_as_forward(self.unit, lambda _: function(), [])

    def initialise(self) -> None:
        self._state._lazy_init()

    def before_top_unit(self, unit: Any, args: Any, kwargs: Any) -> Any:
        self.initialise()
        device = state_of(unit)._device
        return None if device.type == "cpu" else _on_device((args, kwargs), device)

    def join_backward(self) -> None:
        self._state._register_root_post_backward_final_callback()

    def dissolve(self) -> None:
        del self.unit.model


def _on_device(inputs: Any, device: torch.device) -> Any:
    if all(tensor.device == device for tensor in tensors_in(inputs)):
        return inputs
    return _apply_to_tensors(lambda tensor: tensor.to(device), inputs)
