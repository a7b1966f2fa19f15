"""An FSDP2 unit's weights in full precision, for summons, checkpoints and deep copies."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch._subclasses.fake_tensor import is_fake

from ...core.module_hooks import do_nothing
from ...core.registry import UNITS
from ...core.tensors import full_tensor, local
from ...core.unit.full_params import FullParams, Memo, UnitCopy
from ...patching.patcher import temporarily
from ..deepcopy import Fsdp2Copy
from ..param_groups import RESHARDING_METHODS, param_groups_of
from ..weights import Fsdp2Weight

if TYPE_CHECKING:
    from . import Fsdp2Unit


class Fsdp2FullParams(FullParams):
    def __init__(self, unit: Fsdp2Unit) -> None:
        super().__init__()
        self._unit, self._state = unit, unit.state

    def saving_on_every_rank(self, full_on_each: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()  # its state dict never communicates

    def all_gather(self) -> list[torch.Tensor]:
        return list(map(_all_gather, self._unit.params.weights))

    @contextlib.contextmanager
    def bypassing_fsdp(self) -> Iterator[None]:
        why = "each of these would put FSDP's own parameters back on the modules"
        no_ops = dict.fromkeys(("unshard", "wait_for_unshard", *RESHARDING_METHODS), do_nothing)
        with contextlib.ExitStack() as stack:
            for param_group in param_groups_of(self._state):
                stack.enter_context(temporarily(param_group, why=why, **no_ops))
            for param in self._unit.params.fsdp_params():
                stack.enter_context(temporarily(param, why=why, reset_sharded_param=do_nothing))
            yield

    def start_copy(self, memo: Memo) -> UnitCopy:
        return Fsdp2Copy(self._unit, memo)


def _all_gather(weight: Fsdp2Weight) -> torch.Tensor:
    shard, cause = weight.parameter.detach(), None
    try:
        # A clone, because the full tensor may be a view of padded memory, or of the shard.
        full = full_tensor(shard).clone()
        if type(full) is torch.Tensor or is_fake(full):
            return full
    except Exception as error:
        if type(local(shard)) is torch.Tensor:
            raise
        cause = error
    info = weight.param._module_info
    raise NotImplementedError(
        f"torch_overrides cannot make a plain weight of {UNITS.path(info.module)}."
        f"{info.param_name}, whose shard is a {type(local(shard)).__name__}; nothing was changed. "
        "Summon only modules of other units, or call unshard() on that one."
    ) from cause
