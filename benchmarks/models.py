"""The models that the benchmarks shard."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

VOCABULARY, CONTEXT = 1024, 64


def device() -> torch.device:
    return (
        torch.device("cuda", dist.get_rank())
        if dist.get_backend() == "nccl"
        else torch.device("cpu")
    )


class Gpt(nn.Module):
    def __init__(self, blocks: int = 6, width: int = 128) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(blocks)
        )
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)

    @torch.no_grad()
    def generate(self, tokens: torch.Tensor) -> torch.Tensor:
        for _ in range(8):
            tokens = torch.cat([tokens, self(tokens)[:, -1:].argmax(-1)], 1)
        return tokens


class Tiny(nn.Module):
    def __init__(self, blocks: int = 32, width: int = 8) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(width, width) for _ in range(blocks)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.blocks(x)


def shard(model: Any, api: int, root: bool = True, keep: bool = False, **more: Any) -> Any:
    """Make each of ``model.blocks`` a unit. With ``keep``, none reshards after forward."""
    wrap: Any = fsdp.FullyShardedDataParallel if api == 1 else fsdp.fully_shard
    options: dict[str, Any] = {"device_id": device(), "use_orig_params": True}
    if api == 2:
        options = {"mesh": init_device_mesh(device().type, (dist.get_world_size(),))}
    if keep:
        strategy = {"sharding_strategy": fsdp.ShardingStrategy.SHARD_GRAD_OP}
        options.update(strategy if api == 1 else {"reshard_after_forward": False})
    options.update(more)
    model.to(device())
    for index, block in enumerate(model.blocks):
        model.blocks[index] = wrap(block, **options)
    return wrap(model, **options) if root else model


def tokens(length: int = CONTEXT) -> torch.Tensor:
    return torch.randint(VOCABULARY, (4, length), device=device())


def training_step(model: nn.Module, batch: torch.Tensor) -> Callable[[], None]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> None:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
