"""Let ``generate()`` use its unit's weights, without the user having to register or summon.

It runs as on stock torch until it first reaches a weight that stock would show sharded: by calling
a module that holds one, or by reading one as an attribute. Only then do the ranks meet, once, and
the unit stays unsharded for the rest of the call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import nn

from ..core.casting import casting_where_refused
from ..core.entry import WATCHERS, Watcher, is_between_passes
from ..core.interception import intercept, interceptors_of
from ..core.registry import UNITS, defines, owns_weights_of
from ..core.tensors import copy_views_of
from ..core.tracing import log_once
from ..core.units import Body, Unit
from ..patching.activation import ACTIVATION
from ..patching.patcher import Patcher, temporarily
from .calls import (
    intercept_in_fsdp2_classes,
    is_plain_function,
    meet_for,
    prepare_for_call,
    run_call,
)

_LOW_PRECISION = (
    "generate() has read a sharded weight as an attribute, and got the whole one in the dtype of "
    "mixed precision. Where stock torch shows the shard's dtype, take that from parameters()."
)


def install(patcher: Patcher) -> None:
    patcher.on_revert(UNITS.subscribe(_intercept_generate))
    intercept_in_fsdp2_classes(patcher, "generate", _run_generate)


def _intercept_generate(unit: Unit) -> None:
    # On each module that defines it, so that unwrapped models and PEFT's layers are covered too.
    for module in (module for top in unit.modules for module in UNITS.plain(top)):
        if (
            defines(module, "generate")
            and (module not in UNITS or "generate" in vars(module))
            and "generate" not in interceptors_of(vars(module))
            and is_plain_function(module.generate)
            and ACTIVATION.is_active(unit.calls.entry_override)
            and owns_weights_of(unit, module)
        ):
            intercept(module, "generate", _run_generate)


def _run_generate(module: nn.Module, body: Body, tensors: list[object]) -> object:
    unit = UNITS.around(module)
    if unit is None or unit.is_summoned_as_plain or not owns_weights_of(unit, module):
        return body(tensors)
    if unit.calls.scope is not None or not is_between_passes(unit):
        return body(tensors)
    return _Generation(unit, module).run(body, tensors)


class _Generation(Watcher):
    """One call of generate(). It stands aside whenever FSDP itself uses the unit."""

    def __init__(self, unit: Unit, module: nn.Module) -> None:
        self._unit, self._module = unit, module
        self._caller = f"{UNITS.path(module)}.generate()"
        self._has_met = False
        self._until_the_end, self._until_paused = contextlib.ExitStack(), contextlib.ExitStack()
        self._read: dict[tuple[int, str], torch.Tensor] = {}
        """The whole weights that have been read as attributes."""

    def run(self, body: Body, tensors: list[object]) -> object:
        unit = self._unit
        prepare_for_call(unit)
        with self._until_the_end, temporarily(unit.calls, why="it meets once", scope=self):
            WATCHERS.append(self)
            try:
                self.resume([unit])
                with casting_where_refused(unit, self._module, tensors):
                    output = body(tensors)
            finally:
                WATCHERS.remove(self)
                self.pause([unit])
            if not (self._has_met or self._read):
                return output
            return copy_views_of(output, [*unit.params_on_modules(), *self._read.values()])

    def meet_once(self, process_groups: list[dist.ProcessGroup]) -> None:
        """Call before an all-gather that stock torch would not issue."""
        if not self._has_met:
            meet_for(self._unit, self._caller, "generate", process_groups)
            self._has_met = True
            self.pause([self._unit])  # initialising looks the weights up; a pass follows
            self._until_the_end.enter_context(self._unit.calls.staying_unsharded())

    def pause(self, units: Sequence[Unit]) -> None:
        if self._unit in units:
            self._until_paused.close()

    def resume(self, units: Sequence[Unit]) -> None:
        """Have each module of the unit unshard a weight when that is read as an attribute."""
        unit = self._unit
        if unit not in units or unit.is_unsharded_by_user:
            return
        with torch.enable_grad():  # generate() may turn gradients on or off at any time
            if unit.calls.can_run_as_on_stock():
                return
        self._until_paused.close()
        names: dict[int, tuple[nn.Module, set[str]]] = {}
        for info in filter(unit.still_owns, unit.param_infos()):
            names.setdefault(id(info.module), (info.module, set()))[1].add(info.name)
        for module, owned in names.values():
            self._until_paused.callback(
                _UnshardingParameters(module, owned, self._read_whole).remove
            )

    def _read_whole(self, module: nn.Module, name: str) -> torch.Tensor:
        def read(_: list[object]) -> torch.Tensor:
            weight = self._read[id(module), name] = getattr(module, name)
            if weight.dtype != self._unit.sharded_params()[0].dtype:
                log_once(_LOW_PRECISION)
            # A backward would reach what saved the weight before any hook that unshards it.
            return weight.clone() if torch.is_grad_enabled() else weight

        self.pause([self._unit])
        try:
            return run_call(self._unit, module, read, [], self._caller)
        finally:
            self.resume([self._unit])


class _UnshardingParameters(dict):
    """Takes the place of a module's ``_parameters``, where nn.Module looks up a weight's name.

    Iterating over it still yields the shards, as on stock torch.
    """

    def __init__(
        self, module: nn.Module, owned: set[str], read: Callable[[nn.Module, str], torch.Tensor]
    ) -> None:
        super().__init__(module._parameters)
        self._module, self._owned, self._read = module, owned, read
        self._replaced, attributes = module._parameters, vars(module)
        # Without use_orig_params, FSDP1 leaves views of freed memory as plain attributes.
        self._views = {name: attributes.pop(name) for name in owned if name in attributes}
        attributes["_parameters"] = self

    def __contains__(self, name: object) -> bool:
        return name in self._owned or super().__contains__(name)

    def __getitem__(self, name: str) -> object:
        return self._read(self._module, name) if name in self._owned else super().__getitem__(name)

    def get(self, name: str, default: object = None) -> object:
        """Return what the module holds, which is how a unit finds out whether that is whole."""
        return self._views.get(name, super().get(name, default))

    def remove(self) -> None:
        self._replaced.clear()
        self._replaced.update(self.items())
        vars(self._module).update(self._views, _parameters=self._replaced)
