"""Let the module tree decide the root. See [Note: Adoption].

Stock torch makes a root of whichever unit initialises first, and the real root then fails its
assertion about ``_is_root``. Here a nested unit that initialises first is marked as no root, and
the real root adopts it later: both happen in ``_adopting_inner_units``.
"""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils, _traversal_utils, _unshard_param_utils
from torch.distributed.fsdp._common_utils import TrainingState
from torch.distributed.fsdp._flat_param import FlatParamHandle

from ..core.entry import refuse_to_adopt_kept
from ..core.registry import UNITS
from ..core.tensors import in_backward
from ..core.tracing import recording_adoption
from ..core.units import Role, Tree
from ..patching.activation import ACTIVATION
from ..patching.patcher import Function, Patcher, require
from .unit import UNIT, Fsdp1Unit, unit_of
from .weights import forget_order, handles_of, storage_is_current

Claim = Callable[[Fsdp1Unit], bool]
"""Tells whether an enclosing unit has taken over a root-only call from the units below it."""


def install(patcher: Patcher) -> None:
    require(
        _runtime_utils, "_get_buffers_and_dtypes_for_computation", takes=["state", "root_module"]
    )
    require(_runtime_utils, "_cast_buffers_to_dtype_and_device", takes=["buffers", "buffer_dtypes"])
    patcher.wrap(
        _runtime_utils,
        "_lazy_init",
        _initialise_by_structure,
        takes=["state", "root_module"],
        uses=["_is_root", "_all_fsdp_states", "_share_state_and_init_handle_attrs"],
        rebind_in="torch.",
    )
    require(
        _runtime_utils,
        "_share_state_and_init_handle_attrs",
        uses=["_exec_order_data", "_unshard_stream", "init_flat_param_attributes"],
    )
    patcher.wrap(
        _runtime_utils.FlatParamHandle,
        "init_flat_param_attributes",
        _keep_storage,
        uses=["_local_shard"],
    )
    if hasattr(_unshard_param_utils, "_get_fsdp_root_states_with_modules"):
        patcher.wrap(_unshard_param_utils, "_get_fsdp_root_states_with_modules", _summon_parts_too)
    _install_root_only_calls(patcher)
    patcher.on_revert(_hand_back)
    patcher.on_revert(UNITS.subscribe(_demote_children, Fsdp1Unit))


def _initialise_by_structure(original: Function) -> Function:
    """Stock torch initialises once, and never again after a failure or a change to the model."""

    def _lazy_init(state: FSDP, root_module: nn.Module) -> object:
        unit = state.__dict__.get(UNIT)
        if unit is None:
            return original(state, root_module)
        if state._is_root is not None and "_unshard_stream" in state.__dict__:
            # Within a pass, the entry unit has checked the whole subtree.
            if unit.tree.running_pass is None and not (unit.tree.in_backward and in_backward()):
                unit.recover()
                _catch_up(unit)
            return None
        unit.set_is_root(is_initialised=False)
        if state._exec_order_data.process_group is not None:
            _renew_exec_order(state)
        try:
            return original(state, root_module)
        except BaseException:
            _mark_uninitialised(unit)
            raise

    return _lazy_init


def share_one_tree(original: Function) -> Function:
    """Units that torch initialises together must see each other's passes."""

    def _share_state_and_init_handle_attrs(root_state: FSDP, root_module: nn.Module) -> None:
        units = list(filter(None, map(unit_of, root_state._all_fsdp_states)))
        top = unit_of(root_state)
        with contextlib.ExitStack() as stack:
            if top is not None and ACTIVATION.is_active("fsdp1_root"):
                stack.enter_context(_adopting_inner_units(top, units))
            for unit in units:
                unit.recover()  # only its former tree knows of a backward that failed
            original(root_state, root_module)
            Tree.adopting(units)

    return _share_state_and_init_handle_attrs


