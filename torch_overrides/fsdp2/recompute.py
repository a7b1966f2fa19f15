"""Prepare a unit for its second recomputation in one backward, as torch 2.13 does itself."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from .._patching import Patcher
from .structure import add_hook_to_units
from .units import cast_inputs, groups_of, is_in, state_of


def install(patcher: Patcher) -> None:
    if "is_unsharded" not in inspect.unwrap(FSDPState._pre_forward).__code__.co_names:
        add_hook_to_units(
            patcher, lambda unit: unit.register_forward_pre_hook(_prepare, with_kwargs=True)
        )


def _prepare(module: nn.Module, args: Any, kwargs: Any) -> Any:
    state = state_of(module)
    if not is_in(state, "PRE_BACKWARD"):
        return None
    for group in groups_of(state):
        group.unshard()
        group.wait_for_unshard()
    return cast_inputs(state, (args, kwargs))
