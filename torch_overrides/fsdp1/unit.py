"""The ``Unit`` interface on a FullyShardedDataParallel instance."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import (
    FullStateDictConfig,
    StateDictType,
    _runtime_utils,
    _traversal_utils,
    _unshard_param_utils,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState
from torch.distributed.fsdp._unshard_param_utils import FLAT_PARAM
from torch.utils.hooks import RemovableHandle

from ..core.meeting import meet_to_reduce
from ..core.registry import UNITS, RegisteredUnit
from ..core.tensors import (
    get_data,
    in_backward,
    is_alias_of,
    is_dtensor,
    on_device,
    order_streams,
    set_data,
    shares_memory,
    split_off_tensors,
    version_of,
)
from ..core.units import Calls, DataParallel, LocalGradient, Memo, NotReduced, ParamInfo, Role, Tree
from ..patching.patcher import do_nothing, temporarily
from .unit_copy import Fsdp1Copy, write_back_saved_values
from .weights import (
    HOOK_STATE,
    dtypes_on_record,
    handles_of,
    is_unsharded,
    leaves_out_a_rank,
    needs_unshard,
    sharded_weights,
    storage_is_current,
)

# Read through __dict__, because FSDP forwards unknown attributes to the module that it wraps.
UNIT = "_overrides_unit"
_PASSED_ON = ("named_modules", "state_dict", "load_state_dict", "apply", "_apply")


class Reshards(enum.Enum):
    """When a unit that a forward has unsharded next reshards."""

    AS_USUAL = enum.auto()
    """At the end of that forward, if its place in the model and the user's settings say so."""
    LATER = enum.auto()
    """Not before the enclosing call, such as ``generate()``, has returned."""
    AFTER_A_FORWARD = enum.auto()
    """A forward has raised, and one rank may repeat it alone. Inner calls do not count, since that
    rank may be looking for the cause with them."""
    AFTER_ANY_CALL = enum.auto()
    """An inner call has raised, and one rank may repeat it alone."""


