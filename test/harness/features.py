"""What the installed torch offers, for the ``needs`` marker."""

import inspect

import torch
import torch.distributed as dist
from torch.distributed import fsdp

from tools.series import BASE_RELEASE

from . import CHECKS_STREAMS, DEVICE_TYPE
from .case import common_fsdp
from .vendor import VERSION

_fully_shard = getattr(fsdp, "fully_shard", None)
_has_first_patch = hasattr(fsdp._runtime_utils, "_lazy_init_for_state_dict")

FEATURES = {
    "sharded_optimizer_state_on_cpu": "torch.cuda.memory_summary"
    not in inspect.getsource(fsdp._optim_utils)
    or DEVICE_TYPE == "cuda",
    "series_base": VERSION == BASE_RELEASE,
    "first_patch": _has_first_patch,
    "root_fault": not _has_first_patch,
    "fsdp2": _fully_shard is not None,
    "fsdp2_ignored_params": _fully_shard is not None
    and "ignored_params" in inspect.signature(_fully_shard).parameters,
    "fsdp2_recomputes_with_casts": _fully_shard is not None
    and hasattr(fsdp._fully_shard._fsdp_state.FSDPState, "_cast_forward_inputs"),
    "fsdp2_reshard_setters": _fully_shard is not None
    and hasattr(fsdp.FSDPModule, "set_reshard_after_forward"),
    "fsdp2_open_groups": _fully_shard is not None
    and hasattr(fsdp._fully_shard._fsdp_state.FSDPState, "_force_complete_incomplete_states"),
    # In older releases, gloo writes the result on a thread that is not in inference mode.
    "gathers_in_inference_mode": hasattr(dist, "all_gather_single"),
    "replicate": _fully_shard is not None
    and hasattr(fsdp._fully_shard._fsdp_state.FSDPState, "_get_state_for_module"),
    # Older releases pipeline on GPUs only.
    "fsdp2_pipelining": _fully_shard is not None and hasattr(fsdp.FSDPModule, "reset_iter_state"),
    # Older harnesses move their models to CUDA unconditionally.
    "parity_on_cpu": 'DEVICE_TYPE = "cpu"' in inspect.getsource(common_fsdp)
    or DEVICE_TYPE == "cuda",
    "unused_params": hasattr(getattr(fsdp, "FSDPModule", None), "set_reduce_scatter_unused_params"),
    "fused_optimizers": hasattr(torch, "_fused_adagrad_") or DEVICE_TYPE == "cuda",
    "engine_run_backward": hasattr(torch.autograd, "_engine_run_backward"),
    # Older releases of a store build their answer without the GIL, which crashes among threads.
    "stores_on_threads": torch.__version__ >= "2.6",
    # Older releases of DCP raise for a rank that holds nothing of a ShardedTensor.
    "checkpoints_of_empty_shards": torch.__version__ >= "2.9",
    # Older releases add up the norms in the order of a set, so two runs differ in the last bit.
    "repeatable_fsdp1_norm": "sharded_params = set()"
    not in inspect.getsource(fsdp.fully_sharded_data_parallel),
    "decorated_clipping": hasattr(torch.nn.utils.clip_grad, "_no_grad"),
    "storage_use_count": hasattr(torch._C, "_storage_Use_Count"),
    # Older releases cannot gather fake tensors.
    "fake_collectives": torch.__version__ >= "2.13",
    # Dynamo compiles nothing under a dispatch mode, which the stream checker is.
    "compile": not CHECKS_STREAMS,
    "export_without_dynamo": torch.__version__ >= "2.4",
    "compiled_parameter_subclasses": torch.__version__ >= "2.9" and not CHECKS_STREAMS,
    "simulated_streams": DEVICE_TYPE == "cpu",
}
