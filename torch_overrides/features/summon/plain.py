"""Put whole weights on the modules for a while, and keep FSDP from acting on them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from ...core.module_hooks import FORWARD_TABLES, do_nothing, sharding_hooks
from ...core.passes import WATCHERS, Watcher, pause_watching, resume_watching
from ...core.registry import UNITS
from ...core.tensors import in_backward
from ...core.tracing import recorded
from ...core.unit import Unit
from ...core.unit.params import ParamInfo
from ...patching.patcher import temporarily


class PlainWeights:
    """The whole weights of one unit."""

    def __init__(self, unit: Unit, values: list[torch.Tensor]) -> None:
        self.unit = unit
        self.params: list[Any] = [
            nn.Parameter(value, weight.parameter.requires_grad)
            for value, weight in zip(values, unit.params.weights)
        ]
        """By position. After ``shown``, any that the user assigned in their place."""

    @classmethod
    def gather(cls, unit: Unit) -> PlainWeights:
        pause_watching([unit])  # which brings edits of a gathered copy to the shard
        resume_watching([unit])
        with recorded("all_gather", unit.path), torch.inference_mode(False), torch.no_grad():
            return cls(unit, unit.full_params.all_gather())

    def on_the_cpu(self) -> PlainWeights:
        return PlainWeights(self.unit, [param.detach().cpu() for param in self.params])

    @contextlib.contextmanager
    def shown(self, caller: str) -> Iterator[None]:
        unit = self.unit
        places = [
            place
            for place, shown in zip(unit.params.infos(), unit.params.on_modules())
            if shown is not None and unit.params.still_owns(place)
        ]
        with contextlib.ExitStack() as stack:
            stack.callback(resume_watching, [unit])
            pause_watching([unit])
            stack.enter_context(_switched_off(unit))
            for place in places:
                stack.enter_context(self._put(place))
            for place in {place.position: place for place in reversed(places)}.values():
                name = f"{UNITS.path(place.module)}.{place.name}"
                _refuse_gradients(self.params[place.position], name, caller)
            yield

    @contextlib.contextmanager
    def _put(self, place: ParamInfo) -> Iterator[None]:
        """FSDP1 keeps its views in the module's ``__dict__``, where they would hide a parameter."""
        name, param = place.name, self.params[place.position]
        attributes, registered = vars(place.module), place.module._parameters
        view, shard = attributes.pop(name, None), registered.get(name)
        registered[name] = param
        try:
            yield
        finally:
            if (now := registered.get(name)) is not param:
                self.params[place.position] = now
            if shard is None:
                registered.pop(name, None)
            else:
                registered[name] = shard
            if view is not None:
                attributes[name] = view


@contextlib.contextmanager
def shown_as_plain(weights: list[PlainWeights], caller: str) -> Iterator[None]:
    units = [each.unit for each in weights]
    stand_ins = {outer for unit in units for outer in unit.ancestors() if outer.nesting.is_stand_in}
    with contextlib.ExitStack() as stack:
        for each in weights:
            stack.enter_context(each.shown(caller))
        for stand_in in stand_ins:
            stack.enter_context(
                temporarily(stand_in.full_params, why="some of its units are", are_plain=True)
            )
        refusal = _RefuseBackward(caller)
        WATCHERS.insert(0, refusal)
        stack.callback(WATCHERS.remove, refusal)
        yield


@contextlib.contextmanager
def _switched_off(unit: Unit) -> Iterator[None]:
    hooks = [
        (table, key, table[key])
        for module in unit.modules
        for table, key in sharding_hooks(module, FORWARD_TABLES)
    ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(temporarily(unit.full_params, why="it is summoned", are_plain=True))
        stack.enter_context(temporarily(unit.unsharded, why="it is summoned", is_on_request=True))
        stack.enter_context(unit.full_params.bypassing_fsdp())
        for table, key, _ in hooks:
            table[key] = do_nothing  # in its place, since the user may add and remove others
        try:
            yield
        finally:
            for table, key, hook in hooks:
                if key in table:
                    table[key] = hook


def _refuse_gradients(param: nn.Parameter, name: str, caller: str) -> None:
    if param.is_floating_point() or param.is_complex():
        trainable = param.requires_grad  # a frozen parameter takes no hook, but may be unfrozen
        hook = functools.partial(_refuse, name, caller)
        param.requires_grad_(True).register_hook(torch.utils.hooks.unserializable_hook(hook))
        param.requires_grad_(trainable)


def _refuse(name: str, caller: str, *_: Any) -> NoReturn:
    raise RuntimeError(
        f"torch_overrides: a backward reached {name}, which {caller} has made a plain copy of. "
        "Its gradient would never reach the shards. Run the forward and its backward outside "
        "summon_full_params."
    )


class _RefuseBackward(Watcher):
    """The ``Watcher`` that stops the backward of a forward from before the summon."""

    def __init__(self, caller: str) -> None:
        self._caller = caller

    def pause(self, units: Sequence[Unit]) -> None:
        for unit in units if in_backward() else ():
            if unit.full_params.are_plain and not unit.nesting.is_stand_in:
                _refuse(unit.path, self._caller)
