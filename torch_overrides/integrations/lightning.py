"""Make Lightning's FSDPStrategy and ModelParallelStrategy work with any wrapping, in any order.

Lightning's modules are read from ``sys.modules``, which keeps it optional.
"""

from __future__ import annotations

import sys
from typing import Any

from torch import nn
from torch.optim import Optimizer

from _torch_overrides_switch import read_switch

from ..features.calls import wrapper_of
from ..features.clipping import clip_grad_norm_
from ..features.make_root import lacks_root, no_sync, root_of, roots_in
from ..features.survey import trains_outside_its_units
from ..features.trainable import synchronise_trainable
from ..patching.activation import ACTIVATION
from ..patching.catalog import FABRIC_PACKAGES, TRAINER_PACKAGES
from ..patching.patcher import Function, Patcher
from ..patching.settings import LIGHTNING


def install(patcher: Patcher) -> None:
    takes = ["self", "module"]
    for fsdp in _imported(FABRIC_PACKAGES, "fsdp"):
        patcher.wrap(fsdp.FSDPStrategy, "setup_module", _synchronise_the_result, takes=takes)
        patcher.wrap(
            fsdp.FSDPStrategy,
            "clip_gradients_norm",
            _clip_without_a_wrapper,
            takes=[*takes, "optimizer", "max_norm", "norm_type"],
        )
        control = fsdp._FSDPBackwardSyncControl
        patcher.wrap(control, "no_backward_sync", _accumulate_without_a_wrapper, takes=takes)
    for parallel in _imported(FABRIC_PACKAGES, "model_parallel"):
        strategy, control = parallel.ModelParallelStrategy, parallel._ParallelBackwardSyncControl
        patcher.wrap(strategy, "setup_module", _synchronise_the_result, takes=takes)
        patcher.wrap(control, "no_backward_sync", _accumulate_without_a_wrapper, takes=takes)
    for fsdp in _imported(TRAINER_PACKAGES, "fsdp"):
        patcher.wrap(fsdp.FSDPStrategy, "_setup_model", _set_up_any_stage, takes=["self", "model"])
        patcher.wrap(fsdp.FSDPPrecision, "clip_grad_by_norm", _clip_in_the_trainer)
    for parallel in _imported(TRAINER_PACKAGES, "model_parallel"):
        patcher.wrap(parallel.ModelParallelStrategy, "setup", _synchronise_the_module)


def _imported(packages: tuple[str, ...], strategy: str) -> list[Any]:
    names = (f"{package}.strategies.{strategy}" for package in packages)
    return [sys.modules[name] for name in names if ACTIVATION.is_imported(name)]


def _synchronise_the_module(original: Function) -> Function:
    """With no unit on top, the parameters outside the units are never synchronised."""

    def setup(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _synchronise_if_wanted(self.model)

    return setup


def _set_up_any_stage(original: Function) -> Function:
    """For a second stage, the Trainer drops the wrapper that it made, and with it the shards."""

    def _setup_model(self: Any, model: nn.Module) -> nn.Module:
        model = original(self, wrapper_of(model))
        _synchronise_if_wanted(model)
        return model

    return _setup_model


def _clip_in_the_trainer(original: Function) -> Function:
    """The Trainer refuses to clip by norm, because stock torch's clipping sees only shards."""

    def clip_grad_by_norm(
        self: Any, optimizer: Optimizer, clip_val: float, *args: Any, **kwargs: Any
    ) -> None:
        if not ACTIVATION.is_active("clip_grad_norm"):
            original(self, optimizer, clip_val, *args, **kwargs)
            return
        nn.utils.clip_grad_norm_(self.main_params(optimizer), clip_val)

    return clip_grad_by_norm


def _synchronise_the_result(original: Function) -> Function:
    """With no unit on top, the parameters outside the units are never synchronised."""

    def set_up(self: Any, *args: Any, **kwargs: Any) -> nn.Module:
        model = original(self, *args, **kwargs)
        _synchronise_if_wanted(model)
        return model

    return set_up


def _may_act_on(model: nn.Module) -> bool:
    """Return whether ``model`` lacks a root, and the user has not opted out of getting one."""
    return lacks_root(model) and read_switch(LIGHTNING) is not False


def _has_a_plain_top(model: nn.Module) -> bool:
    """Return whether all gradients are reduced, although Fabric finds no FSDP wrapper on top."""
    return bool(roots_in(model)) or (_may_act_on(model) and not trains_outside_its_units(model))


def _synchronise_if_wanted(model: nn.Module) -> None:
    if _may_act_on(model) and root_of(model) is None:
        synchronise_trainable(model, opt_out=f"{LIGHTNING}=0")


def _clip_without_a_wrapper(original: Function) -> Function:
    """Fabric refuses to clip by norm unless the top module is an FSDP1 wrapper."""

    def clip_gradients_norm(
        self: Any,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not _has_a_plain_top(module):
            return original(self, module, optimizer, max_norm, norm_type, *args, **kwargs)
        self.precision.unscale_gradients(optimizer)
        error_if_nonfinite = args[0] if args else kwargs.get("error_if_nonfinite", True)
        # With fp16 loss scaling an overflow is routine, and the scaler skips that step.
        scaled = getattr(self.precision, "scaler", None) is not None
        return clip_grad_norm_(module, max_norm, norm_type, error_if_nonfinite and not scaled)

    return clip_gradients_norm


def _accumulate_without_a_wrapper(original: Function) -> Function:
    """Fabric's no_backward_sync refuses a plain top module, or misses that module's parameters."""

    def no_backward_sync(self: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        enabled = args[0] if args else kwargs.get("enabled", True)
        if enabled and _has_a_plain_top(module):
            return no_sync(module)
        return original(self, module, *args, **kwargs)

    return no_backward_sync
