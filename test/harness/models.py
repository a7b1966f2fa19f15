"""A three-level model, and the ways to shard it."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import torch_overrides

from . import IS_QUICK
from .case import device

WIDTH = 5  # odd, so that shards need padding


class Leaf(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.leaf = Leaf()
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("turn", torch.eye(WIDTH).roll(1, 0))

    def forward(self, x):
        x = self.mix(self.leaf(x))
        return torch.tanh(x if self.turn is None else x @ self.turn)


class Net(nn.Module):
    """Blocks and leaves become units; the outermost unit, if there is one, owns the rest."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(Block(), Block())
        self.decoder = Block()
        self.head = nn.Linear(WIDTH, WIDTH)
        self.branch = nn.Sequential(Leaf(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        return self.head(self.branch(self.decoder(self.encoder(x))))

    def score(self, x):
        return self.head(self.encoder(x))

    def generate(self, x, steps=3, fail=False):
        with torch.no_grad():
            x = self.score(x)
            for _ in range(steps):
                x = self(x)
                if fail:
                    raise KeyError("generate failed")
            return x


# A plain container of units, a unit that holds another, and a leaf.
PARTS = ("encoder", "encoder.1", "decoder.leaf")

FSDP1_CONFIGS = [
    {"sharding_strategy": strategy, "use_orig_params": orig}
    for strategy in (
        ShardingStrategy.FULL_SHARD,
        ShardingStrategy.SHARD_GRAD_OP,
        ShardingStrategy.NO_SHARD,
    )
    for orig in (False, True)
]
if IS_QUICK:  # each strategy once; the tests that name no options cover FULL_SHARD's other case
    FSDP1_CONFIGS = [FSDP1_CONFIGS[at] for at in (1, 2, 5)]
FSDP2_CONFIGS = [{}, {"reshard_after_forward": False}]
CONFIGS = {1: FSDP1_CONFIGS, 2: FSDP2_CONFIGS}
# CONFIGS, and also FSDP1's defaults and an FSDP2 root that reshards.
SETTINGS = {1: [{}, *CONFIGS[1]], 2: [*CONFIGS[2], {"reshard_after_forward": True}]}
# After a forward, these leave the root gathered, and every unit.
DEFAULT = {1: {"use_orig_params": True}, 2: {}}
KEEP = {
    1: {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP, "use_orig_params": True},
    2: {"reshard_after_forward": False},
}


def part_of(model, name):
    for step in name.split(".") if name else ():
        model = getattr(model, step)
    return model


def wrap(module, api=1, **options):
    """Make ``module`` one unit."""
    if api == 1:
        return FSDP(module, device_id=device(), **options)
    if "mesh" not in options:
        options["mesh"] = init_device_mesh(device().type, (dist.get_world_size(),))
    return fsdp.fully_shard(module, **options)


def wrap_blocks(module, api=1, **options):
    """Wrap every block and leaf below ``module`` by hand."""
    for name, child in module.named_children():
        wrap_blocks(child, api, **options)
        if isinstance(child, (Block, Leaf)):
            setattr(module, name, wrap(child, api, **options))
    return module


def shard(model, api=1, by_hand=False, **options):
    if api == 1 and not by_hand:
        return wrap(model, auto_wrap_policy=ModuleWrapPolicy({Block, Leaf}), **options)
    return wrap(wrap_blocks(model, api, **options), api, **options)


def rootless(model, api=1, **options):
    return torch_overrides.make_root(wrap_blocks(model, api, **options))


def hybrid_sharding(api):
    """The options for two replicas of two shards each."""
    mesh = init_device_mesh(device().type, (2, 2), mesh_dim_names=("replicate", "shard"))
    if api == 2:
        return {"mesh": mesh}
    return {"device_mesh": mesh, "sharding_strategy": ShardingStrategy.HYBRID_SHARD}


def low_precision(api, dtype):
    if api == 1:
        return {"mixed_precision": fsdp.MixedPrecision(param_dtype=dtype, buffer_dtype=dtype)}
    return {"mp_policy": fsdp.MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float64)}


def tied_net():
    net = Net()
    net.branch[1].weight = net.head.weight
    return net


def wide_net(api):
    """Makes float64 models, so that float32 is the low precision and comparisons stay tight."""

    def make():
        net = Net().double()
        for module in net.modules():
            if api == 2 and isinstance(module, Block):
                module.turn = None  # FSDP2 casts no buffers
        return net

    return make
