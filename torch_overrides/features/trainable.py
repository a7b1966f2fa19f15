"""Synchronise only what trains outside a model's units, for a program that asked for nothing.

Stock torch is right about the units, the buffers and the frozen parameters, so they are left alone.
"""

from __future__ import annotations

import logging
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..core.compile import is_tracing, traced
from ..core.meeting import data_parallel_around, meet, meeting_key_around, raise_together
from ..core.registry import UNITS
from ..patching.activation import ACTIVATION
from . import survey
from .make_root import MadeRoot, lacks_root, root_of

_logger = logging.getLogger("torch_overrides")


def synchronise_trainable(model: nn.Module, opt_out: str) -> None:
    """Broadcast and average the trainable parameters outside the units, as DDP would.

    A frozen parameter joins them at the first forward after it is unfrozen. ``opt_out`` is the
    setting that turns this off, for messages.
    """
    outside = survey.find_replicated(model, ())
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
                stacklevel=5,
            )
            return
    if frozen:
        _synchronise_when_unfrozen(model, frozen, opt_out)


def _synchronise(
    model: nn.Module, trainable: dict[str, nn.Parameter], ignored: list[Any], opt_out: str
) -> None:
    replicated = survey.Replicated(trainable, {})
    raise_together(survey.find_problem(model, replicated), data_parallel_around(model)[0])
    data_parallel = survey.choose_data_parallel(model, None)
    root = root_of(model) or MadeRoot(model, has_stand_in=False)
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

    @traced
    def before_forward(*_: Any) -> None:
        if is_tracing() or not torch.is_grad_enabled():
            return
        if not any(param.requires_grad for param in frozen):
            return
        for hook in hooks:
            hook.remove()
        if (alive := model_reference()) is not None and lacks_root(alive):
            process_groups, device = data_parallel_around(alive)[0]
            caller = f"The first forward after a parameter of {type(alive).__name__} was unfrozen"
            advice = f" To keep such parameters rank-local, set {opt_out}."
            key = f"unfrozen/{meeting_key_around(alive)}"
            meet(process_groups, device, key, caller, "", advice)
            synchronise_trainable(alive, opt_out)

    hooks = [
        module.register_forward_pre_hook(before_forward)
        for module in (model, *UNITS.outermost(model))
    ]
    for hook in hooks:
        ACTIVATION.later_changes.on_revert(hook.remove)
