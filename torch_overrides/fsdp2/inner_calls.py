"""Run a method, an inner module or make_root's model as if from an FSDP2 unit's forward."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from ..core.outputs import call_before_backward, next_node_number, unshard_if_needed
from ..core.registry import UNITS
from ..core.tensors import (
    expects_backward,
    in_autograd_grad,
    in_backward,
    on_device,
    order_streams,
    tensors_in,
)
from ..core.units import Body, Calls, HiddenRoot, HiddenRootModule, Unit
from ..patching.patcher import temporarily
from .unit import Fsdp2Unit
from .weights import (
    FORWARD,
    IDLE,
    PRE_BACKWARD,
    groups_to_all_gather,
    init_state,
    param_groups_of,
    unshard_streams,
)


class Fsdp2Calls(Calls):
    entry_override = "fsdp2_entry"
    torch_registers_methods = True

    def __init__(self, unit: Fsdp2Unit) -> None:
        super().__init__()
        self._unit, self._state = unit, unit.state

    def can_run_directly(self) -> bool:
        state, unit = self._state, self._unit
        if state._training_state is FORWARD:
            return not (state._modules_to_run_forward and unit.is_left_open())
        return unit.is_summoned_as_plain

    def param_dtype(self) -> torch.dtype | None:
        return self._state._mp_policy.param_dtype

    def weight_dtypes(self, module: nn.Module) -> set[torch.dtype]:
        return {self._state._mp_policy.param_dtype}  # type: ignore[arg-type]

    def process_groups_to_unshard_on(self, module: nn.Module) -> list[dist.ProcessGroup]:
        if not self._unit.is_idle():
            return []
        return [group._all_gather_process_group for group in groups_to_all_gather(self._state)]

    def run_as_forward(self, body: Body, tensors: list[object]) -> object:
        unit, state = self._unit, self._state
        unit.before_forward()
        if unit.is_left_open():
            unit.close_forward()
        if state._training_state is not IDLE:  # called from the unit's own forward, or recomputed
            unit.unshard()
            output = body(unit.cast_inputs(tensors))
            with temporarily(
                state, why="in this state the hook only casts", _training_state=PRE_BACKWARD
            ):
                return state._post_forward(unit.module, (), output)
        try:
            (tensors,), _ = state._pre_forward(unit.module, (tensors,), {})
            try:
                with self._deferring_reshard():
                    output = body(tensors)
            finally:  # ``body`` may have called the unit's forward, which ends by making it idle
                state._modules_to_run_forward.clear()
                for owner in (state, *param_groups_of(state)):
                    owner._training_state = FORWARD  # type: ignore[attr-defined]
            return state._post_forward(unit.module, (tensors,), output)
        finally:
            unit.after_forward()

    def can_run_as_on_stock(self) -> bool:
        return self._unit.has_weights_for_backward()

    def run_as_on_stock(self, body: Body, tensors: list[object]) -> object:
        unit, first_node = self._unit, next_node_number()
        output = body(tensors)
        if not torch.is_grad_enabled() or not unit.is_idle():
            return output
        follows_a_forward = any(up in up.tree.awaiting_backward for up in (unit, *unit.ancestors()))
        if not follows_a_forward:  # before the next hook, which may prepare the unit itself
            call_before_backward(_note_a_backward_of_its_own, unit, [output], first_node)
        call_before_backward(unshard_if_needed, unit, [output], first_node)
        # If the inputs lead back to that forward, its backward reduces all gradients at once.
        if not (follows_a_forward and expects_backward(tensors_in(tensors))):
            unit.join_on_gradient()
        return output

    def run_inner(self, module: nn.Module, body: Body, tensors: list[object]) -> object:
        state, first_node = self._state, next_node_number()
        policy = dataclasses.replace(state._mp_policy, cast_forward_inputs=False, output_dtype=None)
        finished = self._unit.count_finished_forwards()
        why = "only the unit's forward casts, and the next unit may not run"
        with temporarily(state, why=why, _mp_policy=policy, _states_to_forward_prefetch=[]):
            try:
                output = self.run_as_forward(body, tensors)
            except BaseException:
                # As the other ranks do. A repeat would find the unit kept, and leave it so.
                _reshard_as_after_forward(param_groups_of(state))
                raise
            finally:
                self._unit.forget_finished_forwards(finished)  # unless a backward may follow
        call_before_backward(_note_the_backward, self._unit, [output], first_node)
        if self._unit.has_weights_for_backward():  # they may be used as tensors from now on
            self._unit.join_on_gradient()
        return output

    def make_hidden_root(self, model: nn.Module, tops: list[nn.Module]) -> HiddenRoot:
        return Fsdp2HiddenRoot(model, self._state)

    @contextlib.contextmanager
    def staying_unsharded(self) -> Iterator[None]:
        # Initialise first: that decides reshard_after_forward, which is suspended below.
        self._state._lazy_init()
        try:
            with self._deferring_reshard():
                yield
        finally:
            _reshard_as_after_forward(param_groups_of(self._state))

    def _deferring_reshard(self) -> contextlib.AbstractContextManager[None]:
        return self._unit.not_resharding(
            "a method may use the weights around its calls of forward, and so may its backward",
            _register_post_backward_hook=lambda *inputs: inputs,
        )


def _reshard_as_after_forward(param_groups: list[FSDPParamGroup]) -> None:
    for param_group in param_groups:
        if param_group.is_unsharded and param_group._training_state is IDLE and not in_backward():
            with param_group.use_training_state(FORWARD):
                param_group.reshard()  # does nothing unless reshard_after_forward is set


def _note_the_backward(unit: Fsdp2Unit) -> None:
    unit.backward_has_an_inner_call |= not in_autograd_grad()


def _note_a_backward_of_its_own(unit: Fsdp2Unit) -> None:
    """If a later forward has prepared the unit for this backward, the reduction is stock's."""
    if not unit.is_prepared_for_backward():
        _note_the_backward(unit)


class Fsdp2HiddenRoot(HiddenRoot):
    def __init__(self, model: nn.Module, like: FSDPState) -> None:
        module = HiddenRootModule()
        self._state = type(like)()
        module.model = model
        init_state(self._state, (module,), like, type(like._mp_policy)())
        self.unit = cast("Unit", UNITS.of(module))

    def run(self, forward: Callable[[], object]) -> object:
        return self.unit.calls.run_as_forward(lambda _: forward(), [])

    def initialise(self) -> None:
        self._state._lazy_init()

    def before_top_unit(self, module: nn.Module, args: Any, kwargs: Any) -> object:
        self.initialise()
        state = module._get_fsdp_state()  # type: ignore[operator]
        # The model's forward may just have written the unit's weights.
        order_streams(
            first=[state._device_handle.current_stream()], then=unshard_streams(state._comm_ctx)
        )
        return None if state._device.type == "cpu" else on_device(args, kwargs, state._device)

    def join_backward(self) -> None:
        self._state._register_root_post_backward_final_callback()
