"""Average the gradients of replicated parameters at the end of a backward.

Ranks may use different parameters, so the end is the only point of a backward that they all share,
and NCCL needs one order of collectives on all ranks. DDP's own reducer must be shown each forward's
outputs and allows one gradient per parameter. Here a parameter may be used through any part,
outside every forward, or in several reentrant checkpoints, so only torch's bucketing is reused.
"""

from __future__ import annotations

import functools
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import Variable
from torch.utils.hooks import RemovableHandle

from ..core.tensors import is_dtensor, local
from ..core.units import DataParallel

BUCKET_BYTES = 25 * 2**20  # as in DDP

_serials = itertools.count()
_lock = threading.Lock()  # autograd runs the hooks of each device on a thread of its own
_running: Callable[[], _Backward | None] = lambda: None  # noqa: E731


class Reducer:
    def __init__(self, data_parallel: DataParallel, after_no_sync: Callable[[], None]) -> None:
        """``after_no_sync`` runs in the first backward that synchronises after one that did not."""
        self.enabled = True
        self.serial = next(_serials)
        self._after_no_sync, self._has_skipped_sync = after_no_sync, False
        self.before_first_lone_reduction: Callable[[], None] | None = None
        """Runs before the first reduction in a backward that came through no output of the model
        or of a unit."""
        self._came_through_an_output = False
        self._data_parallel = data_parallel
        self._params: list[nn.Parameter] = []
        self._sparse: set[int] = set()
        self._hooks: list[RemovableHandle] = []
        self._buckets: list[_Bucket] = []
        self._bucketed: list[tuple[int, torch.dtype]] = []
        """The id and dtype of each parameter that the buckets were built for."""

    def track(self, params: Iterable[nn.Parameter], sparse: Iterable[torch.Tensor] = ()) -> None:
        """Synchronise ``params``, and no others, from now on."""
        while self._hooks:
            self._hooks.pop().remove()
        self._params = [
            param for param in params if param.is_floating_point() or param.is_complex()
        ]
        self._sparse = {id(param) for param in sparse}
        hook = self.joining_hook(is_for_an_output=False)
        for param in self._params:
            # A frozen parameter takes no hook, but may be unfrozen later.
            trainable = param.requires_grad
            param.requires_grad_(True)
            self._hooks.append(param.register_post_accumulate_grad_hook(hook))
            param.requires_grad_(trainable)

    def joining_hook(self, is_for_an_output: bool = True) -> Callable[[torch.Tensor], None]:
        """Return a tensor hook that has this reducer run at the end of the backward."""
        # Hold the reducer weakly: the garbage collector cannot see autograd's reference to a hook.
        hook = functools.partial(_join, weakref.ref(self), is_for_an_output)
        return torch.utils.hooks.unserializable_hook(hook)

    def join_backward(self, through_an_output: bool) -> None:
        global _running
        self._has_skipped_sync |= not self.enabled
        if not self.enabled or not self._params:
            return
        self._came_through_an_output |= through_an_output
        with _lock:
            # The engine drops the callbacks of a backward that raised, which clears the reference.
            backward = _running()
            if backward is None or backward.is_over:
                backward = _Backward()
                _running = weakref.ref(backward)
            if not backward.is_queued:
                backward.queue()
            backward.reducers.add(self)
            has_skipped_sync, self._has_skipped_sync = self._has_skipped_sync, False
        if has_skipped_sync:
            self._after_no_sync()

    def reduce(self) -> None:
        is_lone, self._came_through_an_output = not self._came_through_an_output, False
        if is_lone and self.before_first_lone_reduction is not None:
            self.before_first_lone_reduction()
            self.before_first_lone_reduction = None
        trainable = [param for param in self._params if param.requires_grad]
        bucketed = [(id(param), param.dtype) for param in trainable]
        if bucketed != self._bucketed:
            self._bucketed = bucketed
            self._buckets = [
                _Bucket(params, self._data_parallel) for params in _assign_buckets(trainable)
            ]
        for bucket in self._buckets:
            bucket.send()
        for bucket in self._buckets:
            bucket.receive(self._sparse)


