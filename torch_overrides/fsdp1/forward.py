"""Let a forward enter through any unit. See [Note: Root and entry unit]."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState
from torch.distributed.fsdp._flat_param import FlatParamHandle

from ..core.casting import casting_where_refused
from ..core.entry import ForwardPass, pause_watching, resume_watching
from ..core.outputs import hook_hidden_outputs, next_node_number
from ..core.registry import UNITS
from ..core.tensors import in_backward, order_streams, passing_on_writes, tensors_in
from ..core.units import Role, weight_of
from ..patching.patcher import Function, Patcher, require, temporarily
from . import backward
from .summon import forward_in_a_summon
from .unit import UNIT, Fsdp1Unit, Reshards
from .weights import handles_of, needs_unshard, reshards_after_forward

if TYPE_CHECKING:
    from torch.distributed.fsdp._exec_order_utils import _ExecOrderData


def install(patcher: Patcher) -> None:
    require(
        _runtime_utils,
        "_root_pre_forward",
        takes=["state", "module", "args", "kwargs"],
        uses=["_is_root", "_all_fsdp_states", "_all_handles", "_wait_for_computation_stream"],
    )
    require(_runtime_utils, "_reshard", takes=["state", "handle", "free_unsharded_flat_param"])
    patcher.wrap(
        FSDP, "forward", _enter_anywhere, uses=["_root_pre_forward", "_post_forward_reshard"]
    )
    patcher.wrap(
        _runtime_utils,
        "_post_forward_reshard",
        _keep_outermost_unit_unsharded,
        takes=["state", "handle"],
        uses=["_is_root"],
        rebind_in="torch.",
    )
    takes = ["state", "handle"]
    patcher.wrap(_runtime_utils, "_pre_forward", _note_the_start, takes=takes, rebind_in="torch.")
    backward.install(patcher)


def _enter_anywhere(original: Function) -> Function:
    """Only a stock root casts its inputs and waits for the optimizer, so a part does neither."""

    def forward(self: FSDP, /, *args: object, **kwargs: object) -> object:
        if (unit := self.__dict__.get(UNIT)) is None:
            return original(self, *args, **kwargs)
        handle = self._handle
        is_summoned = self.training_state is TrainingState.SUMMON_FULL_PARAMS or (
            handle is not None and handle._training_state is HandleTrainingState.SUMMON_FULL_PARAMS
        )
        if is_summoned:
            output = forward_in_a_summon(self, lambda: _run(original, unit, args, kwargs))
        elif unit.tree.running_pass is not None:  # the usual case, for all but the entry unit
            output = original(self, *args, **kwargs)
        else:
            output = _run(original, unit, args, kwargs)
        if type(output) is not torch.Tensor or output._base is not None:
            hook_hidden_outputs(unit, output)
        return output

    return forward


def _run(original: Function, unit: Fsdp1Unit, args: Any, kwargs: Any) -> object:
    if unit.tree.running_pass is not None:
        return original(unit.fsdp, *args, **kwargs)
    return (_recompute if in_backward() else _enter)(original, unit, args, kwargs)


def _enter(original: Function, unit: Fsdp1Unit, args: Any, kwargs: Any) -> object:
    """Run a forward whose entry unit is ``unit``."""
    fsdp = unit.fsdp
    unit.recover()
    _runtime_utils._lazy_init(fsdp, fsdp)
    unit.update_torchs_lists()
    tree, units = unit.tree, unit.subtree()
    if tree.failed_backward is not None:
        tree.warn_of_failed_backward()
    if not unit.has_been_entry and not unit.runs_inner_module:
        unit.has_been_entry = True
        if unit.role is Role.ROOT:
            _restart_forward_order(fsdp._exec_order_data)
    for inner in units:
        if inner.entry_dtypes_after_backward:
            inner.entry_dtypes_after_backward.clear()
    if fsdp._use_full_prec_in_eval:
        fsdp._needs_buffer_dtype_restore_check = True  # another entry may have upcast the buffers
    # A real root that runs twice is left to torch, which all-gathers each unit once for both.
    if torch.is_grad_enabled() and (
        unit.is_hidden_root
        or unit.runs_inner_module
        or any(entry.role is not Role.ROOT for entry in (unit, *tree.awaiting_backward))
    ):
        tree.run_by_several_entries.update(
            inner for inner in units if inner.has_post_backward_hook()
        )
    _prefetch_earlier_entries_alike(unit)
    forward, backward_follows = ForwardPass(unit), torch.is_grad_enabled()
    may_be_repeated_alone = False
    try:
        forward.begin()
        given = args, kwargs
        if not fsdp._is_root:
            # On stock torch a part casts its inputs only while it is a root, until it is adopted.
            casts = unit.role is not Role.ADOPTED
            if casts:
                _note_entry_dtypes(unit, (args, kwargs))
            args, kwargs = unit.prepare_as_root(args, kwargs, casts)
            if not (casts or fsdp.mixed_precision.cast_forward_inputs):
                forward.cleanup.enter_context(casting_where_refused(unit, fsdp, (args, kwargs)))
        with passing_on_writes(given, (args, kwargs)):
            return original(fsdp, *args, **kwargs)
    except BaseException as error:
        may_be_repeated_alone = not forward.has_resharded()
        _finish_interrupted(units, may_be_repeated_alone)
        if type(error) is RuntimeError and (tie := _describe_a_tie(units)):
            error.args = (f"{error}\ntorch_overrides: {tie}",)
        raise
    finally:
        if fsdp.forward_prefetch:
            # One rank's repeat must not all-gather the prefetched units again.
            _drop_unused_prefetches(units, free=not may_be_repeated_alone)
        forward.end(backward_follows)


def _prefetch_earlier_entries_alike(entry: Fsdp1Unit) -> None:
    """Have the next backward prefetch every unit that an earlier forward ran with gradients on.

    Torch prefetches only those whose output needed a gradient. A rank on which that forward raised
    has no output to go by, and all ranks must issue the same all-gathers.
    """
    for earlier in entry.tree.awaiting_backward:
        if earlier is not entry:
            for unit in earlier.subtree():
                if unit.has_post_backward_hook():
                    unit.fsdp._handle._needs_pre_backward_unshard = True


def _recompute(original: Function, unit: Fsdp1Unit, args: Any, kwargs: Any) -> object:
    """Repeat a checkpointed forward, casting its inputs only if the first run did."""
    _runtime_utils._lazy_init(unit.fsdp, unit.fsdp)
    dtypes = unit.entry_dtypes | unit.entry_dtypes_after_backward
    if dtypes and tuple(tensor.dtype for tensor in tensors_in((args, kwargs))) in dtypes:
        # Act as a root over no units, whose gradients and prefetches belong to this backward.
        args, kwargs = unit.prepare_as_root(args, kwargs, casts=True, over=[])
    forward = ForwardPass(unit, is_recomputed=True)
    if unit.tree.has_cast_where_refused:
        forward.cleanup.enter_context(casting_where_refused(unit, unit.fsdp, (args, kwargs)))
    if unit.fsdp._is_root:
        in_use = HandleTrainingState.BACKWARD_PRE
        others = [
            handle for handle in unit.fsdp._all_handles if handle._training_state is not in_use
        ]
        why = "a root's forward would drop the gradients that this backward has computed so far"
        forward.cleanup.enter_context(temporarily(unit.fsdp, why=why, _all_handles=others))
    try:
        pause_watching(_outside_the_backward(unit))
        return original(unit.fsdp, *args, **kwargs)
    finally:
        # Checkpointing stops the forward early. If no hook has had the unit join the backward, as
        # for an inner call, nothing else would make it idle.
        if unit not in unit.tree.in_backward and unit.is_in_forward():
            unit.make_idle(free=False)
        forward.end(backward_follows=False)
        resume_watching(_outside_the_backward(unit))


def _outside_the_backward(entry: Fsdp1Unit) -> list[Fsdp1Unit]:
    """Return the units that the backward has not paused, as in a reentrant checkpoint."""
    return [unit for unit in entry.subtree() if unit not in entry.tree.in_backward]


def _keep_outermost_unit_unsharded(original: Function) -> Function:
    """On stock torch, a part that runs first is a root, and so stays unsharded after its forward.

    Here it is no root, but it still stays unsharded until it is adopted.
    """

    def _post_forward_reshard(state: FSDP, handle: FlatParamHandle | None) -> None:
        unit: Fsdp1Unit | None = state.__dict__.get(UNIT)
        if unit is None:
            original(state, handle)
            return
        if unit.reshards is not Reshards.LATER:
            unit.reshards = Reshards.AS_USUAL  # this is the repeat of any call that raised
        if unit.reshards is Reshards.LATER and not in_backward():
            stays_unsharded = True
        elif unit.role is Role.ROOT or unit.tree.running_pass is None:
            stays_unsharded = bool(state._is_root)
        else:
            stays_unsharded = unit is unit.tree.running_pass.acting_root
        if stays_unsharded == state._is_root:
            original(state, handle)
        else:
            with temporarily(
                state,
                why="torch reshards after forward unless it finds a root",
                _is_root=stays_unsharded,
            ):
                original(state, handle)
        if handle and handle._offload_params and handle.flat_param.grad is None:
            for param in handle.flat_param._params or ():
                param.grad = None  # torch has just handed back the last gradient that it offloaded

    return _post_forward_reshard


def _note_the_start(original: Function) -> Function:
    """On stock, a backward that runs before the entry's forward has returned fails an assertion."""

    def _pre_forward(state: FSDP, handle: FlatParamHandle | None, *args: object) -> object:
        inputs = original(state, handle, *args)
        if (unit := state.__dict__.get(UNIT)) is None:
            return inputs
        unit.first_node, forward = next_node_number(), unit.tree.running_pass
        if forward is not None and forward.entry is unit and handle and not forward.is_recomputed:
            backward.expect_backward_inside_forward(unit)
        return inputs

    return _pre_forward


