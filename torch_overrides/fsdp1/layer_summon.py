"""Let ``summon_full_params`` take a layer whose weights an enclosing unit owns."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed.fsdp import _unshard_param_utils

from ..core.passes import refresh
from ..core.registry import UNITS
from ..core.tracing import recorded
from ..patching.patcher import Function, Patcher
from .full_params import meet_to_summon, summoned
from .part_state import recover_owners_outside
from .unit import units_in


def install(patcher: Patcher) -> None:
    takes = ["module", "recurse", "writeback", "rank0_only", "offload_to_cpu", "with_grads"]
    patcher.wrap(
        _unshard_param_utils, "_unshard_params", _summon_the_owners, takes=takes, rebind_in="torch."
    )


def _summon_the_owners(original: Function) -> Function:
    """Stock torch finds no unit in such a layer, all-gathers nothing, and shows its shards."""

    @contextlib.contextmanager
    def _unshard_params(
        module: nn.Module, recurse: bool, *args: Any, **kwargs: Any
    ) -> Iterator[None]:
        if recurse:
            refresh(units_in(module), "summon_full_params of {}")
        with contextlib.ExitStack() as stack:
            for owner, infos in recover_owners_outside(module):
                if recurse or any(info.module is module for info in infos):
                    meet_to_summon(owner, f"summon_full_params({UNITS.path(module)})", "calls")
                    stack.enter_context(recorded("all_gather_for_a_part", owner.path))
                    stack.enter_context(summoned(owner, *args, **kwargs))
            stack.enter_context(original(module, recurse, *args, **kwargs))
            yield

    return _unshard_params
