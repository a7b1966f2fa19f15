"""Start one rank on the CPU or on GPUs, which ranks share if there are too few."""

from __future__ import annotations

import contextlib
import datetime
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed import fsdp

from ..patching.patcher import Function, Patcher

if TYPE_CHECKING:
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam


WORLD_SIZE = 2


def backend_for(device_type: str, world_size: int) -> str:
    """Choose NCCL if each rank has a GPU of its own, which NCCL demands, and otherwise gloo.

    gloo takes CUDA tensors too, but hides stream races.
    """
    return "nccl" if device_type == "cuda" and torch.cuda.device_count() >= world_size else "gloo"


def start_rank(
    rank: int, world_size: int, store_file: object, device_type: str, backend: str | None = None
) -> torch.device:
    device, backend = torch.device("cpu"), backend or backend_for(device_type, world_size)
    if device_type == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if backend == "gloo":
            # Given plain "gloo", a device mesh makes a process group of its own, which on torch
            # 2.6 to 2.9 uses NCCL.
            backend = "cpu:gloo,cuda:gloo"
    dist.init_process_group(
        backend,
        init_method=f"file://{store_file}",
        rank=rank,
        world_size=world_size,
        timeout=datetime.timedelta(seconds=30 if device_type == "cpu" else 120),
    )
    if device_type == "cpu":
        let_fsdp2_train_on_cpu()
    return device


# Let the FSDP2 of torch 2.6 and its near successors train on the CPU.
#
# For ``check`` and the test suite only, with and without the patches alike. These
# gaps have nothing to do with the root, and a GPU does not have them.


def let_fsdp2_train_on_cpu() -> None:
    """Call once on each rank of a gloo process group."""
    if not hasattr(fsdp, "fully_shard"):
        return
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives

    patcher = Patcher()
    if not hasattr(torch.cpu.Stream, "record_event"):
        for name in ("record_event", "wait_event"):
            setattr(torch.cpu.Stream, name, lambda *_: torch.cpu.Event())
        patcher.wrap(_fsdp_collectives, "foreach_all_gather", _without_event, rebind_in="torch.")
    if not _gloo_averages():
        patcher.wrap(dist, "reduce_scatter_tensor", _averaging)
        patcher.wrap(dist, "all_reduce", _averaging)
        patcher.wrap(
            _fsdp_collectives, "foreach_all_gather_copy_out", _keeping_versions, rebind_in="torch."
        )


def _gloo_averages() -> bool:
    mean = torch.zeros(1)
    with contextlib.suppress(RuntimeError):
        dist.reduce_scatter_tensor(mean, torch.ones(dist.get_world_size()), dist.ReduceOp.AVG)
    return mean.item() == 1


def _averaging(original: Function) -> Function:
    """Without this, FSDP2's reductions fail on a gloo that lacks ``ReduceOp.AVG``."""

    def reduce(*args: Any, **kwargs: Any) -> object:
        if kwargs.get("op") is None or kwargs["op"] != dist.ReduceOp.AVG:
            return original(*args, **kwargs)
        original(*args, **{**kwargs, "op": dist.ReduceOp.SUM})
        (args[0] if args else kwargs["output"]).div_(dist.get_world_size(kwargs.get("group")))
        return None

    return reduce


def _without_event(original: Function) -> Function:
    """Stock torch waits for an unused prefetch's event on a CUDA stream, whatever the device."""
    does_nothing = torch.cpu.Event  # unlike the events of the suite's simulated streams

    def all_gather(*args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        is_needless = isinstance(result.all_gather_event, does_nothing)
        return result._replace(all_gather_event=None) if is_needless else result

    return all_gather


def _keeping_versions(original: Function) -> Function:
    """The CPU kernel bumps the weights' version, which autograd takes for an in-place edit."""

    def copy_out(result: object, params: list[FSDPParam], *args: object) -> None:
        with contextlib.ExitStack() as stack:
            for param in params:
                for tensor in param.all_gather_outputs:
                    stack.enter_context(torch.autograd._unsafe_preserve_version_counter(tensor))
            original(result, params, *args)

    return copy_out
