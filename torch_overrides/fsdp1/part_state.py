"""Save and load the weights of a part that an enclosing FSDP1 unit owns."""

from __future__ import annotations

import contextlib
import copy
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType, _fsdp_extensions, _unshard_param_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState, clean_tensor_name
from torch.utils.weak import WeakIdKeyDictionary

from .._compile import is_compiling
from .._hierarchy import FSDP1_UNITS as UNITS
from .._hierarchy import path_of, walk
from .._patching import Function, Patcher, require
from .._torch_helpers import full_tensor
from .backward import settle
from .buffer_dtypes import inherit_original_dtypes, original_dtypes
from .ownership import OuterWeight, outer_weights
from .roles import Unit, handles_of
from .storage import meet_ranks, must_gather, storage_is_current

Owned = list[tuple[Unit, list[OuterWeight]]]


class _Call(threading.local):
    running = False
    """Whether a state-dict call is in progress; only the outermost one looks for owners."""
    collective = False


_call = _Call()
_warned_holders: Any = WeakIdKeyDictionary()


def install(patcher: Patcher) -> None:
    require(
        _unshard_param_utils,
        "_unshard_fsdp_state_params",
        takes=["module", "state", "writeback", "rank0_only", "offload_to_cpu", "with_grads"],
    )
    require(_fsdp_extensions, "_ext_chunk_tensor", takes=["tensor", "rank", "world_size"])
    require(_fsdp_extensions, "_ext_chunk_dtensor", takes=["tensor", "rank", "device_mesh"])
    # On nn.Module, not as hooks: hooks would end up in pickles, and cannot clean up after an error.
    patcher.wrap(nn.Module, "state_dict", _saving_whole)
    patcher.wrap(nn.Module, "load_state_dict", _loading_whole, takes=["self", "state_dict"])
    patcher.wrap(nn.Module, "apply", _applying_to_whole, takes=["self", "fn"])
    patcher.on_revert(UNITS.subscribe(inherit_original_dtypes))


@contextlib.contextmanager
def known_to_be_collective() -> Iterator[None]:
    """Gather outer weights even for a part that holds no unit."""
    _call.collective = True
    try:
        yield
    finally:
        _call.collective = False


