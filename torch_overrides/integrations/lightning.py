"""Make Lightning's FSDPStrategy and ModelParallelStrategy work with any wrapping, in any order.

Lightning's modules are read from ``sys.modules``, which keeps it optional.
"""

from __future__ import annotations

import logging
import sys
import warnings
import weakref
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from _torch_overrides_switch import read_switch

from ..core.meeting import data_parallel_around, meet, meeting_key_around, raise_together
from ..core.registry import UNITS
from ..features.calls import wrapper_of
from ..features.clipping import clip_grad_norm_
from ..features.make_root import (
    MadeRoot,
    Replicated,
    choose_data_parallel,
    find_problem,
    find_replicated,
    lacks_root,
    no_sync,
    root_of,
    roots_in,
    trains_outside_its_units,
)
from ..patching.activation import ACTIVATION
from ..patching.catalog import FABRIC_PACKAGES, TRAINER_PACKAGES
from ..patching.patcher import Function, Patcher
from ..patching.settings import LIGHTNING

if TYPE_CHECKING:
    from lightning.fabric.strategies import FSDPStrategy as FabricFSDPStrategy
    from lightning.pytorch.plugins import FSDPPrecision
    from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy

_logger = logging.getLogger("torch_overrides")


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

    def setup(self: ModelParallelStrategy, *args: object, **kwargs: object) -> None:
        original(self, *args, **kwargs)
        _synchronise_if_wanted(self.model)

    return setup


def _set_up_any_stage(original: Function) -> Function:
    """For a second stage, the Trainer drops the wrapper that it made, and with it the shards."""

    def _setup_model(self: FSDPStrategy, model: nn.Module) -> nn.Module:
        model = original(self, wrapper_of(model))
        _synchronise_if_wanted(model)
        return model

    return _setup_model


def _clip_in_the_trainer(original: Function) -> Function:
    """The Trainer refuses to clip by norm, because stock torch's clipping sees only shards."""

    def clip_grad_by_norm(
        self: FSDPPrecision, optimizer: Optimizer, clip_val: float, *args: object, **kwargs: object
    ) -> None:
        if not ACTIVATION.is_active("clip_grad_norm"):
            original(self, optimizer, clip_val, *args, **kwargs)
            return
        nn.utils.clip_grad_norm_(self.main_params(optimizer), clip_val)

    return clip_grad_by_norm


def _synchronise_the_result(original: Function) -> Function:
    """With no unit on top, the parameters outside the units are never synchronised."""

    def set_up(self: object, *args: object, **kwargs: object) -> nn.Module:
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
        _synchronise_trainable(model, opt_out=f"{LIGHTNING}=0")


def _clip_without_a_wrapper(original: Function) -> Function:
    """Fabric refuses to clip by norm unless the top module is an FSDP1 wrapper."""

    def clip_gradients_norm(
        self: FabricFSDPStrategy,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        *args: Any,
        **kwargs: Any,
    ) -> object:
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

    def no_backward_sync(
        self: object, module: nn.Module, *args: object, **kwargs: object
    ) -> object:
        enabled = args[0] if args else kwargs.get("enabled", True)
        if enabled and _has_a_plain_top(module):
            return no_sync(module)
        return original(self, module, *args, **kwargs)

    return no_backward_sync


# Synchronise only what trains outside a model's units, since the user asked for nothing.
#
# Stock torch is right about units, buffers and frozen parameters, so they are left alone.


def _synchronise_trainable(model: nn.Module, opt_out: str) -> None:
    """Broadcast and average the trainable parameters outside the units, as DDP would.

    A frozen parameter joins them at the first forward after it is unfrozen. ``opt_out`` is the
    setting that turns this off, for messages.
    """
    outside = find_replicated(model, ())
    trainable = {name: param for name, param in outside.parameters.items() if param.requires_grad}
    frozen = [param for param in outside.parameters.values() if not param.requires_grad]
    if trainable:
        try:
            _synchronise(model, trainable, [*frozen, *outside.buffers.values()], opt_out)
        except ValueError as error:  # the script did not ask for this, so it must not fail for it
            warnings.warn(
                f"{error} The model runs as on stock torch: parameters outside its FSDP units are "
                "NOT synchronised. Fix that and call torch_overrides.make_root(model), or set "
                f"{opt_out}.",
                stacklevel=6,
            )
            return
    if frozen:
        _synchronise_when_unfrozen(model, frozen, opt_out)


def _synchronise(
    model: nn.Module,
    trainable: dict[str, nn.Parameter],
    ignored: list[torch.Tensor | nn.Module],
    opt_out: str,
) -> None:
    replicated = Replicated(trainable, {})
    raise_together(find_problem(model, replicated), data_parallel_around(model)[0])
    data_parallel = choose_data_parallel(model, None)
    root = root_of(model) or MadeRoot(model, has_hidden_root=False)
    root.synchronise(replicated, ignored, data_parallel)
    root.meet_before_lone_reductions(f" To keep such parameters rank-local, set {opt_out}.")
    if dist.get_rank() == 0:
        _logger.warning(
            "torch_overrides: synchronising %d parameters of %s that are outside every FSDP unit "
            "(first: %s), as DDP would. Set %s to leave them rank-local.",
            len(trainable),
            type(model).__name__,
            next(iter(trainable)),
            opt_out,
        )


def _synchronise_when_unfrozen(model: nn.Module, frozen: list[nn.Parameter], opt_out: str) -> None:
    model_reference = weakref.ref(model)

    def before_forward(*_: object) -> None:
        if not torch.is_grad_enabled():
            return
        if not any(param.requires_grad for param in frozen):
            return
        for hook in hooks:
            hook.remove()
        if (alive := model_reference()) is not None and lacks_root(alive):
            caller = f"The first forward after a parameter of {type(alive).__name__} was unfrozen"
            advice = f" To keep such parameters rank-local, set {opt_out}."
            key = f"unfrozen/{meeting_key_around(alive)}"
            meet(data_parallel_around(alive)[0], key, caller, "", advice)
            _synchronise_trainable(alive, opt_out)

    hooks = [
        module.register_forward_pre_hook(before_forward)
        for module in (model, *UNITS.outermost(model))
    ]
    for hook in hooks:
        ACTIVATION.later_changes.on_revert(hook.remove)
