"""Run a method, an inner module or make_root's model as if from an FSDP1 unit's forward."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffload, _runtime_utils
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState
from torch.distributed.fsdp._flat_param import FlatParamHandle

from ..core.entry import BackwardSetup, pause_watching, resume_watching
from ..core.outputs import (
    call_before_backward,
    hook_hidden_outputs,
    next_node_number,
    nodes_of,
    unshard_if_needed,
)
from ..core.registry import UNITS
from ..core.tensors import (
    in_autograd_grad,
    in_backward,
    on_device,
    order_streams,
    shares_memory,
    tensors_in,
)
from ..core.units import Body, Calls, HiddenRoot, HiddenRootModule, Role, Unit
from ..patching.patcher import temporarily
from .unit import Fsdp1Unit, Reshards
from .weights import (
    handles_of,
    is_unsharded,
    needs_unshard,
    reshards_after_forward,
)


class Fsdp1Calls(Calls):
    entry_override = "fsdp1_summon"  # which needs fsdp1_entry
    torch_registers_methods = False

    def __init__(self, unit: Fsdp1Unit) -> None:
        super().__init__()
        self._unit, self._fsdp = unit, unit.fsdp

    def can_run_directly(self) -> bool:
        unit, handle = self._unit, self._fsdp._handle
        if handle is None or handle._training_state is HandleTrainingState.FORWARD:
            return True
        return unit.is_summoned_as_plain

    def param_dtype(self) -> torch.dtype | None:
        dtypes = (unit.fsdp.mixed_precision.param_dtype for unit in self._unit.subtree())
        return next(filter(None, dtypes), None)

    def weight_dtypes(self, module: nn.Module) -> set[torch.dtype]:
        dtypes: set[Any] = {handle._fwd_bwd_param_dtype for handle in _handles_in(module)}
        if module is not self._fsdp:  # in a summon, or with NO_SHARD, they are in full precision
            dtypes.update(each.dtype for each in self._unit.params_on_modules() if each is not None)
        return dtypes

    def process_groups_to_unshard_on(self, module: nn.Module) -> list[dist.ProcessGroup]:
        if not self._unit.is_idle() or self._unit.is_summoned():
            return []
        # The inner units' all-gathers count too. On stock torch the call raises before it reaches
        # them, unless a forward has left views of this unit's weights; then a lone rank hangs.
        will_all_gather = needs_unshard(self._fsdp._handle) or any(
            reshards_after_forward(handle) and needs_unshard(handle)
            for handle in _handles_in(module)
        )
        return [self._fsdp.process_group] if will_all_gather else []

    def run_as_forward(self, body: Body, tensors: list[object]) -> object:
        unit, fsdp = self._unit, self._fsdp
        unit.recover()
        if fsdp.training_state is TrainingState.FORWARD_BACKWARD and not in_backward():
            return body(tensors)  # called from the unit's own forward
        if unit.is_summoned() and len(unit.subtree()) == 1:
            return body(tensors)  # every weight is in place, in full precision
        if not unit.is_idle() or unit.is_summoned() or in_backward() or unit.is_hidden_root:
            return self._through_forward(body, tensors)
        _runtime_utils._lazy_init(fsdp, fsdp)
        if unit.reshards is not Reshards.LATER and needs_unshard(fsdp._handle):
            unit.reshards = Reshards.AS_USUAL  # something has resharded it since any call raised
        backward_setup = BackwardSetup(unit)
        try:
            with contextlib.ExitStack() as stack:
                if unit.reshards is Reshards.AFTER_A_FORWARD and unit.inner_call is not None:
                    stack.enter_context(unit.resharding_later("the forward is yet to be repeated"))
                return self._through_forward(body, tensors)
        finally:
            if not torch.is_grad_enabled():
                backward_setup.erase()

    def _has_full_weights(self) -> bool:
        handle = self._fsdp._handle
        if handle is None or self._unit.is_summoned():
            return True
        if handle._prefetched or handle._force_full_precision:
            return False
        has_views = not handle._use_orig_params or handle._skipped_use_sharded_views
        if handle.uses_sharded_strategy:
            return has_views and is_unsharded(handle)
        # A forward leaves views of freed memory if it computes in low precision, or on the device.
        views = self._unit.params_on_modules() if has_views else []
        return all(view is not None and shares_memory(view, handle.flat_param) for view in views)

    def can_run_as_on_stock(self) -> bool:
        unit, handle = self._unit, self._fsdp._handle
        if unit.is_summoned():
            return len(unit.subtree()) == 1 or not torch.is_grad_enabled()
        if not (unit.is_idle() and self._has_full_weights()):
            return False
        if unit.reshards is Reshards.AFTER_ANY_CALL:
            return False  # the other ranks have resharded after this call
        if handle._offload_params and not handle.uses_sharded_strategy:
            return False
        if not (torch.is_grad_enabled() and handle.flat_param.requires_grad):
            return True
        # FSDP reduces only the flat parameter's gradient, which a forward's views lead to.
        has_views = unit.has_post_backward_hook() or handle.uses_sharded_strategy
        return has_views and all(
            each is not None and nodes_of(each) for each in unit.params_on_modules()
        )

    def run_as_on_stock(self, body: Body, tensors: list[object]) -> object:
        unit, first_node = self._unit, next_node_number()
        output = body(tensors)
        if torch.is_grad_enabled() and not unit.is_summoned():
            # Under mixed precision, FSDP's hook for a later forward does not wait for this call.
            unit.tree.run_by_several_entries.add(unit)
            unit.join_on_gradient()
            call_before_backward(unshard_if_needed, unit, [output], first_node)
        return output

    def make_hidden_root(self, model: nn.Module, tops: list[nn.Module]) -> HiddenRoot:
        return Fsdp1HiddenRoot(model, tops)

    @contextlib.contextmanager
    def staying_unsharded(self) -> Iterator[None]:
        unit = self._unit
        try:
            with unit.resharding_later("a method calls it many times"):
                yield
        finally:
            if unit.role is Role.ADOPTED and any(map(reshards_after_forward, handles_of([unit]))):
                pause_watching([unit])
                unit.reshard()
                resume_watching([unit])

    def run_inner(self, module: nn.Module, body: Body, tensors: list[object]) -> object:
        unit, fsdp, first_node = self._unit, self._fsdp, next_node_number()
        (tensors,), _ = on_device((tensors,), {}, fsdp.compute_device)
        # If nothing is all-gathered, one rank may be calling alone. FSDP's hooks on the output
        # would then have that rank's torch.autograd.grad reshard the unit.
        may_be_alone = not (needs_unshard(fsdp._handle) or _handles_in(module) or in_backward())
        outputs = []

        def run(_: list[object]) -> object:
            outputs.append(body(tensors))
            return None if may_be_alone else tensors_in(outputs)

        prefetches = fsdp.forward_prefetch and module is unit.module
        with temporarily(fsdp, why="the next unit may not run", forward_prefetch=prefetches):
            with temporarily(unit, why="it is no usual forward", inner_call=module):
                self.run_as_forward(run, [])
        if torch.is_grad_enabled() and not in_backward() and not unit.is_summoned():
            unit.join_on_gradient()
            unit.backward_may_be_alone |= may_be_alone and not unit.has_flat_shards()
            call_before_backward(_refuse_gradients_of_shards, unit, outputs, first_node)
            if may_be_alone:
                call_before_backward(unshard_if_needed, unit, outputs, first_node)
            else:
                hook_hidden_outputs(unit, outputs[0])
        return outputs[0]

    def _through_forward(self, body: Body, tensors: list[object]) -> object:
        """Run ``FSDP.forward`` with ``body`` in place of the wrapped module."""
        grad_enabled = torch.is_grad_enabled()
        is_summoned = self._unit.is_summoned()
        with contextlib.ExitStack() as stack:

            def in_place_of_the_module(prepared: list[object]) -> object:
                stack.close()
                with torch.set_grad_enabled(grad_enabled):
                    return body(prepared)

            detour = _Detour(self._unit.module, in_place_of_the_module)
            why = "FSDP.forward unshards around a call of this attribute, and nothing else"
            stack.enter_context(temporarily(self._fsdp, why=why, _fsdp_wrapped_module=detour))
            # generate() turns gradients off only inside, too late to keep the weights summoned.
            with torch.set_grad_enabled(grad_enabled and not is_summoned):
                return FSDP.forward(self._fsdp, tensors)


def _refuse_gradients_of_shards(unit: Fsdp1Unit) -> None:
    """Raise if the running backward also reaches an original parameter, which is only a shard.

    FSDP would overwrite that gradient. On stock torch the inner call raises, and protects the user.
    """
    top = (unit, *unit.ancestors())[-1]
    backward = torch._C._current_graph_task_id()
    if top.tree.checked_backward == backward or in_autograd_grad():
        return
    top.tree.checked_backward = backward
    for handle in handles_of(top.subtree()):
        for param, info in zip(handle.flat_param._params or (), handle.flat_param._param_infos):
            with torch.enable_grad():
                node = param.requires_grad and torch.autograd.graph.get_gradient_edge(param).node
            if node and torch._C._will_engine_execute_node(node):
                name = f"{UNITS.path(info.module)}.{info.param_name}"
                raise RuntimeError(
                    f"torch_overrides: this loss uses {name} as a tensor outside its unit's "
                    "forward, where it is only this rank's shard and gets no correct gradient. "
                    "Use torch_overrides.get_full_parameter for that weight."
                )


def _handles_in(module: nn.Module) -> list[FlatParamHandle]:
    return handles_of([unit for unit in UNITS.within(module) if not unit.has_dtensors])


class _Detour:
    """Looks like the wrapped module, but runs ``body`` when FSDP calls it."""

    def __init__(self, module: nn.Module, body: Body) -> None:
        self._module, self._body = module, body

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, tensors: list[object]) -> object:
        return self._body(tensors)


class _Root(FSDP):
    def named_buffers(self, *args: object, **kwargs: object) -> Iterator[tuple[str, torch.Tensor]]:
        return iter(())  # a real root would move and cast the buffers outside the units


class Fsdp1HiddenRoot(HiddenRoot):
    def __init__(self, model: nn.Module, tops: list[Any]) -> None:
        self._fsdp: Any = _Root(
            HiddenRootModule(),
            process_group=tops[0].process_group,
            device_id=tops[0].compute_device,
            use_orig_params=tops[0]._use_orig_params,
            limit_all_gathers=tops[0].limit_all_gathers,
            forward_prefetch=any(top.forward_prefetch for top in tops),
            cpu_offload=CPUOffload(any(top.cpu_offload.offload_params for top in tops)),
        )
        self._fsdp._use_full_prec_in_eval = tops[0]._use_full_prec_in_eval
        self.unit = cast("Unit", UNITS.of(self._fsdp))
        self.unit.is_hidden_root, self.unit.module.model = True, model
        UNITS.add(self.unit)

    def run(self, forward: Callable[[], object]) -> object:
        outputs = []

        def show_tensors(_: list[object]) -> list[torch.Tensor]:
            outputs.append(forward())
            return tensors_in(outputs)  # given the output itself, FSDP1 would rebuild it

        self.unit.calls.run_as_forward(show_tensors, [])
        return outputs[0]

    def initialise(self) -> None:
        if self._fsdp._is_root is None:
            _runtime_utils._lazy_init(self._fsdp, self._fsdp)

    def before_top_unit(self, module: Any, args: Any, kwargs: Any) -> object:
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
