"""Let torch.distributed.checkpoint's get and set functions take a part of a model."""

from __future__ import annotations

import contextlib

from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state_dict

from ..patching.patcher import Function, Patcher
from .part_state import outer_weights_unsharded
from .unit import unit_of


def install(patcher: Patcher) -> None:
    patcher.wrap(
        dcp_state_dict,
        "_load_model_state_dict",
        _unshard_before_listing,
        takes=["model", "state_dict", "info"],
    )
    if "_is_root" in dcp_state_dict._verify_state_dict.__code__.co_names:
        patcher.wrap(
            dcp_state_dict,
            "_verify_state_dict",
            _accept_a_part,
            takes=["model_state_dict", "optim_state_dict", "info"],
        )


def _unshard_before_listing(original: Function) -> Function:
    """For a full state dict, DCP lists the weights before it loads them, and would find shards."""

    def _load_model_state_dict(
        model: nn.Module, state_dict: object, info: dcp_state_dict._StateDictInfo
    ) -> object:
        if not (info.full_state_dict and info.fsdp_modules):
            return original(model, state_dict, info)
        with outer_weights_unsharded(model, writeback=True):
            return original(model, state_dict, info)

    return _load_model_state_dict


def _accept_a_part(original: Function) -> Function:
    """Older releases insist that one of the units is a root."""

    def _verify_state_dict(
        model_state_dict: object, optim_state_dict: object, info: dcp_state_dict._StateDictInfo
    ) -> None:
        first = unit_of(info.fsdp_modules[0]) if info.fsdp_modules else None
        with (
            first.acting_as_root()
            if first and not first.fsdp._is_root
            else contextlib.nullcontext()
        ):
            original(model_state_dict, optim_state_dict, info)

    return _verify_state_dict
