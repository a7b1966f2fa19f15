"""Save and load what stock FSDP1 cannot: above all, a part whose weights an outer unit owns."""

from __future__ import annotations

import contextlib
import copy
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import (
    StateDictType,
    _fsdp_extensions,
    _optim_utils,
    _unshard_param_utils,
)
from torch.distributed.fsdp._common_utils import clean_tensor_name
from torch.utils.weak import WeakIdKeyDictionary

from ..core.entry import refresh
from ..core.registry import UNITS
from ..core.tensors import full_tensor, is_compiling, is_dtensor, is_sharded_tensor, shares_memory
from ..core.tracing import recorded
from ..core.units import ParamInfo
from ..patching.patcher import Function, Patcher, require, traced
from .summon import meet_to_summon, recover_owners_outside
from .unit import Fsdp1Unit, unit_of, units_in
from .unit_copy import SavedValueWatcher, follow_saved_value
from .weights import dtypes_on_record, handles_of, is_idle

if TYPE_CHECKING:
    from torch.distributed.checkpoint.state_dict import _StateDictInfo

Owned = list[tuple[Fsdp1Unit, list[ParamInfo]]]
"""Units outside a part, each with the weights of the part that it owns."""


class _Call(threading.local):
    running = False
    """Whether a state-dict call is in progress; only the outermost one looks for owners."""


_call = _Call()
_warned_modules = WeakIdKeyDictionary()


def install(patcher: Patcher) -> None:
    require(
        _unshard_param_utils,
        "_unshard_fsdp_state_params",
        takes=["module", "state", "writeback", "rank0_only", "offload_to_cpu", "with_grads"],
    )
    require(_fsdp_extensions, "_ext_chunk_tensor", takes=["tensor", "rank", "world_size"])
    require(_fsdp_extensions, "_ext_chunk_dtensor", takes=["tensor", "rank", "device_mesh"])
    # On nn.Module, not as hooks: hooks would end up in pickles, and cannot clean up after an error.
    patcher.wrap(nn.Module, "state_dict", _save_full_weights)
    patcher.wrap(nn.Module, "load_state_dict", _load_full_weights, takes=["self", "state_dict"])
    patcher.wrap(nn.Module, "apply", _apply_to_full_weights, takes=["self", "fn"])
    SavedValueWatcher().start(patcher, first=True)  # an edit that it writes back makes a unit stale
    patcher.on_revert(UNITS.subscribe(_inherit_original_dtypes, Fsdp1Unit))


def _save_full_weights(original: Function) -> Function:
    """A stock part's state dict lacks the weights of an enclosing unit, or holds flat shards."""

    @traced
    def state_dict(self: nn.Module, *args: Any, **kwargs: Any) -> object:
        if is_compiling() or _call.running or not UNITS:
            return original(self, *args, **kwargs)
        prefix = kwargs.get("prefix") or (args[1] if len(args) > 1 else "")
        with _outer_weights_unsharded(self, writeback=False) as owned:
            state = original(self, *args, **kwargs)
            for owner, infos in owned:
                _detach_from_owner(state, prefix, self, owner.fsdp, _keys(self, infos))
                _copy_remaining_views(state, owner.fsdp)
        _follow_the_values_of_copies(state, prefix, self, [owner for owner, _ in owned])
        return state

    return state_dict


def _load_full_weights(original: Function) -> Function:
    """On stock, loading a part's weights that an enclosing unit owns fails on keys or shapes."""

    @traced
    def load_state_dict(
        self: nn.Module, state_dict: Any, *args: object, **kwargs: object
    ) -> object:
        if is_compiling() or _call.running or not UNITS or not isinstance(state_dict, Mapping):
            return original(self, state_dict, *args, **kwargs)
        with _outer_weights_unsharded(self, writeback=True) as owned:
            if keys := [key for _, infos in owned for key in _keys(self, infos)]:
                if kwargs.get("assign") or (len(args) > 1 and args[1]):
                    raise ValueError(
                        f"assign=True cannot replace {keys[0]!r} of {type(self).__name__}, which "
                        "lives in an enclosing FSDP unit's flat parameter. Load without it."
                    )
                is_dict = isinstance(state_dict, dict)  # whose copy keeps the modules' versions
                state_dict = copy.copy(state_dict) if is_dict else dict(state_dict)
                state_dict.update(
                    {key: full_tensor(state_dict[key]) for key in keys if key in state_dict}
                )
            return original(self, state_dict, *args, **kwargs)

    return load_state_dict