def _saving_whole(original: Function) -> Function:
    def state_dict(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or _call.running or not UNITS:
            return original(self, *args, **kwargs)
        prefix = kwargs.get("prefix") or (args[1] if len(args) > 1 else "")
        with outer_weights_gathered(self, writeback=False) as owned:
            state = original(self, *args, **kwargs)
            for owner, weights in owned:
                _detach_from_owner(state, prefix, self, owner, weights)
                _copy_remaining_views(state, owner)
        return state

    return state_dict


def _loading_whole(original: Function) -> Function:
    def load_state_dict(self: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or _call.running or not UNITS or not isinstance(state_dict, Mapping):
            return original(self, state_dict, *args, **kwargs)
        with outer_weights_gathered(self, writeback=True) as owned:
            if owned:
                if kwargs.get("assign") or (len(args) > 1 and args[1]):
                    raise ValueError(
                        f"assign=True cannot replace {owned[0][1][0].key!r} of "
                        f"{type(self).__name__}, which lives in an enclosing FSDP unit's flat "
                        "parameter. Load without it."
                    )
                state_dict = (
                    copy.copy(state_dict) if isinstance(state_dict, dict) else dict(state_dict)
                )
            for _, weights in owned:
                for weight in weights:
                    if weight.key in state_dict:
                        state_dict[weight.key] = full_tensor(state_dict[weight.key])
            return original(self, state_dict, *args, **kwargs)

    return load_state_dict


def _applying_to_whole(original: Function) -> Function:
    def apply(self: nn.Module, fn: Function) -> nn.Module:
        if is_compiling() or _call.running or not UNITS:
            return original(self, fn)
        with outer_weights_gathered(self, writeback=True, warn=False):
            return original(self, fn)

    return apply


@contextlib.contextmanager
def outer_weights_gathered(part: nn.Module, writeback: bool, warn: bool = True) -> Iterator[Owned]:
    is_sharded = UNITS.reaches(part)
    owned = _gatherable(part, warn) if is_sharded else []
    was_running, _call.running = _call.running, True
    try:
        with contextlib.ExitStack() as stack:
            for owner, _ in owned:
                # Its storage alone: a full initialisation would reach the part's siblings.
                if not storage_is_current(owner._handle):
                    owner._handle.init_flat_param_attributes()
                stack.enter_context(
                    _unshard_param_utils._unshard_fsdp_state_params(
                        owner,
                        owner,
                        writeback,
                        rank0_only=False,
                        offload_to_cpu=False,
                        with_grads=False,
                    )
                )
            yield owned
    except BaseException:
        # torch's hooks gather in one hook and release in another, which an error skips.
        units: list[Unit] = [unit for unit in walk(part) if unit in UNITS]
        for unit in units:
            while unit._unshard_params_ctx:
                unit._unshard_params_ctx.popitem()[1].__exit__(None, None, None)
        raise
    finally:
        _call.running = was_running


def _gatherable(part: nn.Module, warn: bool) -> Owned:
    """Return the owners that can be gathered without turning a local call into a collective."""
    found = outer_weights(part)
    for owner, _ in found:
        settle(owner)
    owned = [
        (owner, weights)
        for owner, weights in found
        if owner._handle._training_state
        is HandleTrainingState.IDLE  # else its weights are in place
    ]
    if not owned or _call.collective:
        return owned
    if _communicates(part):
        for owner, _ in owned:
            if must_gather(owner):
                meet_ranks(owner, f"Saving or loading {path_of(part)}", "fsdp1_part_state")
        return owned
    for owner, weights in owned:
        if warn and owner._handle.uses_sharded_strategy:
            _warn_of_shards(part, owner, weights)
    return [(owner, weights) for owner, weights in owned if not owner._handle.uses_sharded_strategy]


def _communicates(part: nn.Module) -> bool:
    return any(
        handle.uses_sharded_strategy and handle._training_state is HandleTrainingState.IDLE
        for handle in handles_of(FSDP.fsdp_modules(part))
    )


def _warn_of_shards(part: nn.Module, owner: Unit, weights: list[OuterWeight]) -> None:
    new = [weight for weight in weights if weight.holder not in _warned_holders]
    if not new:
        return
    for weight in new:
        _warned_holders[weight.holder] = None
    top = (owner, *UNITS.ancestors(owner))[-1]
    paths = {id(module): clean_tensor_name(f"{path}.") for path, module in top.named_modules()}
    names = [paths.get(id(weight.holder), "") + weight.name for weight in new]
    listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
    name = paths.get(id(part), "<name>").rstrip(".")
    warnings.warn(
        f"The state dict of this {type(part).__name__} does not hold the values of {listed}: an "
        "enclosing FSDP unit has sharded them. On every rank, call "
        f"torch_overrides.get_part_state_dict(model, {name!r}) or "
        f"set_part_state_dict(model, {name!r}, state) instead.",
        stacklevel=6,
    )


def _detach_from_owner(
    state: dict[str, Any], prefix: str, part: nn.Module, owner: Unit, weights: list[OuterWeight]
) -> None:
    """Replace views of the owner's gathered buffer with values of the configured kind."""
    # DCP and Lightning set the state-dict type on the part's units alone.
    settings: Unit = next(iter(FSDP.fsdp_modules(part)), owner)
    config = settings._state_dict_config
    is_full = settings._state_dict_type is StateDictType.FULL_STATE_DICT
    keys = [prefix + weight.key for weight in weights if prefix + weight.key in state]
    dtypes = original_dtypes(part, owner)
    buffer_keys = [key for key in dtypes if prefix + key in state]
    if is_full and config.rank0_only and owner.rank != 0:
        for key in (*keys, *(prefix + key for key in buffer_keys)):
            del state[key]
        return
    for key in keys:
        value = state[key].detach()
        if is_full or not owner._handle.uses_sharded_strategy:
            state[key] = value.to("cpu" if config.offload_to_cpu else value.device, copy=True)
        else:
            state[key] = (
                _chunk(value, owner).cpu() if config.offload_to_cpu else _chunk(value, owner)
            )
    for key in buffer_keys:
        value = state[prefix + key]
        dtype = dtypes[key] if owner.mixed_precision.buffer_dtype else value.dtype
        state[prefix + key] = value.to("cpu" if config.offload_to_cpu else value.device, dtype)


def _copy_remaining_views(state: dict[str, Any], owner: Unit) -> None:
    """Save from being freed the weights that a state-dict hook moved to other keys."""
    gathered = owner._handle.flat_param.untyped_storage().data_ptr()
    for key, value in state.items():
        is_dense = type(value) in (torch.Tensor, nn.Parameter) and value.layout is torch.strided
        if is_dense and value.untyped_storage().data_ptr() == gathered:
            state[key] = value.detach().clone()


def _chunk(value: torch.Tensor, owner: Unit) -> torch.Tensor:
    if owner._device_mesh is not None:
        return _fsdp_extensions._ext_chunk_dtensor(
            value, owner.rank, owner._device_mesh, owner._fsdp_extension
        )
    return _fsdp_extensions._ext_chunk_tensor(
        value,
        owner.rank,
        owner.world_size,
        owner._device_handle.device_count(),
        owner.process_group,
        owner._fsdp_extension,
    )
