"""Let ``generate()`` use its unit's weights, unasked.

It runs as on stock torch until it first reaches a weight that stock would show sharded: by calling
a module that holds one, or by using one as a tensor. Only then do the ranks meet, once, and the
unit stays gathered for the rest of the call.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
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
from .running import MEET_ONCE, Caller, meet_for, run_call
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
    patcher.on_revert(_unroute_generate)
    patcher.on_revert(UNITS.subscribe(_route_generate))


def _route_generate(unit: Unit) -> None:
    # On each module that defines it, so that unwrapped models and PEFT's layers reach it too.
    for module in (each for top in unit.modules for each in UNITS.plain(top)):
        is_routed = interceptor_at(module, "generate") is not None
        if defines(module, "generate") and not is_routed and _can_gather_for(unit, module):
            intercept(module, "generate", run_generate, unit.calls.unit_ref)


def _unroute_generate() -> None:
    tops = (top for unit in UNITS.all() for top in unit.modules)
    for module in (each for top in tops for each in UNITS.plain(top)):
        stop_intercepting(module, "generate", run_generate)


def _can_gather_for(unit: Unit, module: nn.Module) -> bool:
    return ACTIVATION.is_working(unit.calls.entry_override) and owns_weights_of(unit, module)


def run_generate(module: nn.Module, work: Body, tensors: list[Any]) -> Any:
    unit = UNITS.around(module)
    if unit is None or not UNITS.owners(module):
        return work(tensors)  # it has been cut out of the model
    if unit.unsharded.is_on_request:  # at most, its weights must be cast to fit the inner units'
        return run_call(
            unit, functools.partial(unit.calls.run_inner, module), module, work, tensors, None
        )
    if unit in _running or not is_between_passes(unit):
        return work(tensors)
    return _Generation(unit, module).run(work, tensors)


class _Generation:
    """One call of generate()."""

    def __init__(self, unit: Unit, module: nn.Module) -> None:
        self.unit, self.module = unit, module
        self._has_stepped_in = False
        self._until_the_end = contextlib.ExitStack()
        self._watched = WatchedTensors()
        self.views: list[torch.Tensor] = []
        """One view of each gathered weight that has been handed out."""

    def run(self, work: Body, tensors: list[Any]) -> Any:
        unit = self.unit
        try:
            pause_watching([unit], refresh_for="generate() in {}")
            _running[unit], MEET_ONCE[unit] = self, self.step_in
            resume_watching([unit])
            with self._until_the_end:
                output = work(tensors)
                self.switch_off()
                if self._has_stepped_in or self.views:
                    output = copy_views_of(output, [*unit.params.on_modules(), *self.views])
                    output = unit.calls.prepare_backward_of(output)
            return output
        finally:
            pause_watching([unit])
            _running.pop(unit, None)
            MEET_ONCE.pop(unit, None)
            resume_watching([unit])

    def step_in(self, groups: list[Any]) -> None:
        """Call before a gather that stock torch would not issue."""
        if not self._has_stepped_in:
            meet_for(self.unit, _CALLER, self.module, groups)
            self._has_stepped_in = True
            self._until_the_end.enter_context(self.unit.calls.staying_unsharded())

    def switch_on(self) -> None:
        unit, places = self.unit, self.unit.params.infos()
        if unit.params.are_dtensors:  # its copies compute as they are
            shards = unit.params.sharded()
            shown = [shards[place.position] for place in places]
        else:
            shown = [] if unit.unsharded.is_on_request else unit.params.on_modules()
        self._watched.switch_on()  # generate() may hold one of FSDP1's earlier views
        self._watched = WatchedTensors(
            (tensor, _Unreached(self, place))
            for tensor, place in zip(shown, places)
            if tensor is not None
        )
        self._watched.switch_on()

    def switch_off(self) -> None:
        self._watched.switch_off()


class _Generations(Watcher):
    """The ``Watcher`` that keeps FSDP's own work from counting as a use of the weights."""

    def pause(self, units: Sequence[Unit]) -> None:
        for unit in units if _running else ():
            if unit in _running:
                _running[unit].switch_off()

    def resume(self, units: Sequence[Unit]) -> None:
        for unit in units if _running else ():
            if unit in _running:
                _running[unit].switch_on()


