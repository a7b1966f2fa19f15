"""Save one branch of an FSDP model before its first forward, then train (pytorch#113496).

torchrun --standalone --nproc-per-node 2 examples/save_submodule.py
TORCH_OVERRIDES=0 in front of that shows stock torch's error.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from _launch import distributed, say, shared_folder
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import torch_overrides  # noqa: F401  (the fix)


class TwoBranches(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4))
        self.pretrained_model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4))

    def forward(self, x1: torch.Tensor, x2: torch.Tensor) -> torch.Tensor:
        return self.model(x1) + self.pretrained_model(x2)


def train(model: nn.Module, x: torch.Tensor) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(x, -x).square().mean().backward()
        optimizer.step()


def main(device: torch.device, folder: str) -> None:
    torch.manual_seed(0)
    twin = TwoBranches().to(device)
    pretrained = copy.deepcopy(twin.pretrained_model.state_dict())
    batches = torch.randn(dist.get_world_size(), 4, 8, device=device)
    policy = ModuleWrapPolicy({nn.Linear})
    model: Any = FSDP(copy.deepcopy(twin), auto_wrap_policy=policy, device_id=device)

    with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        dcp.save(model.pretrained_model.state_dict(), storage_writer=dcp.FileSystemWriter(folder))
    say("saved pretrained_model")

    try:
        train(model, batches[dist.get_rank()])
    except AssertionError as error:
        say(f"training failed: AssertionError: {error}")
        raise SystemExit(1) from None
    train(twin, batches)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    say("trained 3 steps: the weights equal the unsharded model's")

    with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        state = model.pretrained_model.state_dict()
        dcp.load(state, storage_reader=dcp.FileSystemReader(folder))
        model.pretrained_model.load_state_dict(state)
    torch.testing.assert_close(model.pretrained_model.state_dict(), pretrained)
    say("reloaded pretrained_model: the weights equal the saved ones")


if __name__ == "__main__":
    with distributed() as rank_device, shared_folder() as checkpoint_folder:
        main(rank_device, checkpoint_folder)
