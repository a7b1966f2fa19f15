"""Run a method or an inner module as if from within an FSDP1 unit's forward."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import TrainingState

from ...core.meeting import meet_to_reduce
from ...core.passes import BackwardSetup, pause_watching, resume_watching
from ...core.registry import UNITS
from ...core.tensors import (
    in_backward,
    tensors_in,
)
from ...core.unit.calls import Body, Calls
from ...patching.patcher import temporarily
from ..handles import (
    handles_of,
    is_unsharded,
    needs_unshard,
    reshards_after_forward,
    storage_is_current,
)

if TYPE_CHECKING:
    from . import Fsdp1Unit


class Fsdp1Calls(Calls):
    entry_override = "fsdp1_entry"
    torch_registers_methods = False

    def __init__(self, unit: Fsdp1Unit) -> None:
        super().__init__(unit)
        self._unit, self._fsdp = unit, unit.fsdp
        self.runs_inner_module = False
        """Whether the running forward is only that of a module inside the unit."""
        self.meeting_hook: Any = None
        """On the flat parameter, from an inner module's call until the next whole forward."""

    def can_run_directly(self) -> bool:
        if self._unit.forward.is_running() or self._unit.full_params.are_plain:
            return True
        return self._unit.full_params.are_summoned() and len(self._unit.subtree()) == 1

    def groups_to_unshard_on(self, module: nn.Module) -> list[Any]:
        if not self._unit.is_idle() or self._unit.full_params.are_summoned() or in_backward():
            return []
        # On stock the call raises before it reaches the inner units, so their gathers count too.
        gathers = needs_unshard(self._fsdp._handle) or any(
            reshards_after_forward(each) and needs_unshard(each) for each in _handles_in(module)
        )
        return [self._fsdp.process_group] if gathers else []

    def run_as_forward(self, work: Body, tensors: list[Any]) -> Any:
        self._unit.backward.recover()
        if self._fsdp.training_state is TrainingState.FORWARD_BACKWARD and not in_backward():
            return work(tensors)  # called from the unit's own forward
        if self._unit.full_params.are_summoned() and len(self._unit.subtree()) == 1:
            return work(tensors)  # every weight is in place, in full precision
        if (
            not self._unit.is_idle()
            or self._unit.full_params.are_summoned()
            or in_backward()
            or self._unit.nesting.is_stand_in
        ):
            return self._through_forward(work, tensors)
        _runtime_utils._lazy_init(self._fsdp, self._fsdp)
        footprint = BackwardSetup(self._unit)
        try:
            return self._through_forward(work, tensors)
        finally:
            if not torch.is_grad_enabled():
                footprint.erase()

    def run_unsharded(self, work: Body, tensors: list[Any]) -> Any:
        return self._run_inner_module(work, tensors)

    def has_whole_weights(self) -> bool:
        handle = self._fsdp._handle
        if handle is None or self._unit.full_params.are_summoned():
            return True
        if not handle.uses_sharded_strategy:
            return handle._use_orig_params or self._unit.forward.has_been_entry
        return is_unsharded(handle) and (
            not handle._use_orig_params or handle._skipped_use_sharded_views
        )

    @contextlib.contextmanager
    def staying_unsharded(self) -> Iterator[None]:
        try:
            with temporarily(
                self._unit.forward, why="a method calls it many times", stays_unsharded=True
            ):
                yield
        finally:
            keeps = not self._unit.nesting.is_adopted or self._unit.forward.stays_unsharded
            if not keeps and any(map(reshards_after_forward, handles_of([self._unit]))):
                pause_watching([self._unit])
                self._unit.unsharded.reshard()
                resume_watching([self._unit])

    def prepare_backward_of(self, output: Any) -> Any:
        return output  # each use of a weight there has been a forward of its own

    def run_inner(self, module: nn.Module, work: Body, tensors: list[Any]) -> Any:
        if self._works_as_it_is(module, tensors):
            if self._unit.nesting.is_nested and not self._unit.full_params.are_summoned():
                self._unit.forward.note_entry_dtypes(
                    tensors
                )  # with gradients, it will run as a forward
            return work(tensors)
        if module is self._unit.module:
            return self.run_as_forward(work, tensors)
        if torch.is_grad_enabled() and self.has_whole_weights() and not _handles_in(module):
            self._meet_if_a_gradient_comes()  # on stock torch, one rank could do this alone
        return self._run_inner_module(work, tensors)

    def _meet_if_a_gradient_comes(self) -> None:
        handle, unit = self._fsdp._handle, weakref.ref(self._unit)
        if (
            self.has_met_to_reduce
            or self.meeting_hook
            or not (handle and handle.flat_param.requires_grad)
        ):
            return

        @torch.utils.hooks.unserializable_hook
        def meet_first(_gradient: torch.Tensor) -> None:
            if (alive := unit()) is not None and alive.fsdp._sync_gradients:
                meet_to_reduce(alive)

        self.meeting_hook = handle.flat_param.register_hook(meet_first)

    def _run_inner_module(self, work: Body, tensors: list[Any]) -> Any:
        with temporarily(self._fsdp, why="the next unit may not run", forward_prefetch=False):
            with temporarily(
                self, why="it must not set the order of prefetching", runs_inner_module=True
            ):
                return self.run_as_forward(work, tensors)

    def _works_as_it_is(self, module: nn.Module, tensors: list[Any]) -> bool:
        handle = self._fsdp._handle
        if not torch.is_grad_enabled() and self._has_usable_views(module, tensors):
            return True  # this changes no state, so threads may do it at once
        is_whole = self._unit.full_params.are_summoned() or (
            handle is not None
            and handle._use_orig_params
            and not (handle.uses_sharded_strategy or torch.is_grad_enabled())
        )
        # Whole weights are in full precision, which a low-precision unit's output would not fit.
        return is_whole and (
            torch.is_autocast_enabled()
            or torch.is_autocast_cpu_enabled()
            or not any(each._uses_param_mixed_precision for each in _handles_in(module))
        )

    def _has_usable_views(self, module: nn.Module, tensors: list[Any]) -> bool:
        """Whether a forward has left views that these inputs fit, of all that ``module`` needs."""
        handle = self._fsdp._handle
        if (
            self._unit.full_params.are_summoned()
            or not self.has_whole_weights()
            or _handles_in(module)
        ):
            return False
        if handle is None or handle._force_full_precision or handle._prefetched:
            return False
        if not handle.uses_sharded_strategy:  # its low-precision copy is freed after a forward
            if (
                handle._uses_param_mixed_precision
                or handle._offload_params
                or not storage_is_current(handle)
            ):
                return False
        elif not any(each is not None for each in self._unit.unsharded.params()):
            return False
        return all(
            each.device == handle.device
            and (each.dtype == handle._fwd_bwd_param_dtype or not each.is_floating_point())
            for each in tensors_in(tensors)
        )

    def _through_forward(self, work: Body, tensors: list[Any]) -> Any:
        grad_enabled = torch.is_grad_enabled()
        is_summoned = self._unit.full_params.are_summoned()
        with contextlib.ExitStack() as stack:

            def in_place_of_the_module(prepared: list[Any]) -> Any:
                stack.close()
                with torch.set_grad_enabled(grad_enabled):
                    return work(prepared)

            detour = _Detour(self._unit.module, in_place_of_the_module)
            why = "FSDP.forward gathers around a call of this attribute, and nothing else"
            stack.enter_context(temporarily(self._fsdp, why=why, _fsdp_wrapped_module=detour))
            # generate() turns gradients off only inside, too late to keep the weights summoned.
            with torch.set_grad_enabled(grad_enabled and not is_summoned):
                return FSDP.forward(self._fsdp, tensors)


def _handles_in(module: nn.Module) -> list[Any]:
    return handles_of([unit for unit in UNITS.within(module) if not unit.params.are_dtensors])


class _Detour:
    """Looks like the wrapped module, but runs ``work`` when FSDP calls it."""

    def __init__(self, module: nn.Module, work: Body) -> None:
        self._module, self._work = module, work

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, tensors: list[Any]) -> Any:
        return self._work(tensors)
