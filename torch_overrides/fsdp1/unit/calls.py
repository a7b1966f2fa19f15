"""Run a method or an inner module as if from within an FSDP1 unit's forward."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import TrainingState
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.utils.hooks import RemovableHandle

from ...core.backward import hook_hidden_outputs, next_node_number, nodes_of
from ...core.meeting import meet_to_reduce
from ...core.passes import BackwardSetup, pause_watching, resume_watching
from ...core.registry import UNITS
from ...core.tensors import in_backward, tensors_in
from ...core.unit.calls import Body, Calls
from ...patching.patcher import temporarily
from ..handles import (
    handles_of,
    is_unsharded,
    needs_unshard,
    reshards_after_forward,
    storage_is_current,
)
from .inner_call import ONE_RANKS_CALL, InnerCall, is_differentiated_by_torch_func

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
        self.inner_call: InnerCall | None = None
        """The inner call that FSDP's forward is running in place of the module."""
        self._meeting_hook: RemovableHandle | None = None
        """A gradient hook on the flat parameter that meets the other ranks before the reduction.
        An inner call registers it. It goes if a usual forward has the unit reduce anyway."""

    def can_run_directly(self) -> bool:
        unit = self._unit
        if unit.forward.is_running() or unit.full_params.are_summoned_as_plain:
            return True
        return unit.full_params.are_summoned() and len(unit.subtree()) == 1

    def process_groups_to_unshard_on(self, module: nn.Module) -> list[dist.ProcessGroup]:
        if not self._unit.is_idle() or self._unit.full_params.are_summoned() or in_backward():
            return []
        # The inner units' all-gathers count too. On stock torch the call raises before it reaches
        # them, unless a forward has left views of this unit's weights; then a lone rank hangs.
        will_all_gather = needs_unshard(self._fsdp._handle) or any(
            reshards_after_forward(handle) and needs_unshard(handle)
            for handle in _handles_in(module)
        )
        return [self._fsdp.process_group] if will_all_gather else []

    def run_as_forward(self, body: Body, tensors: list[Any]) -> Any:
        unit, fsdp = self._unit, self._fsdp
        unit.backward.recover()
        if fsdp.training_state is TrainingState.FORWARD_BACKWARD and not in_backward():
            return body(tensors)  # called from the unit's own forward
        if unit.full_params.are_summoned() and len(unit.subtree()) == 1:
            return body(tensors)  # every weight is in place, in full precision
        if (
            not unit.is_idle()
            or unit.full_params.are_summoned()
            or in_backward()
            or unit.nesting.is_stand_in
        ):
            return self._through_forward(body, tensors)
        _runtime_utils._lazy_init(fsdp, fsdp)
        if unit.forward.interrupted and needs_unshard(fsdp._handle):
            unit.forward.interrupted = None  # something else has resharded it since
        backward_setup = BackwardSetup(unit)
        try:
            return self._through_forward(body, tensors)
        finally:
            if not torch.is_grad_enabled():
                backward_setup.erase()

    def run_unsharded(self, body: Body, tensors: list[Any]) -> Any:
        return self._run_inner_module(body, tensors)

    def has_full_weights(self) -> bool:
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
        unit = self._unit
        try:
            with temporarily(
                unit.forward, why="a method calls it many times", stays_unsharded=True
            ):
                yield
        finally:
            if unit.nesting.is_adopted and any(map(reshards_after_forward, handles_of([unit]))):
                pause_watching([unit])
                unit.unsharded.reshard()
                resume_watching([unit])

    def prepare_backward_of(self, output: Any) -> Any:
        # Inside ``staying_unsharded``, each use of a weight has run as a forward of its own.
        return output

    def run_inner(self, module: nn.Module, body: Body, tensors: list[Any]) -> Any:
        unit = self._unit
        if self._works_as_it_is(module, tensors):
            if unit.nesting.is_nested and not unit.full_params.are_summoned():
                # Recomputed with gradients on, this call will run as a forward, which must cast.
                unit.forward.note_entry_dtypes(tensors)
            return body(tensors)
        if module is unit.module:
            return self.run_as_forward(body, tensors)
        may_be_alone = (
            torch.is_grad_enabled() and self.has_full_weights() and not _handles_in(module)
        )
        call = InnerCall(tensors_in(tensors), may_be_alone)
        if may_be_alone:
            self._meet_if_a_gradient_comes()
            if self._can_join_the_last_forward(module, tensors):
                return self._join_the_last_forward(call, body, tensors)
        with temporarily(self, why="it decides how FSDP hooks the outputs", inner_call=call):
            return self._run_inner_module(body, tensors)

    def _join_the_last_forward(self, call: InnerCall, body: Body, tensors: list[Any]) -> Any:
        """Compute with that forward's views, as stock torch does, and hook the outputs."""
        unit, fsdp = self._unit, self._fsdp
        unit.backward.first_node = next_node_number()
        output = body(tensors)
        computed = call.computed_among(output)
        _runtime_utils._register_pre_backward_hooks(fsdp, ONE_RANKS_CALL, computed, fsdp._handle)
        hook_hidden_outputs(unit, output)
        return output

    def _can_join_the_last_forward(self, module: nn.Module, tensors: list[Any]) -> bool:
        """Return whether a forward that awaits its backward has left views that autograd can use.

        Another forward would replace them, and the user may be about to ask for their gradient.
        """
        unit = self._unit
        return (
            unit.is_idle()
            and not in_backward()
            and unit.backward.has_post_backward_hook()
            and not unit.tree.in_backward  # a backward has raised, and a forward must clear up
            and self._has_usable_views(module, tensors)
            and all(view is not None and nodes_of(view) for view in unit.params.on_modules())
        )

    def _meet_if_a_gradient_comes(self) -> None:
        handle, weak_unit = self._fsdp._handle, weakref.ref(self._unit)
        if (
            self.has_met_to_reduce
            or self._meeting_hook
            or self._unit in self._unit.tree.in_backward  # recomputed: the first run has decided
            or not (handle and handle.flat_param.requires_grad)
        ):
            return

        follows_a_forward = self._unit.backward.has_post_backward_hook()

        @torch.utils.hooks.unserializable_hook
        def meet_first(_gradient: torch.Tensor) -> None:
            if (unit := weak_unit()) is None or not unit.fsdp._sync_gradients:
                return
            if not (follows_a_forward and unit.backward.will_reach_the_first_forward()):
                meet_to_reduce(unit)

        self._meeting_hook = handle.flat_param.register_hook(meet_first)

    def cancel_meeting(self) -> None:
        """Reduce without a meeting, because stock torch would reduce in this backward too."""
        if self._meeting_hook:
            self._meeting_hook.remove()
            self._meeting_hook = None

    def _run_inner_module(self, body: Body, tensors: list[Any]) -> Any:
        with temporarily(self._fsdp, why="the next unit may not run", forward_prefetch=False):
            with temporarily(
                self, why="it must not set the order of prefetching", runs_inner_module=True
            ):
                return self.run_as_forward(body, tensors)

    def _works_as_it_is(self, module: nn.Module, tensors: list[Any]) -> bool:
        """Return whether ``module`` can run on its weights as they are now, without FSDP."""
        handle = self._fsdp._handle
        needs_no_hooks = not torch.is_grad_enabled()
        if handle is not None and is_differentiated_by_torch_func(tensors):
            # FSDP's forward assigns to ``.data``, which fails there. Without a forward's hook, a
            # backward through the result raises, except that NO_SHARD would silently not reduce.
            has_hook = self._unit.backward.has_post_backward_hook()
            needs_no_hooks |= (
                handle.uses_sharded_strategy or has_hook or not handle.flat_param.requires_grad
            )
        if needs_no_hooks and self._has_usable_views(module, tensors):
            return True  # this changes no state, so threads may do it at once
        is_full = self._unit.full_params.are_summoned() or (
            handle is not None
            and handle._use_orig_params
            and not (handle.uses_sharded_strategy or torch.is_grad_enabled())
        )
        # These weights are in full precision, so a low-precision inner unit's output would not fit.
        return is_full and (
            torch.is_autocast_enabled()
            or torch.is_autocast_cpu_enabled()
            or not any(inner._uses_param_mixed_precision for inner in _handles_in(module))
        )

    def _has_usable_views(self, module: nn.Module, tensors: list[Any]) -> bool:
        """Return whether a forward has left views of all the weights that ``module`` needs.

        The inputs must also be on the views' device, and floating-point ones in their dtype.
        """
        handle = self._fsdp._handle
        if (
            self._unit.full_params.are_summoned()
            or self._unit.forward.interrupted == "inner call"
            or not self.has_full_weights()
            or _handles_in(module)
        ):
            return False
        if handle is None or handle._force_full_precision or handle._prefetched:
            return False
        if not handle.uses_sharded_strategy:  # its low-precision weights are freed after a forward
            if (
                handle._uses_param_mixed_precision
                or handle._offload_params
                or not storage_is_current(handle)
            ):
                return False
        elif not any(param is not None for param in self._unit.unsharded.params()):
            return False
        return all(
            tensor.device == handle.device
            and (tensor.dtype == handle._fwd_bwd_param_dtype or not tensor.is_floating_point())
            for tensor in tensors_in(tensors)
        )

    def _through_forward(self, body: Body, tensors: list[Any]) -> Any:
        """Run ``FSDP.forward`` with ``body`` in place of the wrapped module."""
        grad_enabled = torch.is_grad_enabled()
        is_summoned = self._unit.full_params.are_summoned()
        with contextlib.ExitStack() as stack:

            def in_place_of_the_module(prepared: list[Any]) -> Any:
                stack.close()
                with torch.set_grad_enabled(grad_enabled):
                    return body(prepared)

            detour = _Detour(self._unit.module, in_place_of_the_module)
            why = "FSDP.forward unshards around a call of this attribute, and nothing else"
            stack.enter_context(temporarily(self._fsdp, why=why, _fsdp_wrapped_module=detour))
            # generate() turns gradients off only inside, too late to keep the weights summoned.
            with torch.set_grad_enabled(grad_enabled and not is_summoned):
                return FSDP.forward(self._fsdp, tensors)


def _handles_in(module: nn.Module) -> list[FlatParamHandle]:
    return handles_of([unit for unit in UNITS.within(module) if not unit.params.are_dtensors])


class _Detour:
    """Looks like the wrapped module, but runs ``body`` when FSDP calls it."""

    def __init__(self, module: nn.Module, body: Body) -> None:
        self._module, self._body = module, body

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, tensors: list[Any]) -> Any:
        return self._body(tensors)
