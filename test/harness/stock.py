"""What the ``stock`` target does in place of this package's functions, and how it may fail."""

import contextlib
import functools
import re

import torch_overrides

# The usual ways in which stock torch fails. A test with another names it with the marker `fault`.
FAULTS = re.compile(
    "|".join(
        [
            # torch's own errors
            r"`_is_root` should not have been set yet",
            r"has already been lazily initialized",
            r"requires a single root module",
            r"mixed torch\.Tensor and DTensor",
            r"must be 2-D|must be a matrix|size mismatch|shapes cannot be multiplied",
            r"setStorage: .* out of bounds|data is not allocated yet",
            r"expected to be in states|Expects `BACKWARD_PRE`|Expects the handle training",
            r"must have the same dtype|is a view and its base or another view",
            r"FSDP does not support deepcopy|cannot pickle|support the deepcopy protocol",
            r'Unexpected key\(s\) in state_dict: "[\w.]*weight"',
            # wrong values
            r"a nested unit is a root",
            r"differs from the twin's|was not reduced|a unit is still gathered",
            r"keys in the actual mapping: \[.*weight'",
        ]
    )
)


def _part(model, name):
    return functools.reduce(getattr, name.split(".") if name else (), model)


@contextlib.contextmanager
def _no_sync(model):
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    with contextlib.ExitStack() as stack:
        for unit in FSDP.fsdp_modules(model, root_only=True):
            stack.enter_context(unit.no_sync())
        for unit in model.modules():
            if hasattr(type(unit), "set_requires_gradient_sync"):
                unit.set_requires_gradient_sync(False)
                stack.callback(unit.set_requires_gradient_sync, True)
        yield


def torchs_reshard(model):
    """FSDP1 has no such call."""
    for unit in model.modules():
        if hasattr(type(unit), "reshard"):
            unit.reshard()


def use_torchs_nearest_calls():
    """Our functions refuse to run with the overrides off, which would prove nothing."""
    from torch import nn
    from torch.distributed import fsdp

    vars(torch_overrides).update(
        make_root=lambda model, **_: model,
        no_sync=_no_sync,
        reshard=torchs_reshard,
        clip_grad_norm_=lambda model, *args, **kwargs: nn.utils.clip_grad_norm_(
            model.parameters(), *args, **kwargs
        ),
        summon_full_params=fsdp.FullyShardedDataParallel.summon_full_params,
        get_full_parameter=_part,
        get_part_state_dict=lambda model, name: _part(model, name).state_dict(),
        set_part_state_dict=lambda model, name, state: _part(model, name).load_state_dict(state),
        register_fsdp_forward_method=getattr(fsdp, "register_fsdp_forward_method", lambda *_: None),
    )