@contextlib.contextmanager
def _adopting_inner_units(top: Fsdp1Unit, units: list[Fsdp1Unit]) -> Iterator[None]:
    """Let ``top`` adopt ``units`` while torch shares its state with them.

    Torch asserts at that point that no inner unit has been initialised. This is not done in our
    wrapper of ``_lazy_init``, because other libraries hold a reference to the original function.
    """
    fsdp, handles = top.fsdp, handles_of(units)
    try:
        refuse_to_adopt_kept(units)
    except RuntimeError:
        top.set_is_root(is_initialised=False)
        raise
    # The execution order's init() appends to its handles, so a second call needs a new one.
    if len(fsdp._exec_order_data.all_handles) != len(handles):
        _renew_exec_order(fsdp)
        fsdp._exec_order_data.init(fsdp, fsdp, fsdp.process_group)
    forget_order(handles)
    for unit in units[1:]:
        with recording_adoption(unit, was_initialised=unit.fsdp._is_root is not None):
            unit.role, unit.is_nested = Role.ADOPTED, True
            unit.set_is_root()
    try:
        yield
    except BaseException:
        _mark_uninitialised(top)
        raise
    if top.role is Role.ADOPTED:  # it has initialised anew, without the unit that adopted it
        top.role = Role.PART
    top.set_nested(_is_nested(top))
    top.set_is_root()
    for unit in units:
        unit.checked_at = UNITS.epoch
        unit.forget_subtree()


def _keep_storage(original: Function) -> Function:
    """On adoption, stock torch would take a unit's unsharded parameters for its shard."""

    def init_flat_param_attributes(self: FlatParamHandle) -> None:
        if not storage_is_current(self):
            # The buffers outlive the call that first uses the unit, so they take their inference
            # mode from the parameter and not from that call.
            with torch.inference_mode(self.flat_param.is_inference()):
                original(self)
                if self._offload_params:  # the shard is now a pinned copy, which edits must reach
                    self._use_sharded_flat_param()

    return init_flat_param_attributes


