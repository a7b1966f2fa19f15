"""Start one rank on the CPU or on GPUs, which ranks share if there are too few."""

from __future__ import annotations

import datetime

import torch
import torch.distributed as dist

from .cpu_shims import let_fsdp2_train_on_cpu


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
