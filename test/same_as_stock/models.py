"""The programs' model, and the ways to shard it."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

VOCABULARY = 37  # odd, so that shards are uneven
WIDTH = 12


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def branch(self, hidden):
        return self.down(self.up(hidden).tanh())

    def forward(self, hidden):
        return hidden + self.branch(hidden)


class LanguageModel(nn.Module):
    def __init__(self, make_block=Block):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList([make_block(), make_block()])
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens, skip_head=False):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        hidden = self.norm(hidden)
        return hidden if skip_head else self.head(hidden)


@dataclass(frozen=True)
class Config:
    api: str
    """fsdp1 (with ``use_orig_params``), fsdp1_flat (without) or fsdp2."""
    bf16: bool = False
    """Compute in bfloat16, and reduce in float32."""
    kept: bool = False
    """Leave the weights gathered after a forward."""

    @property
    def name(self):
        return self.api + ("-bf16" if self.bf16 else "-fp32") + ("-kept" if self.kept else "")

    def shard(self, model):
        """Make a unit of each block, and one of the rest."""
        for index, block in enumerate(model.blocks):
            model.blocks[index] = self.unit(block)
        return self.unit(model)

    def unit(self, module, **options):
        if self.api == "fsdp2":
            if self.bf16:
                options["mp_policy"] = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
            if self.kept:
                options["reshard_after_forward"] = False
            return fsdp.fully_shard(module, **options)
        if self.bf16:
            options["mixed_precision"] = fsdp.MixedPrecision(torch.bfloat16, torch.float32)
        if self.kept:
            options["sharding_strategy"] = fsdp.ShardingStrategy.SHARD_GRAD_OP
        use_orig_params = self.api == "fsdp1"
        return FSDP(
            module, device_id=torch.device("cpu"), use_orig_params=use_orig_params, **options
        )


CONFIGS = [
    Config(api, bf16, kept)
    for api in ("fsdp1", "fsdp1_flat", "fsdp2")
    for bf16, kept in ((False, False), (True, False), (True, True))
]
