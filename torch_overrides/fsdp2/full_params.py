"""An FSDP2 unit's weights in full precision, for summons, checkpoints and deep copies."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch._subclasses.fake_tensor import is_fake

from ..core.module_hooks import do_nothing
from ..core.registry import UNITS
from ..core.tensors import full_tensor, local
from ..patching.patcher import temporarily
from .param_groups import RESHARDING_METHODS, param_groups_of
from .unit import Fsdp2Unit
from .weights import Fsdp2Weight


def all_gather(unit: Fsdp2Unit) -> list[torch.Tensor]:
    return list(map(_all_gather, unit.weights))


@contextlib.contextmanager
def bypassing_fsdp(unit: Fsdp2Unit) -> Iterator[None]:
    why = "each of these would put FSDP's own parameters back on the modules"
    no_ops = dict.fromkeys(("unshard", "wait_for_unshard", *RESHARDING_METHODS), do_nothing)
    with contextlib.ExitStack() as stack:
        for param_group in param_groups_of(unit.state):
            stack.enter_context(temporarily(param_group, why=why, **no_ops))
        for param in unit.fsdp_params():
            stack.enter_context(temporarily(param, why=why, reset_sharded_param=do_nothing))
        yield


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