def _summon_parts_too(original: Function) -> Function:
    """torch 2.2 summons only from roots, so it would silently skip a nested part."""

    def outermost_states_with_modules(module: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
        tops = UNITS.outermost(module)
        return (tops, tops) if tops else original(module)

    return outermost_states_with_modules


def _is_nested(unit: Fsdp1Unit) -> bool:
    return any(outer.takes_in(unit) for outer in unit.ancestors())


def _set_nested(unit: Fsdp1Unit, nested: bool) -> None:
    # Only on a change, because some libraries write _is_root by hand and expect it to stay.
    if unit.is_nested != nested:
        unit.set_nested(nested)
        unit.set_is_root(is_initialised=unit.fsdp._is_root is not None)


def _demote_children(unit: Fsdp1Unit) -> None:
    for child in filter(None, map(unit_of, UNITS.outermost(unit.module))):
        _set_nested(child, True)


def _catch_up(unit: Fsdp1Unit) -> None:
    """Follow changes to the model since ``unit`` was initialised."""
    _set_nested(unit, _is_nested(unit))
    fsdp = unit.fsdp
    if unit.checked_at == UNITS.epoch or fsdp.training_state is not TrainingState.IDLE:
        return
    unit.update_torchs_lists()
    for handle in handles_of(unit.subtree()):
        is_outdated = hasattr(handle.flat_param, "_local_shard") and not storage_is_current(handle)
        # A flat parameter that the user has moved to another device is renewed when it moves back.
        if is_outdated and (handle._offload_params or handle.flat_param.device == handle.device):
            handle.init_flat_param_attributes()
    if not any(outer.has_been_entry for outer in (unit, *unit.ancestors())):
        # Cast the buffers, as a first forward would. An earlier use has initialised the unit, and a
        # conversion since then may have undone that cast.
        with unit.acting_as_root():
            buffers, dtypes = _runtime_utils._get_buffers_and_dtypes_for_computation(fsdp, fsdp)
        _runtime_utils._cast_buffers_to_dtype_and_device(buffers, dtypes, fsdp.compute_device)
    unit.checked_at = UNITS.epoch


def _renew_exec_order(fsdp: FSDP) -> None:
    old = fsdp._exec_order_data
    fsdp._exec_order_data = type(old)(
        fsdp._debug_level, old._backward_prefetch_limit, old._forward_prefetch_limit
    )


def _mark_uninitialised(top: Fsdp1Unit) -> None:
    for unit in filter(None, map(unit_of, _traversal_utils._get_fsdp_states(top.fsdp))):
        unit.set_is_root(is_initialised=False)


def _hand_back() -> None:
    """On revert, reset initialised parts with no root, which stock torch would train wrongly."""
    for unit in UNITS.all(Fsdp1Unit):
        if unit.fsdp._is_root is False and not any(
            outer.fsdp._is_root for outer in unit.ancestors()
        ):
            unit.set_is_root(is_initialised=False)
            _renew_exec_order(unit.fsdp)
            forget_order(handles_of([unit]))


# Until an enclosing unit has run, a part may make the calls that torch reserves for a root


def _install_root_only_calls(patcher: Patcher) -> None:
    patcher.wrap(FSDP, "no_sync", _allow_no_sync, uses=["_is_root"])
    patcher.wrap(FSDP, "clip_grad_norm_", _allow_until(_has_run), uses=["_is_root", "_all_handles"])
    # PyTorch's own test expects the refusal once check_is_root() has named the root.
    patcher.wrap(
        FSDP,
        "register_comm_hook",
        _allow_until(lambda unit: _has_run(unit) or unit.was_named_root),
    )
    patcher.wrap(FSDP, "check_is_root", _remember_the_answer)
    patcher.wrap(FSDP, "fsdp_modules", _list_a_parts_roots, takes=["module", "root_only"])


def _has_run(unit: Fsdp1Unit) -> bool:
    return unit.has_been_entry


def _is_claimed(unit: Fsdp1Unit, claims: Claim) -> bool:
    # The hidden root behind make_root claims nothing: its units were roots that made these calls.
    return any(claims(outer) and not outer.is_hidden_root for outer in unit.ancestors())


def _acting_as_root_unless_claimed(
    fsdp: FSDP, claims: Claim
) -> contextlib.AbstractContextManager[None]:
    if (unit := unit_of(fsdp)) is None:
        return contextlib.nullcontext()
    _runtime_utils._lazy_init(fsdp, fsdp)
    if not fsdp._is_root and _is_claimed(unit, claims):
        _let_go_of_dropped_ancestors(unit)
        _runtime_utils._lazy_init(fsdp, fsdp)
        if _is_claimed(unit, claims):
            return contextlib.nullcontext()  # torch raises its usual error
    return unit.acting_as_root()


def _let_go_of_dropped_ancestors(unit: Fsdp1Unit) -> None:
    """Collect any enclosing unit that the user has dropped, so that ranks agree that it is gone.

    Such a unit lives on in reference cycles, and through the ``UnitRef`` that its modules hold.
    """
    refs = [(outer.unit_ref, weakref.ref(outer)) for outer in unit.ancestors()]
    for unit_ref, _ in refs:
        unit_ref.unit = None
    gc.collect()
    for unit_ref, weak_unit in refs:
        unit_ref.unit = weak_unit()


def _allow_until(claims: Claim) -> Callable[[Function], Function]:
    """On stock torch, a part that is used first is a root, and so may make a root-only call.

    Here it is no root, but may still make the call until an enclosing unit ``claims`` it.
    """

    def make_wrapper(original: Function) -> Function:
        def root_only_call(self: FSDP, *args: object, **kwargs: object) -> object:
            with _acting_as_root_unless_claimed(self, claims):
                return original(self, *args, **kwargs)

        return root_only_call

    return make_wrapper


def _allow_no_sync(original: Function) -> Function:
    """Torch refuses ``no_sync`` on a part. Let the part act as a root just to enter the context."""

    @contextlib.contextmanager
    def no_sync(self: FSDP) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with _acting_as_root_unless_claimed(self, _has_run):
                stack.enter_context(original(self))
            yield

    return no_sync


def _list_a_parts_roots(original: Function) -> Function:
    """On stock, this call makes roots of a part's outermost units, and programs clip over them."""

    def fsdp_modules(module: nn.Module, root_only: bool = False) -> list[FSDP]:
        roots = original(module, root_only)
        tops = map(unit_of, UNITS.outermost(module) if root_only else ())
        unclaimed = [unit.fsdp for unit in tops if unit and not _is_claimed(unit, _has_run)]
        listed = set(map(id, (*roots, *unclaimed)))
        return [fsdp for fsdp in original(module) if id(fsdp) in listed] if unclaimed else roots

    return fsdp_modules


def _remember_the_answer(original: Function) -> Function:
    """On stock, this call makes a root, after which its inner units refuse a communication hook."""

    def check_is_root(self: FSDP) -> bool:
        is_root, unit = original(self), unit_of(self)
        if unit is not None:
            unit.was_named_root |= is_root and not unit.is_nested
        return is_root

    return check_is_root
