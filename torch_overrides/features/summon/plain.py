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
from ..kept import state_dicts


class PlainWeights:
    """The full weights of one unit, as plain parameters that FSDP does not know."""

    def __init__(self, unit: Unit, values: list[torch.Tensor]) -> None:
        self.unit = unit
        self.params: list[Any] = [
            nn.Parameter(value, weight.parameter.requires_grad)
            for value, weight in zip(values, unit.params.weights)
        ]
        """One for each of ``unit.params.weights``. After ``shown`` has ended, this holds whatever
        the user assigned instead, which is None for a weight that was removed."""

    @classmethod
    def all_gather(cls, unit: Unit) -> PlainWeights:
        state_dicts.write_back([unit])
        unit.unsharded.write_back()
        with recorded("all_gather", unit.path), torch.inference_mode(False), torch.no_grad():
            return cls(unit, unit.full_params.all_gather())

    def on_the_cpu(self) -> PlainWeights:
        return PlainWeights(self.unit, [param.detach().cpu() for param in self.params])

    @contextlib.contextmanager
    def shown(self, caller: str) -> Iterator[None]:
        """Put the plain parameters on their modules, with the unit and its watch switched off."""
        unit = self.unit
        infos = [
            info
            for info, shown in zip(unit.params.infos(), unit.params.on_modules())
            if shown is not None and unit.params.still_owns(info)
        ]
        with contextlib.ExitStack() as stack:
            stack.callback(resume_watching, [unit])
            pause_watching([unit])
            stack.enter_context(_switched_off(unit))
            for info in infos:
                stack.enter_context(self._put_on_module(info))
            # A tied weight has several names, and the error gives the first.
            first_infos = {info.position: info for info in reversed(infos)}
            for info in first_infos.values():
                name = f"{UNITS.path(info.module)}.{info.name}"
                _refuse_gradients(self.params[info.position], name, caller)
            yield

    @contextlib.contextmanager
    def _put_on_module(self, info: ParamInfo) -> Iterator[None]:
        """Register one plain parameter on its module, and afterwards restore what was there.

        FSDP1 keeps its views in the module's ``__dict__``, where they would hide a parameter.
        """
        name, param = info.name, self.params[info.position]
        attributes, registered = vars(info.module), info.module._parameters
        view, shard = attributes.pop(name, None), registered.get(name)
        registered[name] = param
        try:
            yield
        finally:
            if (now := registered.get(name)) is not param:
                self.params[info.position] = now
            if shard is None:
                registered.pop(name, None)
            else:
                registered[name] = shard
            if view is not None:
                attributes[name] = view


@contextlib.contextmanager
def shown_as_plain(weights: list[PlainWeights], caller: str) -> Iterator[None]:
    """Make the units of ``weights`` run as plain modules, and refuse a backward through them."""
    units = [unit_weights.unit for unit_weights in weights]
    stand_ins = {outer for unit in units for outer in unit.ancestors() if outer.nesting.is_stand_in}
    with contextlib.ExitStack() as stack:
        for unit_weights in weights:
            stack.enter_context(unit_weights.shown(caller))
        for stand_in in stand_ins:
            stack.enter_context(
                temporarily(
                    stand_in.full_params, why="some of its units are", are_summoned_as_plain=True
                )
            )
        refusal = _RefuseBackward(caller)
        WATCHERS.insert(0, refusal)
        stack.callback(WATCHERS.remove, refusal)
        yield


@contextlib.contextmanager
def _switched_off(unit: Unit) -> Iterator[None]:
    """Mark ``unit`` as summoned, and disable FSDP's forward hooks on its modules."""
    hooks = [
        (table, key, table[key])
        for module in unit.modules
        for table, key in sharding_hooks(module, FORWARD_TABLES)
    ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            temporarily(unit.full_params, why="it is summoned", are_summoned_as_plain=True)
        )
        stack.enter_context(
            temporarily(unit.unsharded, why="it is summoned", user_asked_for_them=True)
        )
        stack.enter_context(unit.full_params.bypassing_fsdp())
        for table, key, _ in hooks:
            table[key] = do_nothing  # replaced, not removed: the user may add and remove others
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


def _refuse(name: str, caller: str, *_: object) -> NoReturn:
    raise RuntimeError(
        f"torch_overrides: a backward reached {name}, which {caller} has made a plain copy of. "
        "Its gradient would never reach the shards. Run the forward and its backward outside "
        "summon_full_params."
    )


class _RefuseBackward(Watcher):
    """Raises if the backward of a forward from before the summon reaches a summoned unit."""

    def __init__(self, caller: str) -> None:
        self._caller = caller

    def pause(self, units: Sequence[Unit]) -> None:
        if not in_backward():
            return
        for unit in units:
            if unit.full_params.are_summoned_as_plain and not unit.nesting.is_stand_in:
                _refuse(unit.path, self._caller)
