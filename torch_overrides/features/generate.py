"""Let ``generate()`` use its unit's weights, without the user having to register or summon.

It runs as on stock torch until it first reaches a weight that stock would show sharded: by calling
a module that holds one, or by using one as a tensor. Only then do the ranks meet, once, and the
unit stays unsharded for the rest of the call.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..core.passes import WATCHERS, Watcher, is_between_passes, pause_watching, resume_watching
from ..core.registry import UNITS, owns_weights_of
from ..core.tensors import copy_views_of, is_dtensor, shares_memory, tensors_in
from ..core.unit import Unit
from ..core.unit.calls import Body
from ..core.unit.params import ParamInfo
from ..patching.activation import ACTIVATION
from ..patching.patcher import Patcher
from .interception import defines, intercept, interceptor_at, stop_intercepting
from .running import MEETING_OF_GENERATE, Caller, meet_for, run_call
from .watch.observers import WatchedTensors, watch
from .watch.operation import Observer, Operation

_CALLER = Caller("{}.generate()", "generate")
_DESCRIBE_THE_SHAPE = frozenset(["shape", "ndim", "size", "dim", "numel", "__len__"])
# What code does to a DTensor before it takes full_tensor() itself, as to fill an inference engine.
_KEEP_THE_SHARD = frozenset(
    ["data", "detach", "clone", "contiguous", "to", "cpu", "float", "half", "bfloat16"]
)
_NEED_NO_WEIGHTS = frozenset(
    [
        *("stride", "element_size", "is_floating_point", "is_complex", "is_contiguous"),
        *("untyped_storage", "is_inference", "register_hook", "requires_grad_"),
        *("__reduce_ex__", "__deepcopy__", "__repr__", "__format__"),
    ]
)

_running: dict[Unit, _Generation] = {}


def install(patcher: Patcher) -> None:
    watcher = _Generations()
    WATCHERS.append(watcher)
    patcher.on_revert(lambda: WATCHERS.remove(watcher))
    patcher.on_revert(_stop_intercepting_generate)
    patcher.on_revert(UNITS.subscribe(_intercept_generate))


def _intercept_generate(unit: Unit) -> None:
    # Intercept it on each module that defines it, so that calls on unwrapped models and on PEFT's
    # layers are covered too.
    for top in unit.modules:
        for module in UNITS.plain(top):
            is_intercepted = interceptor_at(module, "generate") is not None
            if (
                defines(module, "generate")
                and not is_intercepted
                and _can_unshard_for(unit, module)
            ):
                intercept(module, "generate", run_generate, unit.calls.unit_ref)


def _stop_intercepting_generate() -> None:
    for unit in UNITS.all():
        for top in unit.modules:
            for module in UNITS.plain(top):
                stop_intercepting(module, "generate", run_generate)


def _can_unshard_for(unit: Unit, module: nn.Module) -> bool:
    return ACTIVATION.is_working(unit.calls.entry_override) and owns_weights_of(unit, module)


def run_generate(module: nn.Module, body: Body, tensors: list[Any]) -> Any:
    unit = UNITS.around(module)
    if unit is None or not UNITS.owners(module):
        return body(tensors)  # the module has been cut out of the model
    if unit.unsharded.user_asked_for_them:
        # The user has unsharded the weights. At most, they must be cast to fit the inner units'.
        return run_call(
            unit, functools.partial(unit.calls.run_inner, module), module, body, tensors, None
        )
    if unit in _running or not is_between_passes(unit):
        return body(tensors)
    return _Generation(unit, module).run(body, tensors)


class _Generation:
    """One call of generate()."""

    def __init__(self, unit: Unit, module: nn.Module) -> None:
        self.unit, self.module = unit, module
        self._has_met = False
        self._until_the_end = contextlib.ExitStack()
        self._watched = WatchedTensors()
        self.views: list[torch.Tensor] = []
        """For each unsharded parameter of which an operation has returned views, one such view."""

    def run(self, body: Body, tensors: list[Any]) -> Any:
        unit = self.unit
        try:
            pause_watching([unit], refresh_for="generate() in {}")
            _running[unit], MEETING_OF_GENERATE[unit] = self, self.meet_once
            resume_watching([unit])
            with self._until_the_end:
                output = body(tensors)
                self.switch_off()
                if self._has_met or self.views:
                    output = copy_views_of(output, [*unit.params.on_modules(), *self.views])
                    output = unit.calls.prepare_backward_of(output)
            return output
        finally:
            pause_watching([unit])
            _running.pop(unit, None)
            MEETING_OF_GENERATE.pop(unit, None)
            resume_watching([unit])

    def meet_once(self, process_groups: list[dist.ProcessGroup]) -> None:
        """Call before an all-gather that stock torch would not issue."""
        if not self._has_met:
            meet_for(self.unit, _CALLER, self.module, process_groups)
            self._has_met = True
            self._until_the_end.enter_context(self.unit.calls.staying_unsharded())

    def switch_on(self) -> None:
        """Watch the unit's weights, to notice when generate() uses one as a tensor."""
        unit, infos = self.unit, self.unit.params.infos()
        if unit.params.are_dtensors:  # FSDP2's unsharded parameters are usable as they are
            shards = unit.params.sharded()
            to_watch = [shards[info.position] for info in infos]
        else:
            to_watch = [] if unit.unsharded.user_asked_for_them else unit.params.on_modules()
        self._watched.switch_on()  # generate() may hold one of FSDP1's earlier views
        self._watched = WatchedTensors(
            (tensor, _WeightObserver(self, info))
            for tensor, info in zip(to_watch, infos)
            if tensor is not None
        )
        self._watched.switch_on()

    def switch_off(self) -> None:
        self._watched.switch_off()


