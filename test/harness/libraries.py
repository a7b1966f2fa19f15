"""Run Lightning, accelerate and transformers on ranks that the harness started."""

import importlib
import os
import sys

import torch.distributed as dist
from torch.distributed.fsdp import FullOptimStateDictConfig, FullStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from .case import device
from .processes import ROOT

sys.path.append(str(ROOT / "examples"))
os.environ["HF_HUB_OFFLINE"] = "1"


def pose_as_torchrun():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(
        RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, GROUP_RANK="0"
    )
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", TORCHELASTIC_RUN_ID="test")


def fsdp_strategy(package, **options):
    pose_as_torchrun()
    module = importlib.import_module(f"{package}.strategies.fsdp")
    if device().type != "cpu":
        return module.FSDPStrategy(**options)

    def full_state_without_offload(model, world_size, rank0_only=True):
        # Stock torch frees a CPU model's storage under offload_to_cpu=True.
        configs = (
            kind(False, rank0_only) for kind in (FullStateDictConfig, FullOptimStateDictConfig)
        )
        return FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, *configs)

    module._get_full_state_dict_context = full_state_without_offload
    return importlib.import_module("_cpu_lightning").on_cpu(module.FSDPStrategy)(**options)


def let_accelerate_use_fsdp():
    """accelerate turns FSDP on for multi-GPU states only, so relabel a real gloo one."""
    from accelerate import DistributedType, PartialState
    from accelerate.state import AcceleratorState

    pose_as_torchrun()
    AcceleratorState._reset_state(reset_partial_state=True)
    if device().type == "cpu":
        switch = os.environ.pop("ACCELERATE_USE_FSDP", None)
        state = PartialState(cpu=True)
        state.device, state.distributed_type = device(), DistributedType.MULTI_GPU
        if switch:
            os.environ["ACCELERATE_USE_FSDP"] = switch
    return PartialState()
