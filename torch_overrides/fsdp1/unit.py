"""The ``Unit`` interface on a FullyShardedDataParallel instance."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils, _traversal_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState
from torch.utils.hooks import RemovableHandle

from ..core.meeting import meet_to_reduce
from ..core.registry import UNITS, RegisteredUnit
from ..core.tensors import (
    get_data,
    in_backward,
    is_alias_of,
    is_dtensor,
    on_device,
    set_data,
    shares_memory,
    split_off_tensors,
)
from ..core.tree import Tree
from ..core.units import DataParallel, ParamInfo
from ..patching.patcher import temporarily
from .handles import HOOK_STATE, handles_of, is_unsharded, needs_unshard
from .weights import sharded_weights

# Read through __dict__, because FSDP forwards unknown attributes to the module that it wraps.
UNIT = "_overrides_unit"


class Fsdp1Unit(RegisteredUnit):
    """structure.py completes this class with the operations that other files build on it."""

    has_dtensors = False
    tree: Tree[Fsdp1Unit]  # type: ignore[assignment]

    def __init__(self, fsdp: FSDP) -> None:
        super().__init__((fsdp,))
        self.fsdp: Any = fsdp
        """The FullyShardedDataParallel instance. It is untyped because torch declares ``_handle``
        and its like as optional, also where they cannot be None."""
        fsdp.__dict__[UNIT] = self
        self._subtree: tuple[int, list[Fsdp1Unit]] = (-1, [])
        self.weights = sharded_weights(self, self.fsdp._handle)
        self.was_named_root = False
        """Whether ``check_is_root()`` has returned True."""
        self.checked_at = self.listed_at = -1
        """The registry's epochs when the storage was last checked, and torch's lists updated."""
        self.has_been_entry = False
        self.interrupted: Literal["forward", "inner call"] | None = None
        """What raised and left the unit unsharded. Only a repeat of that reshards it."""
        self.stays_unsharded = False
        """Whether the unit skips resharding after forward, although it is not a root."""
        self.entry_dtypes: set[tuple[torch.dtype, ...]] = set()
        """Input dtypes of the direct calls that activation checkpointing may repeat."""
        self.entry_dtypes_after_backward: set[tuple[torch.dtype, ...]] = set()
        """Input dtypes kept after backward, for later reentrant recomputations."""
        self.backward_may_be_alone = False
        """Whether an inner call awaits a backward that one rank could run alone on stock torch."""
        self._gradient_hook: RemovableHandle | None = None
        self.has_hook_on_a_leaf = False
        """Whether the unit is frozen, and its post-backward hook is on an input that is a leaf."""
        self.is_saved_on_every_rank = False
        """Whether all ranks are known to be in the running state-dict call."""
        self.inner_call: nn.Module | None = None
        """The module that FSDP's forward is running in place of the wrapped one."""

    # Its place in the model

    @property
    def module(self) -> nn.Module:
        return self.fsdp._modules["_fsdp_wrapped_module"]

    def subtree(self) -> list[Fsdp1Unit]:
        if self._subtree[0] != UNITS.epoch:
            below = map(unit_of, _traversal_utils._get_fsdp_states(self.fsdp))
            self._subtree = (
                UNITS.epoch,
                [unit for unit in below if unit and self.takes_in(unit)],
            )
        return self._subtree[1]

    def forget_subtree(self) -> None:
        """Call after initialising, which changes the units that count as this one's subtree."""
        self._subtree, self.listed_at = (-1, []), -1

    def set_is_root(self, is_initialised: bool = True) -> None:
        self.fsdp._is_root = not self.is_nested if is_initialised else None

    def update_torchs_lists(self) -> None:
        """Torch lists the units below a root once, and modules may have been replaced since."""
        if self.listed_at != UNITS.epoch:
            units, self.listed_at = self.subtree(), UNITS.epoch
            self.fsdp._all_fsdp_states = [unit.fsdp for unit in units]
            self.fsdp._all_handles = handles_of(units)

    def takes_in(self, inner: Fsdp1Unit) -> bool:
        """Return whether ``inner``, a unit in this one's modules, counts as in its subtree.

        It does unless it was attached after this unit initialised.
        """
        members = self.tree.units
        return inner is self or self.fsdp._is_root is None or members is None or inner in members

    def acting_as_root(
        self, over: list[Fsdp1Unit] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Let torch's root-only code run on this unit, over these units (default: its subtree)."""
        subtree = self.subtree()
        units = subtree if over is None else over
        return temporarily(
            self.fsdp,
            why="torch does a root's duties only where it finds a root, for the units it lists",
            _is_root=True,
            _all_fsdp_states=[unit.fsdp for unit in units],
            _all_handles=handles_of(units),
        )

    def shared_settings(self) -> dict[str, Any]:
        names = _runtime_utils.HOMOGENEOUS_ATTR_NAMES
        return {name.lstrip("_"): getattr(self.fsdp, name) for name in names}

    # Its shards

    def param_infos(self) -> list[ParamInfo]:
        if self.fsdp._handle is None:
            return []
        flat_param = self.fsdp._handle.flat_param
        infos = [
            ParamInfo(info.module, info.param_name, position)
            for position, info in enumerate(flat_param._param_infos)
        ]
        positions = {(id(info.module), info.name): info.position for info in infos}
        tied_infos = [
            ParamInfo(
                tied.module, tied.param_name, positions[id(tied.prim_module), tied.prim_param_name]
            )
            for tied in flat_param._shared_param_infos
        ]
        return infos + tied_infos

    def sharded_params(self) -> list[torch.Tensor]:
        return [
            param
            for handle in handles_of([self])
            for param in handle.flat_param._params or [handle.flat_param]
        ]

    def data_parallel(self) -> list[DataParallel]:
        process_groups = (self.fsdp.process_group, self.fsdp.__dict__.get("_inter_node_pg"))
        return [DataParallel(tuple(filter(None, process_groups)), self.fsdp.compute_device)]

    def has_flat_shards(self) -> bool:
        return any(handle.uses_sharded_strategy for handle in handles_of([self]))

    def still_owns(self, info: ParamInfo) -> bool:
        module, name = info.module, info.name
        current = module.__dict__.get(name, module._parameters.get(name))
        if current is None or self.is_summoned() or is_dtensor(current):
            return True
        if isinstance(current, nn.Parameter):
            return hasattr(current, "_fsdp_flattened")
        is_resharded = torch._C._has_storage(current) and not current.untyped_storage().size()
        flat_param = self.fsdp._handle.flat_param
        unsharded = getattr(flat_param, "_full_param_padded", flat_param)
        return is_resharded or current._base is flat_param or shares_memory(current, unsharded)

    # Its forward and backward

    def is_idle(self) -> bool:
        return self.fsdp.training_state is TrainingState.IDLE

    def make_idle(self, free: bool = True) -> None:
        """Reset torch's training state and point the parameters at the shard. Never communicates.

        ``free`` says whether to free the unsharded flat parameter's memory as well.
        """
        self.fsdp.training_state = TrainingState.IDLE
        if (handle := self.fsdp._handle) is not None:
            handle._training_state = HandleTrainingState.IDLE
            free = free and handle.uses_sharded_strategy and not handle.needs_unshard()
            _runtime_utils._reshard(self.fsdp, handle, free)

    def is_summoned(self) -> bool:
        summoned = HandleTrainingState.SUMMON_FULL_PARAMS
        return self.fsdp.training_state is TrainingState.SUMMON_FULL_PARAMS or any(
            handle._training_state is summoned for handle in handles_of([self])
        )

    def is_in_forward(self) -> bool:
        handle = self.fsdp._handle  # None while inference runs inside a summon
        return handle is None or handle._training_state is HandleTrainingState.FORWARD

    @property
    def runs_inner_module(self) -> bool:
        """Whether the running forward is only that of a module inside the unit."""
        return self.inner_call is not None and self.inner_call is not self.module

    def prepare_as_root(
        self, args: Any, kwargs: Any, casts: bool, over: list[Fsdp1Unit] | None = None
    ) -> Any:
        """Wait for the optimizer's writes, cast buffers, and move and perhaps cast the inputs."""
        tensors, merge = split_off_tensors(args, kwargs)
        with self.acting_as_root(over):
            given = (tensors if casts else [],)
            prepared: Any = _runtime_utils._root_pre_forward(self.fsdp, self.fsdp, given, {})
        if not casts:
            prepared = on_device((tensors,), {}, self.fsdp.compute_device)
        return merge(prepared[0][0])

    def unshard_streams(self) -> tuple[torch.Stream, torch.Stream]:
        return self.fsdp._pre_unshard_stream, self.fsdp._unshard_stream

    def count_finished_forwards(self) -> int:
        return len(self.fsdp._exec_order_data.handles_post_forward_order)

    def forget_finished_forwards(self, keep: int) -> None:
        finished = self.fsdp._exec_order_data.handles_post_forward_order
        for handle in finished[keep:]:
            if (handle._post_forward_index or 0) >= keep:
                handle._post_forward_index = None
        del finished[keep:]

    def has_resharded_since(self, finished: int) -> bool:
        handles = self.fsdp._exec_order_data.handles_post_forward_order[finished:]
        return any(map(needs_unshard, handles))

    def has_weights_for_backward(self) -> bool:
        handle = self.fsdp._handle
        if not handle.uses_sharded_strategy:
            return not (handle._uses_param_mixed_precision or handle._offload_params)
        return is_unsharded(handle) and not handle._prefetched

    def prepare_backward(self) -> None:
        fsdp = self.fsdp
        _runtime_utils._pre_backward_hook(fsdp, fsdp, fsdp._handle, None)

    def join_on_gradient(self) -> None:
        """Have a backward reduce the weights' gradients, even if it comes past FSDP's hooks."""
        flat_param, reference = self.fsdp._handle.flat_param, weakref.ref(self)

        @torch.utils.hooks.unserializable_hook
        def join(_gradient: torch.Tensor) -> None:
            if (unit := reference()) is not None:
                unit._join_backward()

        if self._gradient_hook is None and flat_param.requires_grad:
            self._gradient_hook = flat_param.register_hook(join)

    def _join_backward(self) -> None:
        """Prepare the unit just before its gradient is accumulated, unless FSDP's hook has."""
        is_prepared = self.fsdp._handle._training_state is not HandleTrainingState.IDLE
        if (self.backward_may_be_alone or not is_prepared) and self.fsdp._sync_gradients:
            meet_to_reduce(self)
        if not is_prepared:
            self.fsdp._handle._ran_pre_backward_hook = False
            self.prepare_backward()

    def stop_joining(self) -> None:
        if self._gradient_hook is not None:
            self._gradient_hook.remove()
        self._gradient_hook, self.backward_may_be_alone = None, False

    def has_post_backward_hook(self) -> bool:
        handle = self.fsdp._handle
        return handle is not None and HOOK_STATE in handle.flat_param.__dict__

    def remove_post_backward_hook(self) -> None:
        flat_param, self.has_hook_on_a_leaf = self.fsdp._handle.flat_param, False
        if HOOK_STATE in flat_param.__dict__:
            flat_param.__dict__.pop(HOOK_STATE)[-1].remove()

    def cancel_backward(self) -> None:
        handle = self.fsdp._handle
        if handle is None or handle._training_state is HandleTrainingState.SUMMON_FULL_PARAMS:
            return
        self.remove_post_backward_hook()
        handle._needs_pre_backward_unshard = False
        if handle._skipped_use_sharded_views and handle._training_state is HandleTrainingState.IDLE:
            self.make_idle(free=False)

    def recover(self) -> None:
        """Make the tree's units idle if its backward raised, and so was never finalised."""
        tree = self.tree
        if not tree.in_backward or in_backward():
            return
        tree.failed_backward = next(iter(tree.in_backward)).path
        for unit in tree.in_backward:
            unit.make_idle()
            unit.cancel_backward()
            for flat_param in (handle.flat_param for handle in handles_of([unit])):
                flat_param.__dict__.pop("_saved_grad_shard", None)
                flat_param._post_backward_called = False  # type: ignore[attr-defined]
                for param in (flat_param, *unit.sharded_params()):
                    param.grad = None
        tree.in_backward = {}

    # Its unsharded parameters

    def filter_kept(self, units: list[Any]) -> list[Any]:
        # ``is_unsharded`` is inlined to save a call per unit, as this runs after every forward.
        return [
            unit
            for unit in units
            if (handle := unit.fsdp._handle) is not None
            and (unsharded := handle.flat_param.__dict__.get("_full_param_padded")) is not None
            and unsharded.untyped_storage().size() > 0
            and not unit.is_unsharded_by_user
        ]

    def needs_unshard(self) -> bool:
        return needs_unshard(self.fsdp._handle)

    def is_prefetched(self) -> bool:
        return self.fsdp._handle._prefetched

    def unsharded_params(self) -> list[torch.Tensor | None]:
        if (handle := self.fsdp._handle) is None:
            return []
        flat_param, shows_views = handle.flat_param, not handle._use_orig_params
        if not (shows_views or handle._skipped_use_sharded_views) or not is_unsharded(handle):
            return []
        views = flat_param._tensors or [
            info.module.__dict__.get(info.param_name) for info in flat_param._param_infos
        ]
        # The user may have put a tensor of their own in a view's place.
        unsharded = flat_param._full_param_padded
        return [
            view if isinstance(view, torch.Tensor) and is_alias_of(view, unsharded) else None
            for view in views
        ]

    def reshard(self) -> None:
        handle = self.fsdp._handle
        if handle and is_unsharded(handle) and self.fsdp.training_state is TrainingState.IDLE:
            shard = handle.flat_param._local_shard
            assigned = [
                (param, get_data(param))
                for param in self.sharded_params()
                if param.numel() and not shares_memory(param, shard)
            ]
            self.make_idle()
            for param, data in assigned:  # keep `p.data = new` for the next unshard to pick up
                set_data(param, data)


def units_in(module: nn.Module) -> list[Fsdp1Unit]:
    return [unit for unit in UNITS.within(module) if isinstance(unit, Fsdp1Unit)]


def unit_of(fsdp: object) -> Fsdp1Unit | None:
    """Return the ``Fsdp1Unit`` of a FullyShardedDataParallel instance.

    Return None if it was built while the overrides were off, and for a state of the composable
    FSDP1 that torch 2.5 and earlier have.
    """
    return fsdp.__dict__.get(UNIT)
