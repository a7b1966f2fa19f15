"""Record each FSDP1 unit as it is built. Initialises nothing."""

from __future__ import annotations

from typing import Any

from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp._common_utils import TrainingState
from torch.distributed.fsdp._flat_param import FlatParamHandle

from .._compile import keep_wrappers_out_of_graphs
from .._hierarchy import FSDP1_UNITS as UNITS
from .._patching import Function, Patcher
from .._torch_helpers import existing_instances


def install(patcher: Patcher) -> None:
    patcher.wrap(
        FSDP, "__init__", _recording, takes=["self", "module"], uses=["_fsdp_wrapped_module"]
    )
    patcher.wrap(FlatParamHandle, "__init__", _noting_parameters, takes=["self", "params"])
    patcher.wrap(FSDP, "_apply", _noting_conversion)
    patcher.on_revert(UNITS.clear)
    UNITS.add(*(unit for unit in existing_instances(FSDP) if "_state_dict_type" in vars(unit)))
    patcher.on_revert(UNITS.subscribe(lambda _: keep_wrappers_out_of_graphs()))


def _recording(original: Function) -> Function:
    def __init__(self: FSDP, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        UNITS.add(self)

    return __init__


def _noting_parameters(original: Function) -> Function:
    def __init__(self: Any, params: Any, *args: Any, **kwargs: Any) -> None:
        original(self, params, *args, **kwargs)
        for param in params:
            UNITS.originals[param] = None

    return __init__


def _noting_conversion(original: Function) -> Function:
    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        UNITS.changed()  # .to(), .double() and the like replace the flat parameter's storage
        if self._handle is not None and self.training_state is TrainingState.IDLE:
            # Or torch would hand the last step's gradient back to parameters that were zeroed.
            self._handle._reset_flat_param_grad_info_if_needed()
        return original(self, *args, **kwargs)

    return _apply