def _join(reducer: weakref.ref[Reducer], is_for_an_output: bool, _tensor: torch.Tensor) -> None:
    if (alive := reducer()) is not None:
        alive.join_backward(is_for_an_output)


class _Backward:
    """Runs the reducers that joined one backward, when its outermost graph ends."""

    def __init__(self) -> None:
        self.reducers: set[Reducer] = set()
        self.is_queued = self.is_over = False
        self._hooks: list[RemovableHandle] = []

    def queue(self, *_: object) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self.is_queued = True
        # Queue it from another callback, so that it runs after FSDP's callback on every rank.
        queue = Variable._execution_engine.queue_callback
        queue(lambda: queue(self._finish))

    def _finish(self) -> None:
        # A reentrant checkpoint runs a nested backward inside a node. Other ranks may have no such
        # checkpoint, so in that case queue again from the following nodes instead of reducing.
        node = torch._C._current_autograd_node()
        following = [next_node for next_node, _ in node.next_functions if next_node] if node else []
        self._hooks = [next_node.register_prehook(self.queue) for next_node in following]
        self.is_queued = False
        if not following:
            self.is_over = True
            for reducer in sorted(self.reducers, key=lambda reducer: reducer.serial):
                reducer.reduce()


class _Bucket:
    def __init__(self, params: list[nn.Parameter], data_parallel: DataParallel) -> None:
        self._params: list[Any] = params
        self._process_groups = data_parallel.process_groups
        local_params = list(map(local, params))
        sizes = [local_param.numel() for local_param in local_params]
        # After the gradients, one entry per parameter says whether any rank has a gradient for it.
        self._buffer = local_params[0].new_zeros(
            sum(sizes) + len(params), device=data_parallel.device
        )
        *slots, self._used = self._buffer.split([*sizes, len(params)])
        self._slots = [
            slot.view(local_param.shape) for slot, local_param in zip(slots, local_params)
        ]

    @torch.no_grad()
    def send(self) -> None:
        share = 1 / math.prod(process_group.size() for process_group in self._process_groups)
        self._used.fill_(1)
        for index, (param, slot) in enumerate(zip(self._params, self._slots)):
            if param.grad is None:
                slot.zero_()
                self._used[index] = 0
            else:  # divide before summing, so that a half-precision sum cannot overflow
                if is_dtensor(param) and param.grad.placements != param.placements:
                    param.grad = param.grad.redistribute(placements=param.placements)
                torch.mul(local(param.grad).to_dense().to(slot.device), share, out=slot)
        for process_group in self._process_groups[:-1]:
            dist.all_reduce(self._buffer, group=process_group)
        self._work: dist.Work = dist.all_reduce(
            self._buffer, group=self._process_groups[-1], async_op=True
        )

    @torch.no_grad()
    def receive(self, sparse: set[int]) -> None:
        self._work.wait()
        # Reading the flags stalls the device, so do it only if they can matter.
        used = self._used.tolist() if any(param.grad is None for param in self._params) else None
        for index, (param, slot) in enumerate(zip(self._params, self._slots)):
            if used is not None and not used[index]:
                continue
            if id(param) in sparse and (param.grad is None or param.grad.is_sparse):
                param.grad = slot.to_sparse(1).to(param.device)
            elif param.grad is None or param.grad.is_sparse:
                param.grad = torch.empty_like(param)
                local(param.grad).copy_(slot)
            else:
                local(param.grad).copy_(slot)


def _assign_buckets(tensors: list[nn.Parameter]) -> list[list[nn.Parameter]]:
    if not tensors:
        return []
    assignment, _ = dist._compute_bucket_assignment_by_size(
        list(map(local, tensors)), [BUCKET_BYTES], [False] * len(tensors)
    )
    return [[tensors[index] for index in indices] for indices in assignment]
