"""Record each FSDP2 unit as it is built, and keep it usable after a failed forward."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.fsdp._fully_shard import _fsdp_init
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from .._compile import keep_wrappers_out_of_graphs
from .._hierarchy import FSDP2_UNITS as UNITS
from .._patching import Function, Patcher, require
from .._torch_helpers import existing_instances, in_backward
from .units import State, discard_failed_backward, finish_interrupted, state_of


def install(patcher: Patcher) -> None:
    require(FSDPState, "_root_pre_forward", uses=["iter_forward_root", "_state_ctx", "_comm_ctx"])
    patcher.wrap(FSDPState, "init", _recording, takes=["self", "modules", "device", "mp_policy"])
    patcher.wrap(
        _fsdp_init, "_get_managed_states", _noting_parameters, takes=["modules"], rebind_in="torch."
    )
    patcher.on_revert(UNITS.clear)
    for state in existing_instances(FSDPState):
        UNITS.add(*getattr(state, "_modules", ()))
    patcher.on_revert(UNITS.subscribe(lambda _: keep_wrappers_out_of_graphs()))
    add_hook_to_units(
        patcher,
        lambda unit: unit.register_forward_pre_hook(_Recovery(unit).before_forward, prepend=True),
    )
    add_forward_hook(patcher, lambda unit: _Recovery(unit).after_forward, grouped=False)


def add_hook_to_units(patcher: Patcher, register: Callable[[nn.Module], Any]) -> None:
    """Call ``register`` on every unit. It returns a handle to remove on revert, or None."""
    handles: weakref.WeakKeyDictionary[State, list[Any]] = weakref.WeakKeyDictionary()

    def attach(unit: nn.Module) -> None:
        if (handle := register(unit)) is not None:
            handles.setdefault(state_of(unit), []).append(handle)

    patcher.on_revert(lambda: [handle.remove() for each in handles.values() for handle in each])
    patcher.on_revert(UNITS.subscribe(attach))


def add_forward_hook(patcher: Patcher, make_hook: Function, grouped: bool) -> None:
    """Run a hook after torch's own forward hook, also when the forward raised."""

    def register(unit: nn.Module) -> Any:
        if (len(state_of(unit)._modules) > 1) != grouped:
            return None
        return unit.register_forward_hook(make_hook(unit), always_call=True)

    add_hook_to_units(patcher, register)


class _Recovery:
    def __init__(self, unit: nn.Module) -> None:
        self._state = state_of(unit)

    def before_forward(self, _module: nn.Module, _args: Any) -> None:
        if self._state._state_ctx.post_backward_final_callback_queued:
            discard_failed_backward(self._state)

    def after_forward(self, _module: nn.Module, _args: Any, _output: Any) -> None:
        state = self._state
        if state._training_state._name_ != "FORWARD":  # torch's own hook has run
            return
        # Checkpointing ends its recomputation early by raising, and torch expects that.
        if state._state_ctx.iter_forward_root in (state, None) and not in_backward():
            finish_interrupted(state)


def _recording(original: Function) -> Function:
    def init(self: State, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        UNITS.add(*self._modules)

    return init


def _noting_parameters(original: Function) -> Function:
    def _get_managed_states(modules: Any, *args: Any, **kwargs: Any) -> Any:
        params, buffers = original(modules, *args, **kwargs)
        for param in params:
            UNITS.originals[param] = None
        for param in (args[0] if args else kwargs.get("ignored_params")) or ():
            UNITS.ignored[param] = None
        return params, buffers

    return _get_managed_states
