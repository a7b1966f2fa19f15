"""Record each FSDP2 unit as it is built, and let the module tree decide the root."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp._fully_shard import _fsdp_init
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.fsdp._fully_shard._fully_shard import FSDPModule

from ..core.entry import is_between_passes, pause_watching, refuse_to_adopt_kept, resume_watching
from ..core.meeting import number_unit
from ..core.registry import UNITS, gradient_hook_tables, record_originals
from ..core.tensors import local, shares_memory
from ..core.tracing import recording_adoption
from ..core.units import HiddenRootModule, Role, Tree, weight_of
from ..patching.patcher import Function, Patcher, require, temporarily
from .inner_calls import Fsdp2Calls
from .unit import Fsdp2Unit
from .weights import UNIT, param_groups_of, wait_for_reductions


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


def _announce_class(cls: Any, **options: object) -> None:
    super(FSDPModule, cls).__init_subclass__(**options)
    for listener in UNITS.fsdp2_class_listeners:
        listener(cls)


def _forget_units() -> None:
    for unit in UNITS.all(Fsdp2Unit):
        UNITS.remove(unit)
        for owner in (unit.state, *param_groups_of(unit.state)):
            owner.__dict__.pop(UNIT, None)
        unit.stop_announcing_reshards()
        for hook in (*unit.hooks, *unit.weight_hooks):
            hook.remove()


def _record_unit(original: Function) -> Function:
    """A stock unit cannot tell whether another encloses it, so it takes itself for the root."""

    def init(self: FSDPState, *args: object, **kwargs: object) -> None:
        original(self, *args, **kwargs)
        inside = (module for top in self._modules for module in UNITS.plain(top)[1:])
        if any(isinstance(module, FSDPModule) for module in inside):
            return  # some of it was sharded while the overrides were off, so it runs as on stock
        unit = Fsdp2Unit(self, Fsdp2Calls)
        unit.is_hidden_root = isinstance(unit.module, HiddenRootModule)
        unit.is_being_built = True
        _add_hooks(unit)
        UNITS.add(unit)
        unit.is_being_built = False

    return init


def _record_weights(original: Function) -> Function:
    """A stock shard cannot tell which unit it belongs to."""

    def __init__(
        self: FSDPParamGroup, params: list[nn.Parameter], *args: object, **kwargs: object
    ) -> None:
        original(self, params, *args, **kwargs)
        if isinstance(unit := UNITS.of(self.modules[0]), Fsdp2Unit):
            unit.add_weights_of(self)
            for weight, param in zip(unit.weights[-len(params) :], params):
                weight.hooks_from_before_sharding = gradient_hook_tables(param)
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
            weight.register(self.sharded_param)

    return reset_sharded_param


def _record_originals(original: Function) -> Function:
    """Stock torch keeps no record of which parameters it has replaced, or was told to ignore."""

    def _get_managed_states(modules: list[nn.Module], *args: Any, **kwargs: Any) -> object:
        params, buffers = original(modules, *args, **kwargs)
        ignored = (args[0] if args else kwargs.get("ignored_params")) or ()
        record_originals(modules, params)
        if ignored := list(ignored):
            UNITS.ignored.update((module, ignored) for module in modules)
        return params, buffers

    return _get_managed_states


def _announce_unshard(original: Function) -> Function:
    """Stock torch's unshard() does nothing for a kept unit, even if its weights are stale."""

    def unshard(self: FSDPModule, *args: object, **kwargs: object) -> object:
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


# Initialising in any order. See [Note: Adoption].


def install_adoption(patcher: Patcher) -> None:
    patcher.wrap(
        FSDPState,
        "_lazy_init",
        _initialise_by_structure,
        takes=["self"],
        uses=["_is_root", "_modules", "all_states", "post_forward_mesh_info", "_init_shared_state"],
    )
    patcher.wrap(FSDPModule, "_apply", _follow_conversion)
    for owner, name in (
        (FSDPState, "_reset_iter_state"),
        (FSDPState, "_validate_finalize_backward"),
        (FSDPModule, "set_manual_backward_finalization"),
    ):
        if hasattr(owner, name):
            patcher.wrap(owner, name, _allow_until_adopted)
    patcher.on_revert(UNITS.subscribe(_mark_children_nested, Fsdp2Unit))


def _initialise_by_structure(original: Function) -> Function:
    """Stock torch makes the first unit to run the root, and refuses any that encloses it."""

    def _lazy_init(self: FSDPState) -> None:
        if UNIT not in self.__dict__:
            original(self)
        elif self._is_root is None:
            units = self.__dict__[UNIT].subtree()
            try:
                pause_watching(units)  # initialising looks the weights up
                # It may also replace the shards, which outlive the caller's inference mode.
                with torch.inference_mode(False):
                    _initialise(self.__dict__[UNIT], original)
            finally:
                resume_watching(units)

    return _lazy_init