def _apply_to_full_weights(original: Function) -> Function:
    """On stock, ``fn`` gets flat shards of an enclosing unit's weights, or short-lived views."""

    @traced
    def apply(self: nn.Module, fn: Function) -> nn.Module:
        if is_compiling() or _call.running or not UNITS:
            return original(self, fn)
        with _outer_weights_unsharded(self, writeback=True, warn=False):
            return original(self, fn)

    return apply


@contextlib.contextmanager
def _outer_weights_unsharded(
    part: nn.Module, writeback: bool, warn: bool = True
) -> Iterator[Owned]:
    """Summon the enclosing units that own weights of ``part``, and yield those summoned."""
    owned = _meet_to_summon_owners(part, warn)
    if units := [*units_in(part), *(owner for owner, _ in owned)]:
        is_local = any(
            unit.fsdp._state_dict_type is StateDictType.LOCAL_STATE_DICT for unit in units
        )
        if not is_local:
            refresh(units, "state_dict, load_state_dict or apply of {}")
    was_running, _call.running = _call.running, True
    try:
        with contextlib.ExitStack() as stack:
            for owner, _ in owned:
                stack.enter_context(recorded("all_gather_for_a_part", owner.path))
                stack.enter_context(owner.summoned(writeback))
            yield owned
    except BaseException:
        # Torch unshards in one state-dict hook and reshards in another, which an error skips.
        for unit in units_in(part):
            while unit.fsdp._unshard_params_ctx:
                unit.fsdp._unshard_params_ctx.popitem()[1].__exit__(None, None, None)
        raise
    finally:
        _call.running = was_running


def _meet_to_summon_owners(part: nn.Module, warn: bool) -> Owned:
    """Return the owners that can be unsharded without turning a local call into a collective."""
    owned = recover_owners_outside(part)
    if not owned or owned[0][0].is_saved_on_every_rank:
        return owned
    inner_handles = handles_of(units_in(part))
    if any(handle.uses_sharded_strategy and is_idle(handle) for handle in inner_handles):
        for owner, _ in owned:
            meet_to_summon(owner, f"Saving or loading {UNITS.path(part)}", "fsdp1_part_state")
        return owned
    for owner, infos in owned:
        if warn and owner.fsdp._handle.uses_sharded_strategy:
            _warn_of_shards(part, infos)
    return [
        (owner, infos) for owner, infos in owned if not owner.fsdp._handle.uses_sharded_strategy
    ]


def _keys(part: nn.Module, infos: list[ParamInfo]) -> list[str]:
    return list(_by_key(part, infos))


def _by_key(part: nn.Module, infos: list[ParamInfo]) -> dict[str, ParamInfo]:
    """Return those of ``infos`` that are in ``part``, by their keys in its state dict."""
    prefixes: dict[int, list[str]] = {}
    for path, module in part.named_modules(remove_duplicate=False):
        prefixes.setdefault(id(module), []).append(clean_tensor_name(f"{path}." if path else ""))
    return {
        prefix + info.name: info for info in infos for prefix in prefixes.get(id(info.module), ())
    }


