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
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.utils.weak import WeakIdKeyDictionary

from ..core.compile import is_compiling, traced
from ..core.passes import refresh
from ..core.registry import UNITS
from ..core.tensors import full_tensor, is_dtensor, is_sharded_tensor, shares_memory
from ..core.tracing import recorded
from ..core.units import ParamInfo, SavedValue
from ..patching.patcher import Function, Patcher, require
from .buffer_dtypes import inherit_original_dtypes, original_dtypes
from .full_params import meet_to_summon, summoned
from .handles import handles_of
from .unit import Fsdp1Unit, units_in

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
    patcher.on_revert(UNITS.subscribe(inherit_original_dtypes, Fsdp1Unit))


def _save_full_weights(original: Function) -> Function:
    """A stock part's state dict lacks the weights of an enclosing unit, or holds flat shards."""

    @traced
    def state_dict(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or _call.running or not UNITS:
            return original(self, *args, **kwargs)
        prefix = kwargs.get("prefix") or (args[1] if len(args) > 1 else "")
        with outer_weights_unsharded(self, writeback=False) as owned:
            state = original(self, *args, **kwargs)
            for owner, infos in owned:
                _detach_from_owner(state, prefix, self, owner.fsdp, _keys(self, infos))
                _copy_remaining_views(state, owner.fsdp)
        _announce_saved_values(state, prefix, self, [owner for owner, _ in owned])
        return state

    return state_dict


def _load_full_weights(original: Function) -> Function:
    """On stock, loading a part's weights that an enclosing unit owns fails on keys or shapes."""

    @traced
    def load_state_dict(self: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or _call.running or not UNITS or not isinstance(state_dict, Mapping):
            return original(self, state_dict, *args, **kwargs)
        with outer_weights_unsharded(self, writeback=True) as owned:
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
        with outer_weights_unsharded(self, writeback=True, warn=False):
            return original(self, fn)

    return apply


@contextlib.contextmanager
def outer_weights_unsharded(part: nn.Module, writeback: bool, warn: bool = True) -> Iterator[Owned]:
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
                stack.enter_context(summoned(owner, writeback))
            yield owned
    except BaseException:
        # Torch unshards in one state-dict hook and reshards in another, which an error skips.
        for unit in units_in(part):
            while unit.fsdp._unshard_params_ctx:
                unit.fsdp._unshard_params_ctx.popitem()[1].__exit__(None, None, None)
        raise
    finally:
        _call.running = was_running


def _is_idle(handle: FlatParamHandle) -> bool:
    return handle._training_state is HandleTrainingState.IDLE


def recover_owners_outside(part: nn.Module) -> Owned:
    """Recover the outside owners of the part's weights from a failed backward; return idle ones.

    The weights of an owner that is running or summoned are in place already.
    """
    owned = [
        (owner, infos)
        for owner, infos in UNITS.owners_outside(part)
        if isinstance(owner, Fsdp1Unit)
    ]
    for owner, _ in owned:
        owner.recover()
    return [(owner, infos) for owner, infos in owned if _is_idle(owner.fsdp._handle)]


def _meet_to_summon_owners(part: nn.Module, warn: bool) -> Owned:
    """Return the owners that can be unsharded without turning a local call into a collective."""
    owned = recover_owners_outside(part)
    if not owned or owned[0][0].is_saved_on_every_rank:
        return owned
    inner_handles = handles_of(units_in(part))
    if any(handle.uses_sharded_strategy and _is_idle(handle) for handle in inner_handles):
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


def _announce_saved_values(
    state: dict[str, Any], prefix: str, part: nn.Module, outer: list[Fsdp1Unit]
) -> None:
    """Pass each saved value that is a clone to the ``on_state_dict`` callback of its unit."""
    units = [unit for unit in (*units_in(part), *outer) if unit.on_state_dict]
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
                unit.on_state_dict(SavedValue(key, value, source, is_full))  # type: ignore[misc]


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
        stacklevel=6,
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
    dtypes = original_dtypes(part, owner)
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
