"""Let FSDP's options for moving weights between host and device run on the CPU alone."""

import sys

import torch
from torch.distributed.fsdp import _flat_param, _init_utils

from . import DEVICE_TYPE


def let_offloading_run():
    """Call on each rank. Where a GPU would give a copy, these give one too."""
    if DEVICE_TYPE != "cpu":
        return
    torch.Tensor.pin_memory = lambda self, *_, **__: self.clone()
    if not hasattr(torch.cpu.Stream, "synchronize"):
        torch.cpu.Stream.synchronize = lambda self: None
    _init_utils._check_module_states_for_sync_module_states = lambda *_: None
    move = _flat_param.FlatParamHandle.flat_param_to

    def flat_param_to(self, *args, **kwargs):
        # to_cpu() frees the device's buffer straight after this.
        move(self, *args, **kwargs, copy=sys._getframe(1).f_code.co_name == "to_cpu")

    _flat_param.FlatParamHandle.flat_param_to = flat_param_to