def _follow_the_values_of_copies(
    state: dict[str, Any], prefix: str, part: nn.Module, outer: list[Fsdp1Unit]
) -> None:
    """Have edits of the cloned values in a deep copy's state dict reach its weights."""
    units = [unit for unit in (*units_in(part), *outer) if unit.is_a_copy]
    buffers = part.named_buffers() if units else ()
    buffer_keys = {id(buffer): prefix + clean_tensor_name(name) for name, buffer in buffers}
    for unit in units:
        fsdp: FSDP = unit.fsdp
        if unit.is_summoned_as_plain or fsdp._state_dict_type is StateDictType.LOCAL_STATE_DICT:
            continue  # those values are the model's own tensors
        top: nn.Module = part if unit in outer else fsdp
        sources: dict[str, Any] = {
            prefix + key: unit.weights[info.position]
            for key, info in _by_key(part, unit.param_infos()).items()
        }
        for buffer in (buffer for module in UNITS.plain(top) for buffer in module.buffers(False)):
            key = buffer_keys.get(id(buffer), "")
            if key in state and not shares_memory(state[key], buffer):
                sources[key] = buffer
        on_one_rank = getattr(fsdp._state_dict_config, "rank0_only", False) and fsdp.world_size > 1
        first_values: dict[int, torch.Tensor] = {}
        for key, source in sources.items():
            value = state.get(key)
            # A ShardedTensor refuses arithmetic anyway.
            if isinstance(value, torch.Tensor) and not is_sharded_tensor(value):
                is_full = not (on_one_rank or is_dtensor(value))
                first = first_values.setdefault(id(source), value)
                if is_full and first is not value:  # a tied weight's keys share their memory
                    state[key] = first
                    continue
                follow_saved_value(unit, key, value, source, is_full)


def _warn_of_shards(part: nn.Module, infos: list[ParamInfo]) -> None:
    new = [info for info in infos if info.module not in _warned_modules]
    if not new:
        return
    _warned_modules.update((info.module, None) for info in new)
    names = [f"{UNITS.path(info.module)}.{info.name}".partition(".")[2] for info in new]
    listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
    name = UNITS.path(part).partition(".")[2]
    warnings.warn(
        f"The state dict of this {type(part).__name__} does not hold the values of {listed}: an "
        "enclosing FSDP unit has sharded them. On every rank, call "
        f"torch_overrides.get_part_state_dict(model, {name!r}) or "
        f"set_part_state_dict(model, {name!r}, state) instead.",
        stacklevel=7,
    )


def _detach_from_owner(
    state: dict[str, Any], prefix: str, part: nn.Module, owner: FSDP, keys: list[str]
) -> None:
    """Replace views of the owner's unsharded flat parameter with values of the configured kind."""
    # DCP and Lightning set the state-dict type on the part's units alone.
    settings: Any = next(iter(FSDP.fsdp_modules(part)), owner)
    config = settings._state_dict_config
    is_full = settings._state_dict_type is StateDictType.FULL_STATE_DICT
    keys = [prefix + key for key in keys if prefix + key in state]
    dtypes = _original_dtypes(part, owner)
    buffer_keys = [key for key in dtypes if prefix + key in state]
    if is_full and config.rank0_only and owner.rank != 0:
        for key in (*keys, *(prefix + key for key in buffer_keys)):
            del state[key]
        return
    for key in keys:
        value = state[key].detach()
        if is_full or not owner._handle.uses_sharded_strategy:  # type: ignore[union-attr]
            state[key] = value.to("cpu" if config.offload_to_cpu else value.device, copy=True)
        else:
            chunk = _chunk(value, owner)
            state[key] = chunk.cpu() if config.offload_to_cpu else chunk
    for key in buffer_keys:
        value = state[prefix + key]
        dtype = dtypes[key] if owner.mixed_precision.buffer_dtype else value.dtype
        state[prefix + key] = value.to("cpu" if config.offload_to_cpu else value.device, dtype)


def _copy_remaining_views(state: dict[str, Any], owner: FSDP) -> None:
    """Clone the views that a state-dict hook moved to other keys, before the owner reshards."""
    unsharded_ptr = owner._handle.flat_param.untyped_storage().data_ptr()  # type: ignore[union-attr]
    for key, value in state.items():
        is_dense = type(value) in (torch.Tensor, nn.Parameter) and value.layout is torch.strided
        if is_dense and value.untyped_storage().data_ptr() == unsharded_ptr:
            state[key] = value.detach().clone()


