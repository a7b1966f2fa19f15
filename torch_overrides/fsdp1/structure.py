"""Record each FSDP1 unit as it is built. Initialises nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _unshard_param_utils
from torch.distributed.fsdp._common_utils import TrainingState, _set_fsdp_flattened
from torch.distributed.fsdp._flat_param import FlatParamHandle

from ..core.entry import not_watching
from ..core.meeting import number_unit
from ..core.registry import UNITS, gradient_hook_tables, record_originals
from ..patching.patcher import Function, Patcher
from . import collectives
from .inner_calls import Fsdp1Calls
from .summon import announce_summon
from .unit import UNIT, Fsdp1Unit, units_in
from .weights import handles_of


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
        announce_summon,
        takes=["module", "state", "writeback"],
        rebind_in="torch.",
    )
    collectives.install(patcher)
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

    def __init__(self: FSDP, module: nn.Module, *args: object, **kwargs: object) -> None:
        _mark_views_as_flattened(module)
        original(self, module, *args, **kwargs)
        if any(isinstance(inner, FSDP) for inner in UNITS.plain(self)[1:]):
            return  # some of it was sharded while the overrides were off, so it runs as on stock
        buffers = (buffer for ignored in self._ignored_modules for buffer in ignored.buffers())
        UNITS.ignored[self] = [*self._ignored_params, *buffers]
        UNITS.add(Fsdp1Unit(self, Fsdp1Calls))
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
        *args: object,
        **kwargs: object,
    ) -> None:
        record_originals(UNITS.plain(fully_sharded_module), params)
        self._overrides_hooks = list(map(gradient_hook_tables, params))  # type: ignore[attr-defined]
        original(self, params, fully_sharded_module, *args, **kwargs)

    return __init__


def _notice_conversion(original: Function) -> Function:
    """.to(), .double() and the like replace the shard, and stock torch goes on with the old one."""

    def _apply(self: FSDP, *args: object, **kwargs: object) -> object:
        UNITS.epoch += 1
        if self._handle is not None and self.training_state is TrainingState.IDLE:
            # Or torch would hand the last step's gradient back to parameters that were zeroed.
            self._handle._reset_flat_param_grad_info_if_needed()
        unit = self.__dict__.get(UNIT)
        # Torch assigns to each parameter's .data, even if nothing changes.
        with contextlib.nullcontext() if unit is None else not_watching(unit):
            return original(self, *args, **kwargs)

    return _apply
