"""The one wrapper around each of FSDP1's all-gathers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState
from torch.distributed.fsdp._flat_param import FlatParamHandle

from ..core.streams import order_streams
from ..core.tensors import get_data, in_backward, in_fake_mode
from ..patching.patcher import Function, Patcher, require, temporarily
from .handles import has_views
from .unit import UNIT

BEFORE_UNSHARD: list[Callable[[FSDP, FlatParamHandle | None], None]] = []
"""Called with torch's state and the handle. The rank check adds itself here."""


def install(patcher: Patcher) -> None:
    require(_runtime_utils.FlatParamHandle, "pre_unshard", uses=["_skip_writeback_check"])
    patcher.wrap(
        _runtime_utils,
        "_unshard",
        _unshard_after_reducing,
        takes=["state", "handle", "unshard_stream", "pre_unshard_stream"],
        rebind_in="torch.",
    )


def _unshard_after_reducing(original: Function) -> Function:
    """Stock torch lets an unshard, or what follows it, write a gradient that is still in use."""

    def _unshard(
        state: FSDP,
        handle: FlatParamHandle | None,
        unshard_stream: torch.Stream,
        pre_unshard_stream: torch.Stream,
    ) -> None:
        for check in BEFORE_UNSHARD:
            check(state, handle)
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
