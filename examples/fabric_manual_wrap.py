"""Train and save hand-wrapped layers under Lightning Fabric, with no FSDP unit on top.

torchrun --standalone --nproc-per-node 2 examples/fabric_manual_wrap.py
"""

from __future__ import annotations

import os

import torch
from _cpu_lightning import on_cpu
from _launch import distributed, say, shared_folder
from lightning.fabric import Fabric
from lightning.fabric.strategies import FSDPStrategy
from torch import nn
from torch.distributed.fsdp.wrap import wrap

import torch_overrides  # noqa: F401  (all that Lightning needs)


def main(device: torch.device, folder: str) -> None:
    strategy = (on_cpu(FSDPStrategy) if device.type == "cpu" else FSDPStrategy)()
    fabric = Fabric(
        accelerator=device.type, strategy=strategy, devices=int(os.environ["LOCAL_WORLD_SIZE"])
    )
    fabric.launch()
    torch.manual_seed(0)
    with fabric.init_module(empty_init=False):
        # This layer is outside every unit: on stock torch the ranks' copies drift apart. Fabric
        # moves only wrapped layers, so it needs its device.
        head = nn.Linear(8, 2, device=fabric.device)
        layers = nn.Sequential(wrap(nn.Linear(8, 8)), nn.ReLU(), wrap(nn.Linear(8, 8)), head)
    model = fabric.setup_module(layers)
    optimizer = fabric.setup_optimizers(torch.optim.Adam(model.parameters(), lr=0.01))

    torch.manual_seed(fabric.global_rank)
    for step in range(6):
        accumulating = step % 2 == 0
        with fabric.no_backward_sync(model, enabled=accumulating):
            fabric.backward(model(torch.randn(4, 8, device=device)).square().mean())
        if not accumulating:
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()

    state = {"model": model, "optimizer": optimizer}
    fabric.save(folder, state)
    fabric.load(folder, state)
    copies = fabric.all_gather(layers[3].weight)
    torch.testing.assert_close(copies[0], copies[-1])
    say(f"trained, saved and reloaded a plain {type(layers).__name__}; the ranks agree")


if __name__ == "__main__":
    with distributed() as rank_device, shared_folder() as checkpoint_folder:
        main(rank_device, checkpoint_folder)
