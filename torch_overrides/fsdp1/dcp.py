"""Let torch.distributed.checkpoint's get and set functions take a part of a model."""

from __future__ import annotations

import contextlib
from typing import Any

from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state_dict

from .._hierarchy import FSDP1_UNITS as UNITS
from .._patching import Function, Patcher
from .part_state import outer_weights_gathered
from .roles import acting_as_root


def install(patcher: Patcher) -> None:
    patcher.wrap(
        dcp_state_dict,
        "_load_model_state_dict",
        _seeing_outer_weights,
        takes=["model", "state_dict", "info"],
    )
    if "_is_root" in dcp_state_dict._verify_state_dict.__code__.co_names:
        patcher.wrap(
            dcp_state_dict,
            "_verify_state_dict",
            _without_a_root,
            takes=["model_state_dict", "optim_state_dict", "info"],
        )


def _seeing_outer_weights(original: Function) -> Function:
    # For a full state dict, DCP lists and broadcasts the weights before it loads them.
    def _load_model_state_dict(model: nn.Module, state_dict: Any, info: Any) -> Any:
        if not (info.full_state_dict and info.fsdp_modules):
            return original(model, state_dict, info)
        with outer_weights_gathered(model, writeback=True):
            return original(model, state_dict, info)

    return _load_model_state_dict


def _without_a_root(original: Function) -> Function:
    # Older releases insist that one of the units is a root.
    def _verify_state_dict(model_state_dict: Any, optim_state_dict: Any, info: Any) -> None:
        nested = [unit for unit in info.fsdp_modules[:1] if unit in UNITS and not unit._is_root]
        with acting_as_root(nested[0]) if nested else contextlib.nullcontext():
            original(model_state_dict, optim_state_dict, info)

    return _verify_state_dict
