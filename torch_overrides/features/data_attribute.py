"""Count the edits that go through ``parameter.data``, which torch gives a fresh version counter."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp

from ..core.compile import is_tracing, traced
from ..core.tensors import get_data, in_fake_mode, set_data
from ..core.units import Unit, weight_behind, weight_of
from ..patching.patcher import Patcher


def install(patcher: Patcher) -> None:
    # FSDP1 assigns to each parameter's `.data` in each pass, so the setter stays torch's own.
    patcher.add(nn.Parameter, "data", property(_get_parameter_data, set_data))
    if hasattr(fsdp, "fully_shard"):
        from torch.distributed.tensor import DTensor

        patcher.add(DTensor, "data", property(_get_dtensor_data, _set_dtensor_data))


def follow_unsharded(unit: Unit) -> None:
    for weight in unit.weights:
        if (unsharded := weight.unsharded) is not None and weight_behind(unsharded) is None:
            weight.register_unsharded()


@traced
def _get_parameter_data(self: torch.Tensor) -> torch.Tensor:
    if is_tracing():  # dynamo would mistake get_data for this very property
        return self.detach()
    data = get_data(self)
    if self.__dict__.get("_params") is not None:
        return data  # a flat parameter that only FSDP1 sees, and reads at each all-gather
    if (weight := weight_of(self)) is not None:
        data = _counted_in(weight.shard_edits, data)
        if weight.data_aliases is not None:
            weight.data_aliases[id(data)] = data
    elif (weight := weight_behind(self)) is not None and weight.unit.tree.running_pass is None:
        data = _counted_in(weight.unsharded_edits, data)
    return data


def _counted_in(edits: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Return an alias of ``data`` that shares the version counter of ``edits``.

    The parameter's own counter would do, but autograd reads it, and ``.data`` is how programs edit
    a weight without autograd noticing.
    """
    if type(data) is not torch.Tensor or data.is_inference() or data.is_meta or in_fake_mode():
        return data
    with torch._C._DisableTorchDispatch():  # a dispatch mode need not see an alias being made
        alias = edits.detach()
    set_data(alias, data)
    return alias


@traced
def _get_dtensor_data(self: Any) -> torch.Tensor:
    if is_tracing():
        return self.detach()
    if (weight_of(self) or weight_behind(self)) is None:
        return get_data(self)
    with torch.inference_mode(self.is_inference()):  # or the alias could not take the counter
        alias = self.detach()  # this shares the shard's counter, which FSDP's forward never saves
        alias._local_tensor = self._local_tensor.detach()
    return alias


@traced
def _set_dtensor_data(self: torch.Tensor, value: torch.Tensor) -> None:
    weight: Any = None if is_tracing() else weight_of(self)
    if weight is None or not isinstance(value, torch.Tensor) or not weight.assign_shard(value):
        set_data(self, value)
