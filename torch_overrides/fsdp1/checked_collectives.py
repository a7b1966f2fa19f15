"""Have FSDP1's all-gathers and reductions compare the ranks first."""

from __future__ import annotations

import sys
import traceback

from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState
from torch.distributed.fsdp._flat_param import FlatParamHandle

from ..core import rank_check
from ..core.registry import UNITS
from ..core.tensors import in_backward
from ..patching.patcher import Function, Patcher
from .unit import Fsdp1Unit, unit_of
from .unshard import BEFORE_UNSHARD


def install(patcher: Patcher) -> None:
    takes = ["state", "handle"]
    BEFORE_UNSHARD.append(_check_all_gather)
    patcher.on_revert(BEFORE_UNSHARD.clear)
    for name in ("_reduce_grad", "_reduce_grad_no_shard"):
        patcher.wrap(_runtime_utils, name, _check_reduction, takes=takes)


def _check_all_gather(state: FSDP, handle: FlatParamHandle | None) -> None:
    """Ranks that all-gather different units hang, or mix their weights if the sizes are equal."""
    if handle and handle.needs_unshard() and (unit := _owner(state, handle)):
        try:
            rank_check.compare(unit, f"gathering {{}} {_purpose(handle)}", [handle.process_group])
        except BaseException:
            # A summon and a prefetch set this state first, and only reset it on success.
            if unit.fsdp is not state or not unit.is_in_forward():
                handle._training_state = HandleTrainingState.IDLE
            raise


def _owner(state: FSDP, handle: FlatParamHandle) -> Fsdp1Unit | None:
    if state._handle is handle:
        return unit_of(state)
    wrappers = UNITS.parents(handle._fully_sharded_module)  # it is being prefetched
    return unit_of(wrappers[0].modules[0]) if wrappers else None


def _purpose(handle: FlatParamHandle) -> str:
    if handle._training_state is not HandleTrainingState.SUMMON_FULL_PARAMS:
        return "for a backward" if in_backward() else "for a forward"
    callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())}
    found = (name for name in ("load_state_dict", "state_dict", "apply") if name in callers)
    return f"for {next(found, 'summon_full_params')}"


def _check_reduction(original: Function) -> Function:
    """A rank that skips its backward leaves the others waiting here."""

    def reduce(state: FSDP, handle: FlatParamHandle) -> None:
        if unit := unit_of(state):
            rank_check.compare(
                unit, "reducing the gradients of {}", unit.data_parallel()[0].process_groups
            )
        original(state, handle)

    return reduce