class Fsdp1Unit(RegisteredUnit):
    has_dtensors = False
    tree: Tree[Fsdp1Unit]  # type: ignore[assignment]

    def __init__(self, fsdp: FSDP, make_calls: Callable[[Fsdp1Unit], Calls]) -> None:
        super().__init__((fsdp,))
        self.fsdp: Any = fsdp
        """The FullyShardedDataParallel instance. It is untyped because torch declares ``_handle``
        and its like as optional, also where they cannot be None."""
        fsdp.__dict__[UNIT] = self
        self._subtree: tuple[int, list[Fsdp1Unit]] = (-1, [])
        self.weights = sharded_weights(self, self.fsdp._handle)
        self.is_nested = False
        """Whether another unit encloses it now. Unlike the role, this follows a dropped root."""
        self.was_named_root = False
        """Whether ``check_is_root()`` has returned True."""
        self.checked_at = self.listed_at = -1
        """The registry's epochs when the storage was last checked, and torch's lists updated."""
        self.has_been_entry = False
        self.reshards = Reshards.AS_USUAL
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
        self.calls = make_calls(self)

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

    def set_nested(self, is_nested: bool) -> None:
        self.is_nested = is_nested
        if is_nested and self.role is Role.ROOT:
            self.role = Role.PART

    def set_is_root(self, is_initialised: bool = True) -> None:
        """Set torch's ``_is_root`` from ``is_nested``, or to None if not ``is_initialised``."""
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

    def resharding_later(self, why: str) -> contextlib.AbstractContextManager[None]:
        return temporarily(self, why=why, reshards=Reshards.LATER)

    def prepare_as_root(
        self, args: Any, kwargs: Any, casts: bool, over: list[Fsdp1Unit] | None = None
    ) -> tuple[list[object], dict[str, object]]:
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

    def filter_kept(self, units: list[Fsdp1Unit]) -> list[Fsdp1Unit]:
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

    def announce_reshard(self) -> None:
        handle = self.fsdp._handle

        def free() -> None:
            del handle._free_unsharded_flat_param
            try:
                self.before_reshard()
            finally:
                handle._free_unsharded_flat_param()

        # On the instance, not the class, so that a unit that is not kept pays nothing.
        handle.__dict__["_free_unsharded_flat_param"] = free

    def count_shard_edits(self) -> list[object]:
        params, weights = self.fsdp._handle.flat_param._params, self.weights
        if params is None:
            return [weights[0].shard_edits._version] * len(weights)
        return [
            (weight.shard_edits._version, param.is_inference() or param._version)
            for weight, param in zip(weights, params)
        ]

    def count_shard_edits_between_passes(self) -> list[object]:
        flat_param = self.fsdp._handle.flat_param
        if flat_param._params is None:
            # A forward that edits its weights, as an embedding with max_norm does, counts here too.
            return [(version_of(flat_param), flat_param.untyped_storage())] * len(self.weights)
        # An assignment to ``.data`` shows in the storage, also where the shard is empty.
        return [param.untyped_storage() for param in flat_param._params]

    def count_edits(self) -> list[object]:
        flat_param = self.fsdp._handle.flat_param
        if flat_param._params is not None:  # the views share the flat parameter's counter
            return [version_of(flat_param)] * len(flat_param._params)
        counts: list[object] = []
        for name, module, _ in flat_param._param_infos:
            view = module.__dict__.get(name)
            if type(view) is not torch.Tensor or view.is_inference():
                counts.append(None)
            else:  # a view counts apart from the shard only after inference: see collectives.py
                counts.append((view._base is flat_param or view._version, view.untyped_storage()))
        return counts

    def write_back(self) -> None:
        write_back_saved_values([self])
        super().write_back()

    def after_writing_a_shard(self) -> None:
        compute = self.fsdp._device_handle.current_stream()
        order_streams(first=[compute], then=self.unshard_streams())

    # Its weights in full precision

    def summoned(
        self,
        writeback: bool,
        rank0_only: bool = False,
        offload_to_cpu: bool = False,
        with_grads: bool = False,
    ) -> contextlib.AbstractContextManager[None]:
        """Summon the unit's own weights without initialising it, which would affect inner units."""
        if not storage_is_current(self.fsdp._handle):
            self.fsdp._handle.init_flat_param_attributes()
        return _unshard_param_utils._unshard_fsdp_state_params(
            self.fsdp, self.fsdp, writeback, rank0_only, offload_to_cpu, with_grads
        )

    def all_gather(self) -> list[torch.Tensor]:
        if (handle := self.fsdp._handle) is None:
            return []
        if any(extension is not None for extension in handle.flat_param._param_extensions):
            raise NotImplementedError(
                f"torch_overrides cannot make plain weights of {self.path}, which combines "
                "FullyShardedDataParallel with tensor parallelism. Use FSDP.summon_full_params."
            )
        # Clones, because torch's views share one storage, which safetensors refuses.
        with self.summoned(writeback=False):
            infos = handle.flat_param._param_infos
            return [getattr(info.module, info.param_name).detach().clone() for info in infos]

    @contextlib.contextmanager
    def bypassing_fsdp(self) -> Iterator[None]:
        fsdp = self.fsdp
        inner, handle = fsdp._fsdp_wrapped_module, fsdp._handle
        with contextlib.ExitStack() as stack:
            stack.enter_context(_buffers_in_full_precision(fsdp))
            stack.enter_context(
                temporarily(
                    fsdp,
                    why="the wrapper must pass for the module inside, and add nothing to its names",
                    forward=inner.__call__,
                    _state_dict_type=StateDictType.FULL_STATE_DICT,
                    _state_dict_config=FullStateDictConfig(),
                    **{name: getattr(inner, name) for name in _PASSED_ON},
                )
            )
            if handle is not None:
                stack.enter_context(
                    temporarily(
                        handle,
                        why="neither torch's own summon nor another unit's prefetch may unshard it",
                        _training_state=HandleTrainingState.SUMMON_FULL_PARAMS,
                        _prefetched=handle._prefetched,
                        **dict.fromkeys(("pre_unshard", "unshard", "post_unshard"), do_nothing),
                    )
                )
            registered = fsdp.module._parameters
            if FLAT_PARAM in registered:
                stack.callback(registered.update, {FLAT_PARAM: registered.pop(FLAT_PARAM)})
            yield

    @contextlib.contextmanager
    def saving_on_every_rank(self, full_on_each: bool) -> Iterator[None]:
        config = self.fsdp._state_dict_config
        if full_on_each and getattr(config, "rank0_only", False):
            config = dataclasses.replace(config, rank0_only=False)
        with temporarily(
            self.fsdp, why="each rank checks the keys itself", _state_dict_config=config
        ):
            with temporarily(self, why="no rank is calling alone", is_saved_on_every_rank=True):
                yield

    def start_copy(self, memo: Memo) -> Fsdp1Copy:
        return Fsdp1Copy(self, memo)

    # Its gradients

    def local_gradients(self, positions: list[int]) -> Iterator[LocalGradient]:
        handle = self.fsdp._handle
        flat_param = handle.flat_param
        process_groups = (self.fsdp.process_group,) if handle.uses_sharded_strategy else None
        handle._reset_flat_param_grad_info_if_needed()
        flat_grad = flat_param.grad
        if flat_grad is not None and flat_grad.shape != flat_param.shape:
            raise NotReduced
        if not handle._use_orig_params and len(positions) == len(self.weights):
            yield LocalGradient(flat_param, flat_grad, process_groups)  # its padding is zero
            return
        for position in positions:
            info, gradient = flat_param._shard_param_infos[position], None
            if handle._use_orig_params:
                gradient = flat_param._params[position].grad
            elif flat_grad is not None and info.in_shard:
                gradient = flat_grad.narrow(0, info.offset_in_shard, info.numel_in_shard)
            yield LocalGradient(flat_param, gradient, process_groups)

    def may_have_gradients_elsewhere(self) -> bool:
        handle = self.fsdp._handle
        # A rank whose trainable local shards are all empty cannot tell whether there are gradients.
        return handle._use_orig_params and (
            handle.flat_param.grad is not None or leaves_out_a_rank(handle)
        )

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return self.fsdp.no_sync()


@contextlib.contextmanager
def _buffers_in_full_precision(fsdp: FSDP) -> Iterator[None]:
    low_precision = fsdp.mixed_precision.buffer_dtype
    original = dtypes_on_record(fsdp) if low_precision is not None else {}
    cast = [
        buffer
        for module in UNITS.plain(fsdp)
        for buffer in module._buffers.values()
        if buffer is not None and buffer.dtype == low_precision and id(buffer) in original
    ]
    for buffer in cast:
        set_data(buffer, buffer.to(original[id(buffer)]))
    try:
        yield
    finally:
        for buffer in cast:
            set_data(buffer, buffer.to(low_precision))


def units_in(module: nn.Module) -> list[Fsdp1Unit]:
    return [unit for unit in UNITS.within(module) if isinstance(unit, Fsdp1Unit)]


def unit_of(fsdp: object) -> Fsdp1Unit | None:
    """Return the ``Fsdp1Unit`` of a FullyShardedDataParallel instance.

    Return None if it was built while the overrides were off, and for a state of the composable
    FSDP1 that torch 2.5 and earlier have.
    """
    return fsdp.__dict__.get(UNIT)