def _chunk(value: torch.Tensor, owner: FSDP) -> torch.Tensor:
    if owner._device_mesh is not None:
        return _fsdp_extensions._ext_chunk_dtensor(
            value, owner.rank, owner._device_mesh, owner._fsdp_extension
        )
    return _fsdp_extensions._ext_chunk_tensor(
        value,
        owner.rank,
        owner.world_size,
        owner._device_handle.device_count(),
        owner.process_group,  # type: ignore[arg-type]
        owner._fsdp_extension,
    )


# The dtypes that buffers had before mixed precision cast them, which checkpoints restore


def _original_dtypes(part: nn.Module, owner: FSDP) -> dict[str, torch.dtype]:
    """Map the names of the part's buffers to the original dtypes that ``owner`` has recorded."""
    original = dtypes_on_record(owner)
    return {
        clean_tensor_name(name): original[id(buffer)]
        for name, buffer in part.named_buffers()
        if id(buffer) in original
    }


def _inherit_original_dtypes(unit: Fsdp1Unit) -> None:
    """Correct the buffer dtypes that a new unit has recorded.

    An inner unit that is initialised has cast its buffers, so the new unit saw the cast dtypes.
    """
    recorded = unit.fsdp._buffer_name_to_orig_dtype
    if not recorded:
        return
    original: dict[int, torch.dtype] = {}
    inner_units: list[FSDP] = FSDP.fsdp_modules(unit.fsdp)[1:]
    for inner in inner_units:  # the deepest, which was built first, comes last
        if inner._is_root is not None and (cast_to := inner.mixed_precision.buffer_dtype):
            cast = {id(buffer) for buffer in inner.buffers() if buffer.dtype == cast_to}
            original.update(item for item in dtypes_on_record(inner).items() if item[0] in cast)
    if not original:
        return
    for name, buffer in unit.fsdp.named_buffers():
        if id(buffer) in original and clean_tensor_name(name) in recorded:
            recorded[clean_tensor_name(name)] = original[id(buffer)]


# torch.distributed.checkpoint's get and set functions, on a part


def install_dcp(patcher: Patcher) -> None:
    dcp_state_dict = sys.modules["torch.distributed.checkpoint.state_dict"]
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
        model: nn.Module, state_dict: object, info: _StateDictInfo
    ) -> object:
        if not (info.full_state_dict and info.fsdp_modules):
            return original(model, state_dict, info)
        with _outer_weights_unsharded(model, writeback=True):
            return original(model, state_dict, info)

    return _load_model_state_dict


def _accept_a_part(original: Function) -> Function:
    """Older releases insist that one of the units is a root."""

    def _verify_state_dict(
        model_state_dict: object, optim_state_dict: object, info: _StateDictInfo
    ) -> None:
        first = unit_of(info.fsdp_modules[0]) if info.fsdp_modules else None
        with (
            first.acting_as_root()
            if first and not first.fsdp._is_root
            else contextlib.nullcontext()
        ):
            original(model_state_dict, optim_state_dict, info)

    return _verify_state_dict


# Sharded optimizer state for parameters that no unit manages


def install_optim_state(patcher: Patcher) -> None:
    patcher.wrap(
        _optim_utils,
        "_flatten_optim_state_dict",
        _all_gather_unmanaged_state,
        uses=["_OptimStateKey"],
        rebind_in="torch.",
    )


def _all_gather_unmanaged_state(original: Function) -> Function:
    """Stock torch hands the optimizer the state of an unmanaged parameter while still sharded."""

    def _flatten_optim_state_dict(*args: object, **kwargs: object) -> dict[str, Any]:
        flattened = original(*args, **kwargs)
        for key, state in flattened["state"].items():
            if not getattr(key, "is_fsdp_managed", True):
                for name in sorted(state):
                    if is_sharded_tensor(state[name]):
                        state[name] = full_tensor(state[name])
        return flattened

    return _flatten_optim_state_dict