class _Unreached(Observer):
    """Runs an operation on a shard as a call in its unit, with the whole weight in its place."""

    runs_operations = True

    def __init__(
        self,
        generation: _Generation,
        place: ParamInfo | None,
        redo: Callable[[], Any] | None = None,
    ) -> None:
        """``place`` is None for a view of a whole weight, whose operands may need casting too.

        ``redo`` computes from the whole weight what was computed from its shard.
        """
        self._generation, self._place, self._redo = generation, place, redo

    def is_active(self) -> bool:
        return _running.get(self._generation.unit) is self._generation

    def run(self, operation: Operation) -> Any:
        unit = self._generation.unit
        if not self._needs_the_whole(operation):
            return operation.run()
        if operation.name in _DESCRIBE_THE_SHAPE and self._place is not None:
            shape = unit.params.weights[self._place.position].shape
            return operation.run_on(lambda _: torch.empty(shape, device="meta"))
        if (
            unit.params.are_dtensors
            and operation.name in _KEEP_THE_SHARD
            and len(operation.tensors) == 1
        ):
            result, redo = operation.run(), functools.partial(operation.run_on, self._whole)
            if result is not operation.tensors[0]:
                watch(result, _Unreached(self._generation, self._place, redo))
            return result
        ours = {
            key: each for key, each in operation.observers.items() if isinstance(each, _Unreached)
        }
        others = [each for each in operation.tensors if id(each) not in ours]

        def work(prepared: list[Any]) -> Any:
            wholes = {
                id(each): ours[id(each)]._whole(each)
                for each in operation.tensors
                if id(each) in ours
            }
            operands = {**dict(zip(map(id, others), prepared)), **wholes}
            result = operation.run_on(lambda each: operands.get(id(each), each))
            return self._guard_views(result, list(wholes.values()))

        holder = self._generation.module if self._place is None else self._place.module
        return run_call(unit, unit.calls.run_unsharded, holder, work, others, _CALLER)

    def _needs_the_whole(self, operation: Operation) -> bool:
        name, unit = operation.name, self._generation.unit
        if operation.written and id(operation.written[0]) in operation.observers:
            # Only arithmetic means the same on a shard, and a flat parameter's view is none.
            is_shard = (
                self._place is None or unit.params.weights[self._place.position].shard is not None
            )
            return name != "data=" and not (is_shard and operation.is_arithmetic)
        if name in ("type_as", "to") and id(operation.tensors[0]) not in operation.observers:
            return False  # the weight only lends its device and dtype
        if name in _DESCRIBE_THE_SHAPE:
            return self._place is not None and not unit.params.are_dtensors  # a DTensor knows it
        if operation.is_attribute:
            return name in ("data", "T", "mT")
        has_other_shards = any(
            is_dtensor(each) and id(each) not in operation.observers for each in operation.tensors
        )
        return not (name in _NEED_NO_WEIGHTS or name.startswith("new_") or has_other_shards)

    def _whole(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._place is None:
            return tensor
        return self._redo() if self._redo else getattr(self._place.module, self._place.name)

    def _guard_views(self, result: Any, wholes: list[torch.Tensor]) -> Any:
        generation = self._generation
        if torch.is_grad_enabled() and not generation.unit.params.are_dtensors:
            return copy_views_of(result, wholes)  # its backward may come before FSDP1 gathers again
        for view in tensors_in(result):
            if any(shares_memory(view, each) for each in wholes):
                if not any(shares_memory(view, each) for each in generation.views):
                    generation.views.append(view)
                if not generation.unit.params.are_dtensors and not any(
                    view is each for each in wholes
                ):
                    watch(view, _Unreached(generation, None))
        return result
