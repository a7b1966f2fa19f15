"""Check that the ranks agree before each of FSDP2's all-gathers and reductions."""

from __future__ import annotations

import inspect

import torch.distributed as dist
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from ..core.meeting import compare_ranks
from ..core.registry import UNITS
from ..core.tensors import in_backward
from ..patching.patcher import Function, Patcher


def install(patcher: Patcher) -> None:
    patcher.wrap(
        _fsdp_param_group, "foreach_all_gather", _check_all_gather, takes=["fsdp_params", "group"]
    )
    patcher.wrap(_fsdp_param_group, "foreach_reduce", _check_reduction, takes=["fsdp_params"])


def _check_all_gather(original: Function) -> Function:
    """On stock torch, ranks that all-gather different units hang, or mix equal-sized weights."""

    def foreach_all_gather(
        fsdp_params: list[FSDPParam], group: dist.ProcessGroup, *args: object, **kwargs: object
    ) -> object:
        unit = UNITS.around(fsdp_params[0]._module_info.module)
        purpose = "for a backward" if in_backward() else "for a forward or unshard()"
        if unit is not None:
            compare_ranks(unit, f"gathering {{}} {purpose}", [group])
        return original(fsdp_params, group, *args, **kwargs)

    return foreach_all_gather


def _check_reduction(original: Function) -> Function:
    """A rank that skips its backward, or uses other parameters, leaves the others waiting here."""

    def foreach_reduce(fsdp_params: list[FSDPParam], *args: object, **kwargs: object) -> object:
        arguments = inspect.signature(original).bind(fsdp_params, *args, **kwargs).arguments
        process_groups = [
            arguments["reduce_scatter_group"],
            arguments["all_reduce_grads"] and arguments["all_reduce_group"],
        ]
        if (unit := UNITS.around(fsdp_params[0]._module_info.module)) is not None:
            shards = [id(param) for param in unit.sharded_params()]
            positions = [shards.index(id(param.sharded_param)) for param in fsdp_params]
            subset = f" (parameters {positions} only)" if len(positions) < len(shards) else ""
            compare_ranks(
                unit, f"reducing the gradients of {{}}{subset}", filter(None, process_groups)
            )
        return original(fsdp_params, *args, **kwargs)

    return foreach_reduce
