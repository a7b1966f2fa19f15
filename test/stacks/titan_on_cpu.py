"""Let torchtitan, which is written for GPUs, run on CPU ranks. Both sides get the same shims."""

import importlib
import sys
import time
import types
from unittest import mock

import torch
from torch.distributed.fsdp import FSDPModule


def install():
    """Call before anything else imports torchtitan."""
    _stub_modules()
    _use_the_cpu_as_device()
    _use_plain_attention()
    _reduce_by_summing()
    trainer = importlib.import_module("torchtitan.trainer")
    # This synchronizes a GPU.
    trainer.dist_utils.set_pg_timeouts = lambda **_: None
    # Rank 0 sleeps after training, to let the others finish.
    trainer.time = types.SimpleNamespace(sleep=lambda _: None, perf_counter=time.perf_counter)


def _stub_modules():
    """No case uses the two loggers, or the kernels, which need Triton."""
    for name in (
        "wandb",
        "torch.utils.tensorboard",
        "torchtitan.distributed.minimal_async_ep.kernels",
    ):
        sys.modules[name] = mock.MagicMock(__spec__=types.SimpleNamespace())


def _use_the_cpu_as_device():
    # The metrics ask the device for its name and its memory, which torch.cpu cannot tell.
    torch.cpu.get_device_name = lambda *_: "cpu"
    torch.cpu.get_device_properties = lambda *_: types.SimpleNamespace(total_memory=2**34)
    torch.cpu.memory_stats = lambda *_: {}
    torch.cpu.reset_peak_memory_stats = lambda *_: None
    torch.cpu.empty_cache = lambda: None
    # This module chooses the device when it is imported, and falls back on CUDA.
    with mock.patch("torch._utils._get_available_device_type", return_value="cpu"):
        utils = importlib.import_module("torchtitan.tools.utils")
    utils.get_local_device = lambda: torch.device("cpu")
    utils.get_peak_flops = lambda *_: 1e12


def _use_plain_attention():
    """FlexAttention has no backward on the CPU."""
    from torchtitan.models.common import attention, config_utils

    config_utils.get_attention_config = lambda _: attention.ScaledDotProductAttention.Config()


def _reduce_by_summing():
    """With a divide factor, FSDP2 reduces by PREMUL_SUM, which gloo lacks."""
    set_factor = FSDPModule.set_gradient_divide_factor

    def set_factor_and_sum(module, factor):
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = set_factor_and_sum
