"""Record each FSDP2 unit as it is built, and keep it usable after a failed pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp._fully_shard import _fsdp_init
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.fsdp._fully_shard._fully_shard import FSDPModule

from ..core import originals
from ..core.meeting import number_unit
from ..core.passes import is_between_passes, pause_watching, resume_watching
from ..core.registry import UNITS
from ..core.tensors import local, shares_memory
from ..core.units import Memo, StandInModule, weight_of
from ..patching.patcher import Function, Patcher, require
from . import edit_counts, full_params, gradients
from .inner_calls import Fsdp2Calls
from .param_groups import UNIT, param_groups_of
from .stand_in import Fsdp2StandIn
from .unit import Fsdp2Unit
from .unit_copy import Fsdp2Copy


class _CompleteUnit(Fsdp2Unit):
    """A unit with the operations that other files of this folder build on unit.py."""

    announce_reshard = edit_counts.announce_reshard
    count_shard_edits = edit_counts.count_shard_edits
    count_edits = edit_counts.count_edits
    all_gather = full_params.all_gather
    bypassing_fsdp = full_params.bypassing_fsdp
    local_gradients = gradients.local_gradients
    has_unreduced_gradients = gradients.has_unreduced_gradients
    no_sync = gradients.no_sync

    def __init__(self, state: FSDPState) -> None:
        super().__init__(state)
        self.calls = Fsdp2Calls(self)

    def start_copy(self, memo: Memo) -> Fsdp2Copy:
        return Fsdp2Copy(self, memo)

    def make_stand_in(self, model: nn.Module, top_units: list[Any]) -> Fsdp2StandIn:
        return Fsdp2StandIn(model, self.state)


def install(patcher: Patcher) -> None:
    require(FSDPState, "_root_pre_forward", uses=["iter_forward_root", "_state_ctx", "_comm_ctx"])
    patcher.wrap(FSDPState, "init", _record_unit, takes=["self", "modules", "device", "mp_policy"])
    patcher.wrap(
        _fsdp_init, "_get_managed_states", _record_originals, takes=["modules"], rebind_in="torch."
    )
    patcher.wrap(FSDPParamGroup, "__init__", _record_weights, takes=["self", "params", "modules"])
    patcher.wrap(FSDPParam, "reset_sharded_param", _follow_the_shard, takes=["self"])
    patcher.wrap(FSDPModule, "unshard", _announce_unshard)
    patcher.add(FSDPModule, "__init_subclass__", classmethod(_announce_class))
    patcher.on_revert(_forget_units)


def _add_hooks(unit: Fsdp2Unit) -> None:
    for module in unit.modules:
        unit.hooks.append(module.register_forward_pre_hook(unit.before_forward, prepend=True))
    # The forward of a unit of several modules may be left unfinished on purpose.
    if len(unit.modules) == 1:
        unit.hooks.append(unit.module.register_forward_hook(unit.after_forward, always_call=True))


def _announce_class(cls: Any, **options: Any) -> None:
    super(FSDPModule, cls).__init_subclass__(**options)
    for listener in UNITS.fsdp2_class_listeners:
        listener(cls)


def _forget_units() -> None:
    for unit in UNITS.all(Fsdp2Unit):
        UNITS.remove(unit)
        for owner in (unit.state, *param_groups_of(unit.state)):
            owner.__dict__.pop(UNIT, None)
        edit_counts.stop_announcing_reshards(unit)
        for hook in (*unit.hooks, *unit.weight_hooks):
            hook.remove()


def _record_unit(original: Function) -> Function:
    """A stock unit cannot tell whether another encloses it, so it takes itself for the root."""

    def init(self: FSDPState, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        inside = (module for top in self._modules for module in UNITS.plain(top)[1:])
        if any(isinstance(module, FSDPModule) for module in inside):
            return  # some of it was sharded while the overrides were off, so it runs as on stock
        unit = _CompleteUnit(self)
        unit.is_stand_in = isinstance(unit.module, StandInModule)
        unit.is_being_built = True
        _add_hooks(unit)
        UNITS.add(unit)
        unit.is_being_built = False

    return init


def _record_weights(original: Function) -> Function:
    """A stock shard cannot tell which unit it belongs to."""

    def __init__(
        self: FSDPParamGroup, params: list[nn.Parameter], *args: Any, **kwargs: Any
    ) -> None:
        original(self, params, *args, **kwargs)
        if isinstance(unit := UNITS.of(self.modules[0]), Fsdp2Unit):
            unit.add_weights_of(self)
            for weight, param in zip(unit.weights[-len(params) :], params):
                weight.hooks_from_before_sharding = originals.gradient_hook_tables(param)
            process_group = getattr(self.mesh_info, "shard_process_group", None)
            if process_group is not None and not unit.number:
                unit.number = number_unit(unit.module, process_group)

    return __init__


def _follow_the_shard(original: Function) -> Function:
    """Keep track of a shard that is replaced, and keep the memory of one that is not.

    ``load_state_dict(assign=True)`` replaces the shard, so ``weight_of`` would not find it. And the
    first forward of torch 2.9 and older moves a short shard to new memory, although it is padded
    already. An edit through an earlier ``p.data`` would then reach the other ranks' shards only.
    """

    def reset_sharded_param(self: FSDPParam) -> None:
        shard: Any = self.sharded_param
        weight, local_shard, padded = weight_of(shard), local(shard), self._sharded_param_data
        original(self)
        was_moved = self.sharded_param is shard and local(shard) is not local_shard
        if was_moved and type(local_shard) is torch.Tensor and shares_memory(local_shard, padded):
            shard._local_tensor, self._sharded_param_data = local_shard, padded
        if weight is not None:
            weight.register()

    return reset_sharded_param


def _record_originals(original: Function) -> Function:
    """Stock torch keeps no record of which parameters it has replaced, or was told to ignore."""

    def _get_managed_states(modules: list[nn.Module], *args: Any, **kwargs: Any) -> Any:
        params, buffers = original(modules, *args, **kwargs)
        ignored = (args[0] if args else kwargs.get("ignored_params")) or ()
        originals.record(modules, params)
        if ignored := list(ignored):
            UNITS.ignored.update((module, ignored) for module in modules)
        return params, buffers

    return _get_managed_states


def _announce_unshard(original: Function) -> Function:
    """Stock torch's unshard() does nothing for a kept unit, even if its weights are stale."""

    def unshard(self: FSDPModule, *args: Any, **kwargs: Any) -> Any:
        if (unit := self._get_fsdp_state().__dict__.get(UNIT)) is None:
            return original(self, *args, **kwargs)
        was_between_passes = is_between_passes(unit)
        try:
            pause_watching([unit], refresh_for="unshard() of {}")
            unit.write_back()  # edits from now on are dropped, as on stock
            unit.is_unsharded_by_user = True
            unit.announce_reshard()
            unit.keep_buffers_writable()
            return original(self, *args, **kwargs)
        finally:
            if was_between_passes:
                resume_watching([unit])

    return unshard