class _Generations(Watcher):
    """The ``Watcher`` that keeps FSDP's own operations from counting as a use of the weights."""

    def pause(self, units: Sequence[Unit]) -> None:
        if _running:
            for unit in units:
                if unit in _running:
                    _running[unit].switch_off()

    def resume(self, units: Sequence[Unit]) -> None:
        if _running:
            for unit in units:
                if unit in _running:
                    _running[unit].switch_on()


class _WeightObserver(Observer):
    """Runs an operation on a shard as a call in its unit, with the full weight instead."""

    runs_operations = True

    def __init__(
        self,
        generation: _Generation,
        info: ParamInfo | None,
        redo: Callable[[], Any] | None = None,
    ) -> None:
        """``info`` is None for a view of a full weight, whose operands may need casting too.

        ``redo`` computes from the full weight what was computed from its shard.
        """
        self._generation, self._info, self._redo = generation, info, redo

    def is_active(self) -> bool:
        return _running.get(self._generation.unit) is self._generation

    def run(self, operation: Operation) -> Any:
        unit = self._generation.unit
        if not self._needs_full_weight(operation):
            return operation.run()
        if operation.name in _DESCRIBE_THE_SHAPE and self._info is not None:
            shape = unit.params.weights[self._info.position].shape
            return operation.run_on(lambda _: torch.empty(shape, device="meta"))
        if (
            unit.params.are_dtensors
            and operation.name in _KEEP_THE_SHARD
            and len(operation.tensors) == 1
        ):
            result, redo = operation.run(), functools.partial(operation.run_on, self._full_weight)
            if result is not operation.tensors[0]:
                watch(result, _WeightObserver(self._generation, self._info, redo))
            return result
        ours = {
            key: observer
            for key, observer in operation.observers.items()
            if isinstance(observer, _WeightObserver)
        }
        others = [tensor for tensor in operation.tensors if id(tensor) not in ours]

        def body(prepared: list[Any]) -> Any:
            full_weights = {
                id(tensor): ours[id(tensor)]._full_weight(tensor)
                for tensor in operation.tensors
                if id(tensor) in ours
            }
            operands = {**dict(zip(map(id, others), prepared)), **full_weights}
            result = operation.run_on(lambda tensor: operands.get(id(tensor), tensor))
            return self._protect_views(result, list(full_weights.values()))

        module = self._generation.module if self._info is None else self._info.module
        return run_call(unit, unit.calls.run_unsharded, module, body, others, _CALLER)

    def _needs_full_weight(self, operation: Operation) -> bool:
        name, unit = operation.name, self._generation.unit
        if operation.written and id(operation.written[0]) in operation.observers:
            # An in-place edit can stay on the shard only if it is arithmetic, which means the same
            # there. Without use_orig_params, a flat parameter's view is not a shard.
            is_shard = (
                self._info is None or unit.params.weights[self._info.position].shard is not None
            )
            return name != "data=" and not (is_shard and operation.is_arithmetic)
        if name in ("type_as", "to") and id(operation.tensors[0]) not in operation.observers:
            return False  # the weight only supplies its device and dtype
        if name in _DESCRIBE_THE_SHAPE:
            return self._info is not None and not unit.params.are_dtensors  # a DTensor knows it
        if operation.is_attribute:
            return name in ("data", "T", "mT")
        has_other_shards = any(
            is_dtensor(tensor) and id(tensor) not in operation.observers
            for tensor in operation.tensors
        )
        return not (name in _NEED_NO_WEIGHTS or name.startswith("new_") or has_other_shards)

    def _full_weight(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._info is None:
            return tensor
        return self._redo() if self._redo else getattr(self._info.module, self._info.name)

    def _protect_views(self, result: Any, full_weights: list[torch.Tensor]) -> Any:
        """Clone or record the views of full weights in ``result``, as a reshard will free them."""
        generation = self._generation
        if torch.is_grad_enabled() and not generation.unit.params.are_dtensors:
            # The backward through a view may come before FSDP1 all-gathers again.
            return copy_views_of(result, full_weights)
        for view in tensors_in(result):
            if any(shares_memory(view, weight) for weight in full_weights):
                if not any(shares_memory(view, known) for known in generation.views):
                    generation.views.append(view)
                if not generation.unit.params.are_dtensors and not any(
                    view is weight for weight in full_weights
                ):
                    watch(view, _WeightObserver(generation, None))
        return result