def _restart_forward_order(order: _ExecOrderData) -> None:
    """Forward prefetch follows the first iteration, which must be the root's and not a part's."""
    for handle in order.handles_pre_forward_order:
        handle._pre_forward_order_index = None
    order.handles_pre_forward_order.clear()
    order._iter = 0


def _drop_unused_prefetches(units: list[Fsdp1Unit], free: bool) -> None:
    for unit in units:
        for handle in handles_of([unit]):
            handle._needs_pre_forward_unshard = False
            if handle._prefetched and handle._training_state is HandleTrainingState.IDLE:
                compute = unit.fsdp._device_handle.current_stream()
                order_streams(first=unit.unshard_streams(), then=[compute])
                unit.make_idle(free=free and reshards_after_forward(handle))


def _finish_interrupted(units: list[Fsdp1Unit], may_be_repeated_alone: bool) -> None:
    """End a forward that raised. See [Note: How long a unit stays unsharded]."""
    for unit in reversed(units):
        fsdp, handle = unit.fsdp, unit.fsdp._handle
        if fsdp.training_state is not TrainingState.FORWARD_BACKWARD:
            continue
        reshard = (
            _reshard_but_keep if may_be_repeated_alone else _runtime_utils._post_forward_reshard
        )
        has_weights, finished = not needs_unshard(handle), unit.count_finished_forwards()
        output = torch.empty(0, requires_grad=True)
        _runtime_utils._post_forward(
            fsdp, handle, reshard if has_weights else None, fsdp, None, output
        )
        if not has_weights:  # the all-gather itself has raised
            unit.make_idle(free=False)
        if may_be_repeated_alone and handle and reshards_after_forward(handle):
            # Backward prefetching follows the order of finished forwards, which must be the same
            # after the repeat as on the other ranks.
            unit.forget_finished_forwards(finished)
            if unit.reshards is not Reshards.LATER:
                is_inner = unit.inner_call is not None
                unit.reshards = Reshards.AFTER_ANY_CALL if is_inner else Reshards.AFTER_A_FORWARD