def _is_nested(unit: Fsdp2Unit) -> bool:
    return any(outer.can_adopt(unit) for outer in unit.ancestors())


def _initialise(outermost: Fsdp2Unit, stock_lazy_init: Function) -> None:
    """Initialise ``outermost`` and have it adopt the units below it."""
    units = [unit for unit in outermost.subtree() if outermost.can_adopt(unit)]
    before = [
        (unit, unit.state._is_root, unit.state._state_ctx, unit.state._comm_ctx) for unit in units
    ]
    refuse_to_adopt_kept(units)
    for unit in units:
        if unit.state._is_root is not None:
            with recording_adoption(unit, was_initialised=True):
                _prepare_for_adoption(unit)
    needs_parent = len(outermost.modules) > 1 and _is_nested(outermost)
    try:
        stock_lazy_init(_common_parent(outermost.state) if needs_parent else outermost.state)
    except BaseException:
        outermost.state._state_ctx.all_states.clear()
        for unit, is_root, state_ctx, comm_ctx in before:
            unit.state._is_root = is_root
            unit.state._state_ctx, unit.state._comm_ctx = state_ctx, comm_ctx
            for param_group in param_groups_of(unit.state):
                param_group.comm_ctx = comm_ctx
        raise
    _record_tree(outermost, units[1:])


def _record_tree(outermost: Fsdp2Unit, adopted_units: list[Fsdp2Unit]) -> None:
    Tree.adopting([outermost, *adopted_units])
    outermost.mark_initialised(Role.PART if _is_nested(outermost) else Role.ROOT)
    for unit in adopted_units:
        unit.mark_initialised(Role.ADOPTED)


def _prepare_for_adoption(unit: Fsdp2Unit) -> None:
    unit.recover()
    unit.close_forward()
    has_acted_as_root = unit.role is not Role.ADOPTED
    if has_acted_as_root:
        wait_for_reductions(unit.state)  # its streams are about to be dropped
    for param_group in param_groups_of(unit.state):
        if has_acted_as_root and getattr(unit.state, "_auto_reshard_after_forward", True):
            # Undo a root's default of staying unsharded between forward and backward.
            param_group.post_forward_mesh_info = param_group.fsdp_params[0].post_forward_mesh_info
        param_group._module_fqn = None
        param_group._post_forward_indices.clear()
    unit.state._is_root = None


def _common_parent(state: FSDPState) -> FSDPState:
    """Make a throwaway root above a unit of several modules, since torch's root must have one."""
    parent = type(state)()
    parent._modules = (nn.ModuleList(state._modules),)
    parent._device = state._device
    parent._state_ctx, parent._comm_ctx = state._state_ctx, state._comm_ctx
    return parent


def _mark_children_nested(unit: Fsdp2Unit) -> None:
    """Mark the roots directly below the new ``unit`` as nested, and not adopted yet."""
    for top in unit.modules:
        for _, module in UNITS.region(top):
            child = UNITS.of(module)
            if isinstance(child, Fsdp2Unit) and child.state._is_root and unit.can_adopt(child):
                child.mark_initialised(Role.PART)


def _allow_until_adopted(original: Function) -> Function:
    """Keep a root-only call working on a nested unit that has not been adopted.

    On stock torch such a unit is a root, because it ran first, so it may make the call.
    """

    def root_only_call(self: FSDPState | FSDPModule, *args: object, **kwargs: object) -> object:
        state = self if isinstance(self, FSDPState) else self._get_fsdp_state()
        unit = state.__dict__.get(UNIT)
        if unit is None or unit.role is not Role.PART:
            return original(self, *args, **kwargs)
        with temporarily(
            state, why="torch refuses this call unless it finds a root", _is_root=True
        ):
            return original(self, *args, **kwargs)

    return root_only_call


def _follow_conversion(original: Function) -> Function:
    """Stock torch allocates the all-gather buffers once, in the dtype of the first forward."""

    def _apply(self: FSDPModule, *args: object, **kwargs: object) -> object:
        result = original(self, *args, **kwargs)
        UNITS.epoch += 1
        for param_group in param_groups_of(self._get_fsdp_state()):
            drop_buffers_of_old_dtype(param_group)
        return result

    return _apply


def drop_buffers_of_old_dtype(param_group: FSDPParamGroup) -> None:
    converted = [
        param
        for param in param_group.fsdp_params
        if getattr(param, "orig_dtype", param.sharded_param.dtype) != param.sharded_param.dtype
    ]
    for param in converted:
        param.all_gather_outputs = []
        param.__dict__.pop("_unsharded_param", None)
    if converted:
        param_group._init_mp_dtypes()
