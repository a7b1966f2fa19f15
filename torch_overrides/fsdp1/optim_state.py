"""Load sharded optimizer state for parameters that no unit manages.

``load_sharded_optimizer_state_dict`` returns every tensor sharded. FSDP gathers
those of its own parameters and hands the rest to the optimizer as they are.
"""

from __future__ import annotations

from typing import Any

from torch.distributed.fsdp import _optim_utils

from .._patching import Function, Patcher
from .._torch_helpers import full_tensor, is_sharded_tensor


def install(patcher: Patcher) -> None:
    patcher.wrap(
        _optim_utils,
        "_flatten_optim_state_dict",
        _gathering_unmanaged_state,
        uses=["_OptimStateKey"],
        rebind_in="torch.",
    )


def _gathering_unmanaged_state(original: Function) -> Function:
    def _flatten_optim_state_dict(*args: Any, **kwargs: Any) -> dict[str, Any]:
        flattened = original(*args, **kwargs)
        for key, state in flattened["state"].items():
            if not getattr(key, "is_fsdp_managed", True):
                for name in sorted(state):
                    if is_sharded_tensor(state[name]):
                        state[name] = full_tensor(state[name])
        return flattened

    return _flatten_optim_state_dict
