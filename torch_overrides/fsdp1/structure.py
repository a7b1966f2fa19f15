"""Record each FSDP1 unit as it is built. Initialises nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _unshard_param_utils
from torch.distributed.fsdp._common_utils import TrainingState, _set_fsdp_flattened
from torch.distributed.fsdp._flat_param import FlatParamHandle

from ..core import originals
from ..core.meeting import number_unit
from ..core.passes import is_between_passes, not_watching, pause_watching, resume_watching
from ..core.registry import UNITS
from ..core.units import Memo
from ..patching.patcher import Function, Patcher, temporarily
from . import edit_counts, full_params, gradients, unshard
from .assignment import keeping_assignments
from .handles import handles_of
from .inner_calls import Fsdp1Calls
from .stand_in import Fsdp1StandIn
from .unit import UNIT, Fsdp1Unit, units_in
from .unit_copy import Fsdp1Copy


class _CompleteUnit(Fsdp1Unit):
    """A unit with the operations that other files of this folder build on unit.py."""

    announce_reshard = edit_counts.announce_reshard
    count_shard_edits = edit_counts.count_shard_edits
    count_shard_edits_between_passes = edit_counts.count_shard_edits_between_passes
    count_edits = edit_counts.count_edits
    all_gather = full_params.all_gather
    bypassing_fsdp = full_params.bypassing_fsdp
    saving_on_every_rank = full_params.saving_on_every_rank
    local_gradients = gradients.local_gradients
    may_have_gradients_elsewhere = gradients.may_have_gradients_elsewhere
    no_sync = gradients.no_sync

    def __init__(self, fsdp: FSDP) -> None:
        super().__init__(fsdp)
        self.calls = Fsdp1Calls(self)

    def start_copy(self, memo: Memo) -> Fsdp1Copy:
        return Fsdp1Copy(self, memo)

    def make_stand_in(self, model: nn.Module, top_units: list[Any]) -> Fsdp1StandIn:
        return Fsdp1StandIn(model, top_units)


def install(patcher: Patcher) -> None:
    patcher.wrap(
        FSDP, "__init__", _record_unit, takes=["self", "module"], uses=["_fsdp_wrapped_module"]
    )
    patcher.wrap(
        FlatParamHandle,
        "__init__",
        _record_originals,
        takes=["self", "params", "fully_sharded_module"],
    )
    patcher.wrap(FSDP, "_apply", _notice_conversion)
    patcher.wrap(
        _unshard_param_utils,
        "_unshard_fsdp_state_params",
        _announce_summon,
        takes=["module", "state", "writeback"],
        rebind_in="torch.",
    )
    unshard.install(patcher)
    patcher.on_revert(_forget_units)


def _forget_units() -> None:
    for unit in UNITS.all(Fsdp1Unit):
        UNITS.remove(unit)
        unit.stop_joining()
        for handle in handles_of([unit]):
            handle.__dict__.pop("_free_unsharded_flat_param", None)
        del unit.fsdp.__dict__[UNIT]


def _record_unit(original: Function) -> Function:
    """A stock unit cannot tell whether another encloses it, so it takes itself for the root."""

    def __init__(self: FSDP, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        _mark_views_as_flattened(module)
        original(self, module, *args, **kwargs)
        if any(isinstance(inner, FSDP) for inner in UNITS.plain(self)[1:]):
            return  # some of it was sharded while the overrides were off, so it runs as on stock
        buffers = (buffer for ignored in self._ignored_modules for buffer in ignored.buffers())
        UNITS.ignored[self] = [*self._ignored_params, *buffers]
        UNITS.add(_CompleteUnit(self))
        self.__dict__[UNIT].number = number_unit(self.module, self.process_group)

    return __init__


def _mark_views_as_flattened(module: nn.Module) -> None:
    """Keep a new unit around ``module`` from taking the inner units' weights for its own.

    From a forward to its backward, a SHARD_GRAD_OP unit registers views of its full weights as
    parameters. They lack the mark by which torch knows that a parameter has a unit already.
    """
    for handle in handles_of(units_in(module)):
        if handle._skipped_use_sharded_views:
            for view in handle.flat_param._tensors or ():
                if view is not None:
                    _set_fsdp_flattened(view)


def _record_originals(original: Function) -> Function:
    """A module outside the unit that is tied to one of ``params`` is silently left untied."""

    def __init__(
        self: FlatParamHandle,
        params: Sequence[torch.Tensor],
        fully_sharded_module: nn.Module,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        originals.record(UNITS.plain(fully_sharded_module), params)
        self._overrides_hooks = list(map(originals.gradient_hook_tables, params))  # type: ignore[attr-defined]
        original(self, params, fully_sharded_module, *args, **kwargs)

    return __init__


def _notice_conversion(original: Function) -> Function:
    """.to(), .double() and the like replace the shard, and stock torch goes on with the old one."""

    def _apply(self: FSDP, *args: Any, **kwargs: Any) -> Any:
        UNITS.epoch += 1
        if self._handle is not None and self.training_state is TrainingState.IDLE:
            # Or torch would hand the last step's gradient back to parameters that were zeroed.
            self._handle._reset_flat_param_grad_info_if_needed()
        unit = self.__dict__.get(UNIT)
        # Torch assigns to each parameter's .data, even if nothing changes.
        with contextlib.nullcontext() if unit is None else not_watching(unit):
            return original(self, *args, **kwargs)

    return _apply


def _announce_summon(original: Function) -> Function:
    """A stock summon or state dict reads a kept unit's parameters, even if the shard is newer."""

    @contextlib.contextmanager
    def _unshard_fsdp_state_params(
        module: nn.Module, state: FSDP, writeback: bool, *args: Any, **kwargs: Any
    ) -> Iterator[None]:
        unit: Fsdp1Unit | None = state.__dict__.get(UNIT)
        if unit is None or not unit.is_idle() or unit.is_unsharded_by_user:
            with original(module, state, writeback, *args, **kwargs):
                yield
            return
        with contextlib.ExitStack() as stack:
            if is_between_passes(unit):
                stack.callback(resume_watching, [unit])
            pause_watching([unit], refresh_for="a summon of {}")
            unit.before_reshard()  # torch itself writes back edits made in a summon
            stack.enter_context(temporarily(unit, why="it is summoned", is_unsharded_by_user=True))
            stack.enter_context(original(module, state, writeback, *args, **kwargs))
            if writeback:
                stack.enter_context(keeping_assignments(unit))
            yield

    return _unshard_fsdp_state_params
