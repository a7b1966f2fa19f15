"""Install the watch's hooks and wrappers. In compiled code, they do only what stock torch does."""

from __future__ import annotations

import types
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ...core.compile import is_compiling, is_tracing, traced
from ...core.passes import WATCHERS
from ...core.registry import UNITS
from ...core.tensors import get_data, set_data
from ...patching.patcher import Function, Patcher
from . import data_attribute, optimizers
from .operation import HOOK, OBSERVER, dispatch
from .passes import StaleWeights
from .unit_watch import WATCHES


def install(patcher: Patcher) -> None:
    takes = ["self", "param_group"]
    patcher.wrap(torch.optim.Optimizer, "add_param_group", _optimize_the_shards, takes=takes)
    patcher.wrap(nn.Module, "zero_grad", _clear_the_shards_too)
    patcher.wrap(nn.Parameter, "__new__", _accept_a_watched_tensor, takes=["cls", "data"])
    # FSDP1 assigns to each parameter's `.data` in each pass, so the setter stays torch's own.
    patcher.add(nn.Parameter, "data", property(_get_data, set_data))
    if hasattr(fsdp, "fully_shard"):
        from torch.distributed.tensor import DTensor

        patcher.add(DTensor, "data", property(_get_data, _set_dtensor_data))
        takes = ["relevant_args"]
        patcher.wrap(torch.overrides, "_get_overloaded_args", _find_instance_hooks, takes=takes)
    WATCHERS.append(StaleWeights(on_first_watch=lambda: _hook_into_steps(patcher)))
    patcher.on_revert(WATCHERS.pop)
    patcher.on_revert(_stop_watching)


def _hook_into_steps(patcher: Patcher) -> None:
    patcher.on_revert(register_optimizer_step_pre_hook(_before_step).remove)
    patcher.on_revert(register_optimizer_step_post_hook(_after_step).remove)


def _stop_watching() -> None:
    for unit in UNITS.all():
        if unit.unsharded.watch is not None:
            unit.unsharded.watch.pause()
            unit.unsharded.watch.end()
            unit.unsharded.watch = None
    WATCHES.clear()


@traced
def _get_data(self: torch.Tensor) -> torch.Tensor:
    if is_tracing():  # dynamo would mistake get_data for this very property
        return self.detach()
    alias = get_data(self)
    data_attribute.note_data_read(self, alias)
    return alias


@traced
def _set_dtensor_data(self: torch.Tensor, value: torch.Tensor) -> None:
    if is_tracing() or not data_attribute.assign_to_shard(self, value):
        set_data(self, value)


@traced
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not is_compiling():
        optimizers.before_step(optimizer)


@traced
def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not is_compiling():
        optimizers.after_step(optimizer)


def _find_instance_hooks(original: Function) -> Function:
    """On stock, torch's Python misses an instance's ``__torch_function__`` that its C++ finds."""

    @traced
    def _get_overloaded_args(relevant_args: Any, *args: Any, **kwargs: Any) -> list[Any]:
        if is_tracing():
            return original(relevant_args, *args, **kwargs)
        relevant_args = list(relevant_args)
        found = original(relevant_args, *args, **kwargs)
        if found:
            return found
        return [arg for arg in relevant_args if HOOK in getattr(arg, "__dict__", ())][:1]

    return _get_overloaded_args


def _optimize_the_shards(original: Function) -> Function:
    """On stock, an optimizer that is built after a forward never trains the root's weights."""

    @traced
    def add_param_group(self: torch.optim.Optimizer, param_group: Any) -> None:
        if not is_compiling() and WATCHES and isinstance(param_group, dict):
            optimizers.put_shards_in_param_group(self, param_group)
        original(self, param_group)

    return add_param_group


def _clear_the_shards_too(original: Function) -> Function:
    """On stock, ``zero_grad()`` after a forward leaves the gradients of a kept unit's shards."""

    @traced
    def zero_grad(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not is_compiling() and WATCHES:
            shards = optimizers.hidden_shards(self.parameters())
            original(types.SimpleNamespace(parameters=shards.__iter__), *args, **kwargs)

    return zero_grad


def _accept_a_watched_tensor(original: Function) -> Function:
    """On stock, ``nn.Parameter(watched)`` treats the watched class as a user's tensor subclass."""

    @traced
    def __new__(cls: type, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        if is_tracing() or OBSERVER not in getattr(data, "__dict__", ()):
            return original(cls, data, *args, **kwargs)

        # Observers recognise the operation by this function's name.
        def Parameter(plain: torch.Tensor) -> Any:
            return original(cls, plain, *args, **kwargs)

        return dispatch(Parameter, (), (data,), {})

    return __new__
