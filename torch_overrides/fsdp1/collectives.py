"""What happens just before FSDP1's all-gathers and reductions."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable
from typing import Optional

import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState
from torch.distributed.fsdp._flat_param import FlatParamHandle

from ..core.meeting import compare_ranks
from ..core.registry import UNITS
from ..core.tensors import (
    get_data,
    in_backward,
    in_fake_mode,
    order_streams,
    set_data,
    shares_memory,
)
from ..core.units import weight_of
from ..patching.patcher import Function, Patcher, require, temporarily
from .unit import UNIT, Fsdp1Unit, unit_of
from .weights import has_views, is_other_memory_alike

BeforeUnshard = Callable[[FSDP, Optional[FlatParamHandle]], None]
_BEFORE_UNSHARD: list[BeforeUnshard] = []


def install(patcher: Patcher) -> None:
    require(_runtime_utils.FlatParamHandle, "pre_unshard", uses=["_skip_writeback_check"])
    patcher.wrap(
        _runtime_utils,
        "_unshard",
        _unshard_after_reducing,
        takes=["state", "handle", "unshard_stream", "pre_unshard_stream"],
        rebind_in="torch.",
    )


def _call_before_unshard(patcher: Patcher, action: BeforeUnshard) -> None:
    _BEFORE_UNSHARD.append(action)
    patcher.on_revert(lambda: _BEFORE_UNSHARD.remove(action))


def _unshard_after_reducing(original: Function) -> Function:
    """Stock torch lets an unshard, or what follows it, write a gradient that is still in use."""

    def _unshard(
        state: FSDP,
        handle: FlatParamHandle | None,
        unshard_stream: torch.Stream,
        pre_unshard_stream: torch.Stream,
    ) -> None:
        for action in _BEFORE_UNSHARD:
            action(state, handle)
        if not handle or (not handle._use_orig_params and handle.uses_sharded_strategy):
            if handle and not torch.is_grad_enabled() and UNIT in state.__dict__:
                with _views_counting_apart(handle):
                    original(state, handle, unshard_stream, pre_unshard_stream)
            else:
                original(state, handle, unshard_stream, pre_unshard_stream)
            return
        if not (handle.uses_sharded_strategy or handle._skip_writeback_check) and has_views(handle):
            # A recomputed root prefetches a unit that is already in its backward.
            why = "torch would take the views for new parameters, and drop the optimizer's"
            with temporarily(handle, why=why, _skip_writeback_check=True):
                _unshard(state, handle, unshard_stream, pre_unshard_stream)
                return
        # At a unit's second unshard in one backward, its first reduction may still be writing.
        is_writing = handle.flat_param._post_backward_called  # type: ignore[attr-defined]
        # A loss beside an inner call may have written a shard's gradient, which torch reads here.
        unit = state.__dict__.get(UNIT)
        is_writing |= unit is not None and unit.calls.has_had_inner_calls and in_backward()
        # Torch zeroes the gradients of frozen and cleared parameters, and nothing waits for that.
        may_zero = handle.flat_param.grad is not None and not handle._offload_params
        if not (is_writing or may_zero):
            original(state, handle, unshard_stream, pre_unshard_stream)
            return
        compute = state._device_handle.current_stream()
        gradient_streams = (compute, state._post_backward_stream, state._all_reduce_stream)
        order_streams(first=gradient_streams if is_writing else (), then=[pre_unshard_stream])
        original(state, handle, unshard_stream, pre_unshard_stream)
        order_streams(first=[pre_unshard_stream], then=gradient_streams)

    return _unshard


class _WithOwnCounter(torch.autograd.Function):
    """Returns an alias that passes its gradient on, but has a version counter of its own."""

    @staticmethod
    def forward(_context: object, tensor: torch.Tensor) -> torch.Tensor:
        with torch._C._DisableTorchDispatch():  # a dispatch mode need not see an alias being made
            return get_data(tensor)

    @staticmethod
    def backward(_context: object, *gradients: torch.Tensor) -> torch.Tensor:
        return gradients[0]


def _views_counting_apart(handle: FlatParamHandle) -> contextlib.AbstractContextManager[None]:
    """Have an inference's views count their edits apart from those of the flat parameter.

    Once the forward has returned, the flat parameter is the shard again, while the views remain on
    the modules. With one counter, nothing would tell which of the two an edit was made to.
    """
    is_forward = handle._training_state is HandleTrainingState.FORWARD and not in_backward()
    if (
        not is_forward
        or handle.flat_param.is_inference()
        or in_fake_mode()
        or torch._C._are_functorch_transforms_active()
    ):
        return contextlib.nullcontext()
    make_views = handle._get_unflat_views

    def get_views() -> list[torch.Tensor]:
        with torch.inference_mode(False):
            return list(make_views(_WithOwnCounter.apply(handle.flat_param)))

    return temporarily(handle, why="they are made from this", _get_unflat_views=get_views)


# Making ``p.data = new`` count, where FSDP1 would point the parameter back at its old memory


def install_assignment(patcher: Patcher) -> None:
    _call_before_unshard(patcher, _use_the_assigned_shard)
    takes = ["self", "src_tensor", "dst_tensor", "tensor_index"]
    patcher.wrap(FlatParamHandle, "_writeback_tensor", _spare_the_backups, takes=takes)


def _use_the_assigned_shard(_state: FSDP, handle: FlatParamHandle | None) -> None:
    """Stock torch all-gathers an assigned flat parameter once, then returns to the old shard."""
    if handle is not None and not handle._use_orig_params:
        flat_param = handle.flat_param
        if is_other_memory_alike(flat_param, flat_param._local_shard):
            flat_param._local_shard = flat_param.data


def _spare_the_backups(original: Function) -> Function:
    """After ``backup = p.data; p.data = new``, stock torch copies ``new`` over the backup."""

    def _writeback_tensor(
        self: FlatParamHandle,
        src_tensor: torch.Tensor | None,
        dst_tensor: torch.Tensor,
        tensor_index: int,
        *args: object,
        **kwargs: object,
    ) -> None:
        weight = weight_of(self.flat_param._params[tensor_index])  # type: ignore[index]
        if weight and weight.data_aliases:
            for alias in list(weight.data_aliases.values()):
                if shares_memory(alias, dst_tensor):
                    set_data(alias, alias.clone())
        original(self, src_tensor, dst_tensor, tensor_index, *args, **kwargs)

    return _writeback_tensor


# TORCH_OVERRIDES_CHECK_RANKS


def install_rank_check(patcher: Patcher) -> None:
    takes = ["state", "handle"]
    _call_before_unshard(patcher, _check_all_gather)
    for name in ("_reduce_grad", "_reduce_grad_no_shard"):
        patcher.wrap(_runtime_utils, name, _check_reduction, takes=takes)


def _check_all_gather(state: FSDP, handle: FlatParamHandle | None) -> None:
    """Ranks that all-gather different units hang, or mix their weights if the sizes are equal."""
    if handle and handle.needs_unshard() and (unit := _owner(state, handle)):
        try:
            compare_ranks(unit, f"gathering {{}} {_purpose(handle)}", [handle.process_group])
        except BaseException:
            # A summon and a prefetch set this state first, and only reset it on success.
            if unit.fsdp is not state or not unit.is_in_forward():
                handle._training_state = HandleTrainingState.IDLE
            raise


def _owner(state: FSDP, handle: FlatParamHandle) -> Fsdp1Unit | None:
    if state._handle is handle:
        return unit_of(state)
    wrappers = UNITS.parents(handle._fully_sharded_module)  # it is being prefetched
    return unit_of(wrappers[0].modules[0]) if wrappers else None


def _purpose(handle: FlatParamHandle) -> str:
    if handle._training_state is not HandleTrainingState.SUMMON_FULL_PARAMS:
        return "for a backward" if in_backward() else "for a forward"
    callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())}
    found = (name for name in ("load_state_dict", "state_dict", "apply") if name in callers)
    return f"for {next(found, 'summon_full_params')}"


def _check_reduction(original: Function) -> Function:
    """A rank that skips its backward leaves the others waiting here."""

    def reduce(state: FSDP, handle: FlatParamHandle) -> None:
        if unit := unit_of(state):
            compare_ranks(
                unit, "reducing the gradients of {}", unit.data_parallel()[0].process_groups
            )
        original(state, handle)

    return reduce
