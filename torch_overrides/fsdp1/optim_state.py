"""Load sharded optimizer state for parameters that no unit manages."""

from __future__ import annotations

from typing import Any

from torch.distributed.fsdp import _optim_utils

from ..core.tensors import full_tensor, is_sharded_tensor
from ..patching.patcher import Function, Patcher


def install(patcher: Patcher) -> None:
    patcher.wrap(
        _optim_utils,
        "_flatten_optim_state_dict",
        _all_gather_unmanaged_state,
        uses=["_OptimStateKey"],
        rebind_in="torch.",
    )


def _all_gather_unmanaged_state(original: Function) -> Function:
    """Stock torch hands the optimizer the state of an unmanaged parameter while still sharded."""

    def _flatten_optim_state_dict(*args: Any, **kwargs: Any) -> dict[str, Any]:
        flattened = original(*args, **kwargs)
        for key, state in flattened["state"].items():
            if not getattr(key, "is_fsdp_managed", True):
                for name in sorted(state):
                    if is_sharded_tensor(state[name]):
                        state[name] = full_tensor(state[name])
        return flattened

    return _flatten_optim_state_dict