def _describe_a_tie(units: list[Fsdp1Unit]) -> str | None:
    """With use_orig_params one unit takes a tied weight, and the next is left with its shard."""
    for unit in units:
        for module in UNITS.plain(unit.fsdp):
            for name, param in module._parameters.items():
                weight = None if param is None else weight_of(param)
                if weight and weight.unit is not unit and weight.unit.has_flat_shards():
                    return (
                        f"{UNITS.path(module)}.{name} is only a shard, since it is tied to a "
                        f"weight of the unit {weight.unit.path}. Leave both modules out of the "
                        "wrap policy, so that one unit owns the weight."
                    )
    return None


def _reshard_but_keep(state: FSDP, handle: FlatParamHandle | None) -> None:
    """Leave the parameters as a finished forward does, without freeing the unsharded memory."""
    if handle:
        _runtime_utils._reshard(state, handle, False)


def _note_entry_dtypes(unit: Fsdp1Unit, inputs: object) -> None:
    """Have a recomputation of this direct call cast its inputs."""
    tensors = tensors_in(inputs)
    # Reentrant checkpointing runs its first forward with gradients off.
    if torch.is_grad_enabled() or any(tensor.requires_grad for tensor in tensors):
        unit.entry_dtypes.add(tuple(tensor.dtype for tensor in tensors))
