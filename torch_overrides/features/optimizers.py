"""Keep optimizers and ``zero_grad()`` on the shards while a unit is kept."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import increment_version
from torch.distributed import fsdp
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..core.calling import Body
from ..core.compile import is_compiling, traced
from ..core.interception import ClassInterceptor, intercept, stop_intercepting
from ..core.registry import UNITS
from ..core.tensors import parameters_of
from ..core.tracing import log_once
from ..core.units import ShardedWeight, Unit, weight_behind, weights_among
from ..patching.patcher import Function, Patcher, temporarily

_SHARDS_INSTEAD = (
    "an optimizer was given weights that a forward had left gathered, and holds their shards "
    "instead: it trains the model, with gradients averaged over the ranks. To fit a layer on each "
    "rank apart, train a plain copy of it."
)
ALL_VERSIONS: weakref.WeakSet[object] = weakref.WeakSet()
"""The counters of the kept units. A usual step finds none, and need not look at its parameters."""
_with_own_zero_grad: weakref.WeakSet[Unit] = weakref.WeakSet()


def install(patcher: Patcher) -> None:
    patcher.wrap(Optimizer, "add_param_group", _optimize_the_shards, takes=["self", "param_group"])
    for name in ("FullyShardedDataParallel", "FSDPModule"):
        if (cls := getattr(fsdp, name, None)) is not None:
            patcher.add(cls, "zero_grad", ClassInterceptor(cls, "zero_grad", _zero_grad))

    @functools.cache  # a process with no unit pays nothing
    def hook_into_steps() -> None:
        patcher.on_revert(register_optimizer_step_pre_hook(_before_step).remove)
        patcher.on_revert(register_optimizer_step_post_hook(_after_step).remove)

    patcher.on_revert(UNITS.subscribe(lambda _: hook_into_steps()))


def shard_behind(tensor: Any) -> Any:
    """Return the shard behind an unsharded parameter, and anything else as it is."""
    weight = weight_behind(tensor) if isinstance(tensor, torch.Tensor) else None
    return tensor if weight is None or weight.shard is None else weight.shard


def _optimize_the_shards(original: Function) -> Function:
    """On stock, an optimizer that is built after a forward never trains the root's weights."""

    @traced
    def add_param_group(self: Optimizer, param_group: Any) -> None:
        if not is_compiling() and UNITS and isinstance(param_group, dict):
            _put_shards_in(param_group, self)
        original(self, param_group)

    return add_param_group


def _put_shards_in(param_group: dict[str, Any], optimizer: Optimizer) -> None:
    """Replace unsharded parameters with their shards, but for those the optimizer holds already."""
    params = param_group["params"]
    if isinstance(params, set):
        return  # torch refuses it
    entries = [params] if isinstance(params, torch.Tensor) else list(params)
    held = functools.cache(lambda: set(map(id, parameters_of(optimizer))))
    param_group["params"] = []
    for entry in entries:
        *name, param = entry if isinstance(entry, tuple) else (entry,)
        if (shard := shard_behind(param)) is param:
            param_group["params"].append(entry)
        elif id(shard) not in held():
            param_group["params"].append((*name, shard) if name else shard)
            log_once(_SHARDS_INSTEAD)
        elif name:
            param_group.setdefault("param_names", [])  # in case no named entry is left


def clear_shards_in_zero_grad(unit: Unit) -> None:
    """Have the plain modules in a kept unit clear its shards' gradients too, if it has any."""
    if not unit.has_dtensors or unit in _with_own_zero_grad:
        return
    if any(shard.grad is not None for shard in unit.sharded_params()):
        _with_own_zero_grad.add(unit)
        for module in (module for top in unit.modules for module in UNITS.plain(top)[1:]):
            intercept(module, "zero_grad", _zero_grad)


def restore_zero_grad(unit: Unit) -> None:
    if unit in _with_own_zero_grad:
        _with_own_zero_grad.remove(unit)
        for module in (module for top in unit.modules for module in UNITS.plain(top)[1:]):
            stop_intercepting(module, "zero_grad")


def _zero_grad(module: nn.Module, body: Body, tensors: list[Any]) -> None:
    """Run ``zero_grad()``, and then once more as if ``parameters()`` yielded the shards."""
    body(tensors)
    shards = [shard for each in module.parameters() if (shard := shard_behind(each)) is not each]
    if shards:
        with temporarily(module, why="zero_grad() goes by this", parameters=shards.__iter__):
            body(tensors)


def refuse_unreduced_gradients(unit: Unit, action: str) -> None:
    if unit.has_unreduced_gradients():
        raise RuntimeError(
            f"torch_overrides: {action} would miss a gradient of {unit.path}, which no backward "
            "hook of FSDP has reduced: the loss used a weight or an activation of that unit, but "
            "none of its outputs. Call torch_overrides.reshard(model) before computing the loss; "
            "take a weight with torch_overrides.get_full_parameter, and return an activation "
            "from forward."
        )


@traced
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if not is_compiling():
        for unit in weights_among(parameters_of(optimizer)):
            refuse_unreduced_gradients(unit, "this optimizer step")
            if unit.versions is not None:
                unit.write_back()


@traced
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    """Count the step as an edit of each kept unit that it changed, on all ranks alike.

    The parameters' own counters cannot tell: a fused step raises none, and a rank that holds
    nothing of the trainable weights steps nothing.
    """
    if not is_compiling() and ALL_VERSIONS:
        for unit, weights in weights_among(parameters_of(optimizer)).items():
            if unit.versions is not None and _were_stepped(unit, weights):
                increment_version(weights[0].shard_edits)


def _were_stepped(unit: Unit, weights: list[ShardedWeight]) -> bool:
    params = [weight.parameter for weight in weights]
    return any(param.grad is not None for param in params) or (
        any(param.requires_grad for param in params) and unit.may_have_gradients_elsewhere()
    )
