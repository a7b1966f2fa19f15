"""Save one submodule with Lightning Fabric before the first forward (Lightning#18944).

torchrun --standalone --nproc-per-node 2 examples/fabric_save_submodule.py
"""

from __future__ import annotations

import os

import torch
from _cpu_lightning import on_cpu
from _launch import distributed, say, shared_folder
from lightning.fabric import Fabric
from lightning.fabric.strategies import FSDPStrategy
from save_submodule import TwoBranches
from torch import nn

import torch_overrides  # noqa: F401  (all that Lightning needs)


def main(device: torch.device, folder: str) -> None:
    strategy_class = on_cpu(FSDPStrategy) if device.type == "cpu" else FSDPStrategy
    strategy = strategy_class(auto_wrap_policy={nn.Linear})
    fabric = Fabric(
        accelerator=device.type, strategy=strategy, devices=int(os.environ["LOCAL_WORLD_SIZE"])
    )
    fabric.launch()
    torch.manual_seed(0)
    plain, x = TwoBranches().to(device), torch.randn(4, 8, device=device)
    expected = plain(x, -x).detach()
    model = fabric.setup_module(plain)

    fabric.save(folder, {"pretrained": model.pretrained_model})
    torch.testing.assert_close(model(x, -x), expected)
    say("saved pretrained_model, then ran forward; the output equals the unsharded model's")


if __name__ == "__main__":
    with distributed() as rank_device, shared_folder() as checkpoint_folder:
        main(rank_device, checkpoint_folder)
