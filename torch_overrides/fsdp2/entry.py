"""End a forward that entered through an FSDP2 part as cleanly as a root's ends."""

from __future__ import annotations

import threading
from typing import Any

from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from .._hierarchy import FSDP2_UNITS as UNITS
from .._patching import Function, Patcher, require
from .._torch_helpers import expects_backward, in_backward, tensors_in
from . import backward, lazy_init, recompute
from .structure import add_forward_hook
from .units import (
    FINISHED_BEFORE,
    FOOTPRINT,
    Footprint,
    Group,
    State,
    finish_interrupted,
    groups_of,
    is_in,
    put_in,
    state_of,
    states_in,
    staying_gathered,
)


class _Forward(threading.local):
    groups: set[int] | None = None
    """The ids of the groups below the running entry unit, if that is a part."""


_forward = _Forward()


def install(patcher: Patcher) -> None:
    require(FSDPState, "_post_forward", takes=["self", "module", "input", "output"])
    lazy_init.install(patcher)
    backward.install(patcher)
    recompute.install(patcher)
    patcher.wrap(
        FSDPState, "_root_pre_forward", _entering, takes=["self", "module", "args", "kwargs"]
    )
    patcher.wrap(FSDPState, "_register_pre_backward_hook", _leaving, takes=["self", "output"])
    patcher.wrap(
        FSDPParamGroup,
        "_prefetch_unshard",
        _within_the_part,
        takes=["target_fsdp_param_group", "pass_type"],
    )
    add_forward_hook(patcher, lambda _: _complete_lone_member, grouped=True)


def _entering(original: Function) -> Function:
    def _root_pre_forward(self: State, module: nn.Module, args: Any, kwargs: Any) -> Any:
        inputs = original(self, module, args, kwargs)
        if self._state_ctx.iter_forward_root is self:
            _forward.groups = None
            self._state_ctx.__dict__[FINISHED_BEFORE] = len(self._comm_ctx.post_forward_order)
            if len(self._modules) > 1:
                # torch then adds no hook to the inputs, and reduces once for all such calls.
                for group in groups_of(self):
                    put_in(group, "FORWARD")
            if not self._is_root and not in_backward():
                footprint = self.__dict__[FOOTPRINT] = Footprint(states_in(*self._modules))
                _forward.groups = {id(group) for group in groups_of(*footprint.states)}
        return inputs

    return _root_pre_forward


def _leaving(original: Function) -> Function:
    # Not _post_forward: modules hold that as a hook from when they were wrapped.
    def _register_pre_backward_hook(self: State, output: Any) -> Any:
        if self._state_ctx.iter_forward_root is self:
            _forward.groups = None
            footprint = self.__dict__.pop(FOOTPRINT, None)
            if expects_backward(output):
                backward.expect(self)
            elif footprint is not None:
                footprint.erase()
        return original(self, output)

    return _register_pre_backward_hook


def _within_the_part(original: Function) -> Function:
    def _prefetch_unshard(target_fsdp_param_group: Group, pass_type: str) -> None:
        target = target_fsdp_param_group
        # A unit outside the part may never run, and its gathered weights would go stale.
        if (
            pass_type == "forward"
            and _forward.groups is not None
            and id(target) not in _forward.groups
        ):
            return
        if "all_gather_stream" in target.comm_ctx.__dict__:  # else it is not initialised yet
            original(target, pass_type)

    return _prefetch_unshard


def _complete_lone_member(module: nn.Module, args: Any, output: Any) -> Any:
    """End the pass of a grouped unit when one of its modules was called on its own."""
    state = state_of(module)
    if not is_in(state, "FORWARD") or in_backward():
        return None
    if state._is_root is None:  # its initialisation raised
        finish_interrupted(state)
    if state._state_ctx.iter_forward_root is not state or _is_chunked_loss(state, module, args):
        return None
    state._modules_to_run_forward.clear()
    with staying_gathered(state):  # as on stock, for a head that is called in chunks
        return state._post_forward(module, args, output)


def _is_chunked_loss(state: State, module: nn.Module, args: Any) -> bool:
    """Whether torch keeps this group open on purpose, until the enclosing unit's backward."""
    return (
        hasattr(state, "_force_complete_incomplete_states")
        and expects_backward(tensors_in(args))
        and any(backward.is_expected(state_of(unit)) for unit in UNITS.ancestors(module))
    )
