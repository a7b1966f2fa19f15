"""Process-group set-up shared by the examples: NCCL where each rank has a GPU, else gloo."""

from __future__ import annotations

import contextlib
import datetime
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist


def has_a_gpu_per_rank() -> bool:
    return torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])


@contextlib.contextmanager
def distributed() -> Iterator[torch.device]:
    if "RANK" not in os.environ:
        raise SystemExit("Start this with: torchrun --standalone --nproc-per-node 2 <script>")
    device = torch.device("cpu")
    if has_a_gpu_per_rank():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=datetime.timedelta(minutes=3))
    try:
        yield device
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def shared_folder() -> Iterator[str]:
    """A temporary folder that all ranks on this machine use."""
    with tempfile.TemporaryDirectory() as mine:
        chosen: list[Any] = [mine]
        dist.broadcast_object_list(chosen)
        yield chosen[0]
        dist.barrier()


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)
