"""One rank of ``python -m torch_overrides check``: each fault, against an unsharded twin."""

from __future__ import annotations

import copy
import functools
import json
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import torch_overrides

from .ranks import WORLD_SIZE, start_rank


class WrongValues(Exception):
    """Nothing raised, but the result differs from the twin's."""


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        self.norm = nn.LayerNorm(4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(self.encoder(x))

    def generate(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(self.encoder(x).flip(0))


class Twins:
    """A model that is sharded by FSDP1 or FSDP2 (``api``), and its unsharded twin."""

    def __init__(self, api: int, device: torch.device, root: bool = True) -> None:
        torch.manual_seed(0)
        self.twin = Net().to(device)
        self.model: Any = copy.deepcopy(self.twin)
        wrap: Any = functools.partial(fsdp.FullyShardedDataParallel, device_id=device)
        if api == 1 and root:
            self.model = wrap(self.model, auto_wrap_policy=ModuleWrapPolicy({nn.Linear}))
        else:
            if api == 2:
                mesh = init_device_mesh(device.type, (WORLD_SIZE,))
                wrap = functools.partial(fsdp.fully_shard, mesh=mesh)
            for index in (0, 2):
                self.model.encoder[index] = wrap(self.model.encoder[index])
            if root:
                wrap(self.model)
        self.batches = torch.randn(WORLD_SIZE, 3, 4).to(device)
        self.optimizers = [
            torch.optim.SGD(model.parameters(), lr=0.1) for model in (self.model, self.twin)
        ]

    def train(self, pick: Callable[[Any], Callable[..., Any]] = lambda model: model) -> None:
        """Take two optimizer steps on each model, through the callable that ``pick`` selects."""
        inputs = (self.batches[dist.get_rank()], self.batches)
        for model, optimizer, x in zip((self.model, self.twin), self.optimizers, inputs):
            for _ in range(2):
                optimizer.zero_grad()
                (pick(model)(x) - x).square().mean().backward()
                optimizer.step()

    def compare(self, get: Callable[[Any], torch.Tensor]) -> None:
        """Raise ``WrongValues`` unless ``get`` returns the same for both models."""
        with torch.no_grad():
            got, wanted = get(self.model), get(self.twin)
        if got.shape != wanted.shape or not torch.allclose(got, wanted, atol=1e-5):
            raise WrongValues


def save_part_first(twins: Twins) -> None:
    twins.model.encoder.state_dict()


def save_unwrapped_model(twins: Twins) -> None:
    state = twins.model.module.state_dict()
    if state.keys() != twins.twin.state_dict().keys():
        raise WrongValues
    twins.compare(
        lambda model: (state if model is twins.model else model.state_dict())["norm.weight"]
    )


def run_part_first(twins: Twins) -> None:
    twins.compare(lambda model: model.encoder(twins.batches))


def train_part_later(twins: Twins) -> None:
    twins.train()
    twins.train(lambda model: model.encoder)


def generate(twins: Twins) -> None:
    twins.compare(lambda model: model.generate(twins.batches))


def call_an_inner_layer(twins: Twins) -> None:
    twins.train(lambda model: model.norm)


@torch.no_grad()
def edit_after_validation(twins: Twins) -> None:
    for model in (twins.model, twins.twin):
        model(twins.batches)
        for param in model.parameters():
            param.data.mul_(0.5)


def make_root(twins: Twins) -> None:
    if torch_overrides.status()["fsdp1_structure"].active:
        torch_overrides.make_root(twins.model)


FAULTS: list[tuple[str, int, Callable[[Twins], None]]] = [
    ("save a part, then train", 1, save_part_first),
    ("save the unwrapped model", 1, save_unwrapped_model),
    ("run a part, then train", 1, run_part_first),
    ("train the whole, then a part", 1, train_part_later),
    ("generate(), then train", 1, generate),
    ("train a layer that the root owns", 1, call_an_inner_layer),
    ("validate, then edit the weights", 1, edit_after_validation),
    ("train with no root (make_root)", 1, make_root),
    ("run a part, then train", 2, run_part_first),
    ("generate(), then train", 2, generate),
    ("train a layer that the root owns", 2, call_an_inner_layer),
    ("validate, then edit the weights", 2, edit_after_validation),
    ("train with no root (make_root)", 2, make_root),
]


def verdict_of(api: int, device: torch.device, touch: Callable[[Twins], None]) -> str:
    """Apply ``touch`` to new twins, train them, and say for the table how that went."""
    try:
        twins = Twins(api, device, root=touch is not make_root)
        touch(twins)
        twins.train()
        twins.compare(lambda model: model(twins.batches))
    except WrongValues:
        return "wrong values"
    except Exception:
        traceback.print_exc()
        return "raises"
    return "ok"


def main(folder: Path, device_type: str, rank: int) -> None:
    warnings.simplefilter("ignore")
    device = start_rank(rank, WORLD_SIZE, folder / "store", device_type)
    faults = {
        f"FSDP{api}: {title}": (api, touch)
        for title, api, touch in FAULTS
        if api == 1 or hasattr(fsdp, "fully_shard")
    }
    verdicts = dict.fromkeys(faults, "did not run")
    for name, (api, touch) in faults.items():
        everyone: list[Any] = [None] * WORLD_SIZE
        dist.all_gather_object(everyone, verdict_of(api, device, touch))
        verdicts[name] = next((verdict for verdict in everyone if verdict != "ok"), "ok")
        if rank == 0:  # after each fault, so that a crash leaves the verdicts so far
            (folder / "verdicts.json").write_text(json.dumps(verdicts))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
