"""Let torch.distributed.checkpoint save and load an optimizer's state after a validation."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state_dict
from torch.optim import Optimizer

from ..core.passes import reshard_if_kept
from ..core.tensors import parameters_of
from ..core.units import weights_among
from ..patching.patcher import Function, Patcher


def install(patcher: Patcher) -> None:
    patcher.wrap(dcp_state_dict, "_verify_options", _reshard_first, takes=["model", "optims"])


def _reshard_first(original: Function) -> Function:
    """DCP names an optimizer's shards by finding them in the model, which a kept unit hides."""

    def _verify_options(
        model: nn.Module, optims: tuple[Optimizer, ...], *args: Any, **kwargs: Any
    ) -> Any:
        for unit in weights_among([param for optim in optims for param in parameters_of(optim)]):
            if unit.has_dtensors:
                reshard_if_kept(unit)
        return original(model, optims, *args, **kwargs)

    return _verify_options
