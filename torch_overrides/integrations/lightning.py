"""Have Lightning's FSDPStrategy call make_root on hand-wrapped models.

Each installer runs only after its package has been imported, and reads it from
``sys.modules``, so that Lightning stays optional.
"""

from __future__ import annotations

import logging
import sys
import warnings
from typing import Any

import torch.distributed as dist
from torch import nn

from _torch_overrides_switch import read_switch

from .._hierarchy import FSDP1_UNITS
from .._patching import Function, Patcher
from ..rootless.clipping import clip_grad_norm_
from ..rootless.no_sync import no_sync
from ..rootless.root import make_root, root_of, roots_in

OPT_OUT = "TORCH_OVERRIDES_LIGHTNING"
_logger = logging.getLogger("torch_overrides")


def install_fabric(patcher: Patcher, package: str = "lightning.fabric") -> None:
    fsdp = sys.modules[f"{package}.strategies.fsdp"]
    patcher.wrap(fsdp.FSDPStrategy, "setup_module", _making_root, takes=["self", "module"])
    patcher.wrap(
        fsdp.FSDPStrategy,
        "clip_gradients_norm",
        _clipping,
        takes=["self", "module", "optimizer", "max_norm", "norm_type"],
    )
    patcher.wrap(
        fsdp._FSDPBackwardSyncControl, "no_backward_sync", _accumulating, takes=["self", "module"]
    )


def install_trainer(patcher: Patcher, package: str = "lightning.pytorch") -> None:
    fsdp = sys.modules[f"{package}.strategies.fsdp"]
    patcher.wrap(fsdp.FSDPStrategy, "_setup_model", _making_root, takes=["self", "model"])


def install_standalone_fabric(patcher: Patcher) -> None:
    install_fabric(patcher, "lightning_fabric")


def install_standalone_trainer(patcher: Patcher) -> None:
    install_trainer(patcher, "pytorch_lightning")


def _making_root(original: Function) -> Function:
    def set_up(self: Any, *args: Any, **kwargs: Any) -> nn.Module:
        model = original(self, *args, **kwargs)
        has_root = model in FSDP1_UNITS or FSDP1_UNITS.parents(model)
        if not has_root and FSDP1_UNITS.outermost(model) and read_switch(OPT_OUT) is not False:
            _make_root_and_say_so(model)
        return model

    return set_up


def _make_root_and_say_so(model: nn.Module) -> None:
    try:
        root = root_of(make_root(model))
    except ValueError as error:  # the script did not ask for make_root, so it must not fail for it
        warnings.warn(
            f"{error} The model runs as on stock torch: parameters outside its FSDP units are "
            "NOT synchronised. Fix that and call torch_overrides.make_root(model), or set "
            f"{OPT_OUT}=0.",
            stacklevel=4,
        )
        return
    if root is not None and root.loose.parameters and dist.get_rank() == 0:
        _logger.warning(
            "torch_overrides: synchronising %d parameters of %s that are outside every FSDP unit "
            "(first: %s), as DDP would. Set %s=0 to leave them rank-local.",
            len(root.loose.parameters),
            type(model).__name__,
            next(iter(root.loose.parameters)),
            OPT_OUT,
        )


def _has_made_root(module: nn.Module) -> bool:
    return module not in FSDP1_UNITS and bool(roots_in(module))


def _clipping(original: Function) -> Function:
    def clip_gradients_norm(
        self: Any,
        module: nn.Module,
        optimizer: Any,
        max_norm: float,
        norm_type: float = 2.0,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not _has_made_root(module):
            return original(self, module, optimizer, max_norm, norm_type, *args, **kwargs)
        self.precision.unscale_gradients(optimizer)
        error_if_nonfinite = args[0] if args else kwargs.get("error_if_nonfinite", True)
        # With fp16 loss scaling an overflow is routine, and the scaler skips that step.
        scaled = getattr(self.precision, "scaler", None) is not None
        return clip_grad_norm_(module, max_norm, norm_type, error_if_nonfinite and not scaled)

    return clip_gradients_norm


def _accumulating(original: Function) -> Function:
    def no_backward_sync(self: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        enabled = args[0] if args else kwargs.get("enabled", True)
        if enabled and _has_made_root(module):
            return no_sync(module)
        return original(self, module, *args, **kwargs)

    return no_backward_sync
