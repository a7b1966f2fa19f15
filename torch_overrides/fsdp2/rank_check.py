"""Have FSDP2's gathers and reductions compare the ranks first."""

from __future__ import annotations

import inspect
from typing import Any

from torch.distributed.fsdp._fully_shard import _fsdp_param_group

from ..core import rank_check
from ..core.registry import UNITS
from ..core.tensors import in_backward
from ..patching.patcher import Function, Patcher


def install(patcher: Patcher) -> None:
    patcher.wrap(
        _fsdp_param_group, "foreach_all_gather", _check_gather, takes=["fsdp_params", "group"]
    )
    patcher.wrap(_fsdp_param_group, "foreach_reduce", _check_reduction, takes=["fsdp_params"])


def _check_gather(original: Function) -> Function:
    """Ranks that gather different units hang, or mix their weights if the sizes are equal."""

    def foreach_all_gather(fsdp_params: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        unit = UNITS.around(fsdp_params[0]._module_info.module)
        purpose = "for a backward" if in_backward() else "for a forward or unshard()"
        if unit is not None:
            rank_check.compare(unit, f"gathering {{}} {purpose}", [group])
        return original(fsdp_params, group, *args, **kwargs)

    return foreach_all_gather


def _check_reduction(original: Function) -> Function:
    """A rank that skips its backward, or uses other parameters, leaves the others waiting here."""

    def foreach_reduce(fsdp_params: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(fsdp_params, *args, **kwargs).arguments
        groups = [
            given["reduce_scatter_group"],
            given["all_reduce_grads"] and given["all_reduce_group"],
        ]
        if (unit := UNITS.around(fsdp_params[0]._module_info.module)) is not None:
            shards = [id(param) for param in unit.params.sharded()]
            which = [shards.index(id(param.sharded_param)) for param in fsdp_params]
            some = f" (parameters {which} only)" * (len(which) < len(shards))
            rank_check.compare(unit, f"reducing the gradients of {{}}{some}", filter(None, groups))
        return original(fsdp_params, *args, **kwargs)

    return foreach_reduce
