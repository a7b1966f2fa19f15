"""Average the gradients of replicated parameters in buckets, while backward runs.

DDP's own reducer must be shown each forward's outputs and allows one gradient
per parameter. Here a parameter may be used through any part, outside every
forward, or in several reentrant checkpoints, so only torch's bucketing is reused.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import Variable

BUCKET_BYTES = 25 * 2**20  # as in DDP

# Reducers may share a process group, so only the first in a backward sends before its end.
_running: list[weakref.ref[Callable[[], None]]] = []


class _Bucket:
    def __init__(self, params: list[nn.Parameter], device: torch.device) -> None:
        self.params = params
        sizes = [param.numel() for param in params]
        # After the gradients, one entry per parameter says whether any rank has a gradient for it.
        self._buffer = torch.zeros(sum(sizes) + len(params), dtype=params[0].dtype, device=device)
        *slots, self._used = self._buffer.split([*sizes, len(params)])
        self._slots = [slot.view(param.shape) for slot, param in zip(slots, params)]
        self.reset()

    def reset(self) -> None:
        self.ready: set[int] = set()
        self.repeated = False
        self._work: Any = None

    @torch.no_grad()
    def send(self, group: Any) -> None:
        self._used.fill_(1)
        for at, (param, slot) in enumerate(zip(self.params, self._slots)):
            if param.grad is None:
                slot.zero_()
                self._used[at] = 0
            else:  # divided first, so that a half-precision sum cannot overflow
                torch.mul(param.grad.to_dense().to(slot.device), 1 / group.size(), out=slot)
        self._work = dist.all_reduce(self._buffer, group=group, async_op=True)

    def wait(self) -> None:
        self._work.wait()

    @torch.no_grad()
    def receive(self, sparse: set[int]) -> None:
        self.wait()
        # Reading the flags stalls the device, so do it only if they can matter.
        used = self._used.tolist() if any(param.grad is None for param in self.params) else None
        for at, (param, slot) in enumerate(zip(self.params, self._slots)):
            if used is not None and not used[at]:
                continue
            if id(param) in sparse and (param.grad is None or param.grad.is_sparse):
                param.grad = slot.to_sparse(1).to(param.device)
            elif param.grad is None or param.grad.is_sparse:
                param.grad = torch.empty_like(param).copy_(slot)
            else:
                param.grad.copy_(slot)


class Reducer:
    def __init__(self, group: Any, device: torch.device, after_no_sync: Callable[[], None]) -> None:
        """``after_no_sync`` runs in the first backward that synchronises after one that did not."""
        self.enabled = True
        self._after_no_sync, self._skipped = after_no_sync, False
        self._group, self._device = group, device
        self._params: list[nn.Parameter] = []
        self._sparse: set[int] = set()
        self._hooks: list[Any] = []
        self._buckets: list[_Bucket] = []
        self._bucket_of: dict[int, _Bucket] = {}
        self._layout: list[tuple[int, torch.dtype]] = []
        self._sent = 0
        self._graph_tasks: set[int] = set()
        self._callback: weakref.ref[Callable[[], None]] | None = None

    def watch(self, params: Iterable[nn.Parameter], sparse: Iterable[torch.Tensor] = ()) -> None:
        """Synchronise ``params``, and no others, from now on."""
        while self._hooks:
            self._hooks.pop().remove()
        self._params = [
            param for param in params if param.is_floating_point() or param.is_complex()
        ]
        self._sparse = {id(param) for param in sparse}
        # Weakly: the garbage collector cannot see through autograd's hold on a hook.
        on_gradient = weakref.WeakMethod(self._on_gradient)
        for param in self._params:
            # A frozen parameter takes no hook, but may be unfrozen later.
            trainable = param.requires_grad
            param.requires_grad_(True)
            self._hooks.append(
                param.register_post_accumulate_grad_hook(
                    lambda done: _call_if_alive(on_gradient, done)
                )
            )
            param.requires_grad_(trainable)

    def join_backward(self) -> bool:
        """Take part in the running backward, even if no gradient arrives on this rank."""
        self._skipped |= not self.enabled
        if not self.enabled or not self._params:
            return False
        # The engine drops the callback of a backward that raised, which clears this reference.
        if self._callback is None or self._callback() is None:
            self._prepare_buckets()
            self._graph_tasks = {torch._C._current_graph_task_id()}
            finish = self._finish
            self._callback = weakref.ref(finish)
            _running[:] = [*(other for other in _running if other() is not None), self._callback]
            # Queued from a callback, to come after FSDP's own on every rank: both block.
            queue = Variable._execution_engine.queue_callback
            queue(lambda: queue(finish))
            if self._skipped:
                self._skipped = False
                self._after_no_sync()
        return True

    def _prepare_buckets(self) -> None:
        # Gradients arrive roughly in the reverse of the order of definition.
        trainable = [param for param in reversed(self._params) if param.requires_grad]
        layout = [(id(param), param.dtype) for param in trainable]
        if layout != self._layout:
            self._layout = layout
            self._buckets = [_Bucket(params, self._device) for params in _assign_buckets(trainable)]
            self._bucket_of = {id(param): each for each in self._buckets for param in each.params}
        for bucket in self._buckets[: self._sent]:
            bucket.wait()  # left in flight by a backward that raised
        for bucket in self._buckets:
            bucket.reset()
        self._sent = 0

    def _on_gradient(self, param: nn.Parameter) -> None:
        if not self.join_backward() or id(param) not in self._bucket_of:
            return
        bucket = self._bucket_of[id(param)]
        bucket.repeated |= id(param) in bucket.ready
        bucket.ready.add(id(param))
        self._graph_tasks.add(torch._C._current_graph_task_id())
        # In a fixed order, so that ranks agree although they may use different parameters.
        while _running[0] is self._callback and self._sent < len(self._buckets):
            bucket = self._buckets[self._sent]
            if len(bucket.ready) < len(bucket.params):
                break
            bucket.send(self._group)
            self._sent += 1

    def _finish(self) -> None:
        for bucket in self._buckets[self._sent :]:
            bucket.send(self._group)
        repeated = [bucket.repeated for bucket in self._buckets]
        if len(self._graph_tasks) > 1:  # reentrant checkpoints, which ranks may repeat unequally
            anywhere = torch.tensor(repeated, dtype=torch.int32, device=self._device)
            dist.all_reduce(anywhere, dist.ReduceOp.MAX, group=self._group)
            repeated = anywhere.tolist()
        for bucket, again in zip(self._buckets, repeated):
            if again:  # a gradient may have grown after it was sent
                bucket.wait()
                bucket.send(self._group)
            bucket.receive(self._sparse)
        self._sent = 0
        _running[:] = [other for other in _running if other is not self._callback]
        self._callback = None


def _call_if_alive(method: weakref.WeakMethod[Any], param: torch.Tensor) -> None:
    if (alive := method()) is not None:
        alive(param)


def _assign_buckets(params: list[nn.Parameter]) -> list[list[nn.Parameter]]:
    if not params:
        return []
    limits = [dist._DEFAULT_FIRST_BUCKET_BYTES, BUCKET_BYTES]
    assignment, _ = dist._compute_bucket_assignment_by_size(
        list(params), limits, [False] * len(params)
    )
    return [[params[at] for at in indices] for indices in assignment]
