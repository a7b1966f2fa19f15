"""Notice edits of a kept unit by version counters.

A kept unit holds each weight twice: as a shard and as an unsharded parameter. After a pass we note
the counters of both.

- If a shard has changed, the unit's next use holds a meeting and all-gathers again.
- If an unsharded parameter has changed, it is written to the shard before FSDP next uses the unit.
  One in low precision cannot be: it must have its old values again when the unit reshards.

All ranks run the same statements, so all see the same changes, even a rank whose shard is empty.
No weight is read until something has changed.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import increment_version
from torch.distributed import fsdp
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..core.entry import Watcher, reshard_if_kept
from ..core.interception import ClassInterceptor, intercept, stop_intercepting
from ..core.meeting import meet
from ..core.registry import UNITS, require_for
from ..core.tensors import (
    get_data,
    in_backward,
    in_fake_mode,
    is_compiling,
    is_tracing,
    parameters_of,
    set_data,
)
from ..core.tracing import log_once, recorded
from ..core.units import (
    Body,
    DataParallel,
    ShardedWeight,
    Unit,
    weight_behind,
    weight_of,
    weights_among,
)
from ..patching.patcher import Function, Patcher, temporarily, traced

_ASSIGNED_A_DTENSOR = "it was assigned a DTensor"
"""Torch drops that value at once, so the program cannot undo this edit."""
_WRITTEN_BACK = (
    "an edit of a weight that a forward had left unsharded has been written to its shard, so make "
    "it on every rank alike. On FSDP2, call unshard() before an edit that reshard() is to drop."
)
_refrozen: weakref.WeakKeyDictionary[Unit, list[bool]] = weakref.WeakKeyDictionary()
"""The units that were frozen or unfrozen while kept, each with its weights' ``requires_grad``.
The program may hold their unsharded parameters, and undo that after they have resharded."""

_SHARDS_INSTEAD = (
    "an optimizer was given weights that a forward had left gathered, and holds their shards "
    "instead: it trains the model, with gradients averaged over the ranks. To fit a layer on each "
    "rank apart, train a plain copy of it."
)
_ALL_VERSIONS: weakref.WeakSet[object] = weakref.WeakSet()
"""The counters of the kept units. A usual step finds none, and need not look at its parameters."""
_with_own_zero_grad: weakref.WeakSet[Unit] = weakref.WeakSet()


def install(patcher: Patcher) -> None:
    _install_data_attribute(patcher)
    _install_optimizers(patcher)
    _StaleWeights().start(patcher)
    patcher.on_revert(_stop)


def reshard(module: nn.Module) -> None:
    """Free every unit in or around ``module`` that a forward has left unsharded.

    ``parameters()`` then yields shards. This does not communicate, but the next forward does, so
    every rank must call it. It does nothing if ``module`` is not sharded.
    """
    require_for(module, "reshard", "fsdp1_structure", "fsdp2_structure")
    for unit in (*UNITS.within(module), *UNITS.ancestors(module)):
        reshard_if_kept(unit)


def _stop() -> None:
    for unit in UNITS.all():
        unit.before_reshard()


class _StaleWeights(Watcher):
    def pause(self, units: Sequence[Unit]) -> None:
        for unit in units:
            if unit.versions is not None:
                unit.versions.pause()
            elif _refrozen and unit in _refrozen:
                _share_requires_grad(unit, _refrozen[unit])

    def refresh(self, units: Sequence[Unit], purpose: str) -> None:
        stale = [unit for unit in units if unit.versions and unit.versions.is_stale()]
        if not stale:
            return
        process_groups, device = stale[0].data_parallel()[0]
        caller = f"After an edit of the weights, {purpose.format(units[0].path)}"
        advice = " If every rank did make the call, make the edit on every rank too."
        # Which units are stale is part of the key, since ranks that differ in it would hang.
        key = f"stale/{stale[0].meeting_key}/{len(stale)}"
        meet(DataParallel(process_groups[:1], device), key, caller, "stale_weights", advice)
        for unit in stale:
            with recorded("reshard_after_edit", unit.path):
                unit.reshard()

    def resume(self, units: Sequence[Unit]) -> None:
        for unit in units[0].filter_kept(list(units)) if units else ():
            if unit.versions is None:
                unit.versions = Versions(unit)
            unit.versions.resume()


class _Counts(NamedTuple):
    shards: list[object]
    params: list[object]


def _changed(before: list[object], now: list[object]) -> set[int]:
    if now == before:
        return set()
    return {position for position, pair in enumerate(zip(before, now)) if pair[0] != pair[1]}


class Versions:
    """What has been edited in one unit since it was all-gathered, by position in its weights."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._edited_shards: set[int] = set()
        self._edited_params: set[int] = set()
        self._written_back: set[int] = set()
        self._shard_counts = unit.count_shard_edits()
        self._between_passes: _Counts | None = None
        """None while FSDP is using the unit, and changes these counts itself."""
        self._may_have_gradients = True
        self._trainable: list[bool] = []
        """Whether each of FSDP2's weights required a gradient at the last look."""
        _ALL_VERSIONS.add(self)
        unit.announce_reshard()
        if unit.has_dtensors:
            self._trainable = [shard.requires_grad for shard in unit.sharded_params()]
            if unit in _refrozen:
                _refrozen[unit] = self._trainable
            _follow_unsharded(unit)

    def pause(self) -> None:
        self._look_between_passes()
        if self._edited_params:
            self.write_back(is_final=False)
        self._between_passes = None

    def resume(self) -> None:
        unit = self._unit
        self._look_between_passes()
        self._between_passes = _Counts(unit.count_shard_edits_between_passes(), unit.count_edits())
        if torch.is_grad_enabled() or in_backward():
            self._may_have_gradients = True
        elif self._may_have_gradients:
            self._may_have_gradients = False
            _clear_shards_in_zero_grad(unit)

    def is_stale(self) -> bool:
        self._look()
        return bool(self._edited_shards)

    def _look(self) -> None:
        """Record what has changed since the counts were noted."""
        self._edited_shards |= _changed(self._shard_counts, self._unit.count_shard_edits())
        self._look_between_passes()

    def _look_between_passes(self) -> None:
        unit, noted = self._unit, self._between_passes
        if noted is None:
            return
        if not unit.is_prefetched():
            self._edited_shards |= _changed(noted.shards, unit.count_shard_edits_between_passes())
        if unit.is_unsharded_by_user:  # edits after unshard() are dropped
            return
        counts = unit.count_edits()
        self._edited_params |= _changed(noted.params, counts)
        noted.params[:] = counts
        if self._trainable:
            _share_requires_grad(unit, self._trainable)

    def end(self) -> None:
        _restore_zero_grad(self._unit)
        self.write_back()

    @torch.no_grad()
    def write_back(self, is_final: bool = True) -> None:
        """Write the edited parameters to their shards. Raise if an edit cannot be kept.

        Unless ``is_final``, such an edit is left for later, since the program may yet undo it.
        """
        self._look()
        if is_final and not self._edited_shards:
            # No counter may show that an edit was undone, as through ``.data`` of an FSDP1 view.
            self._edited_params |= self._written_back
        problems = {
            position: self._write_back(position) for position in sorted(self._edited_params)
        }
        lost = [position for position, problem in problems.items() if problem]
        self._edited_params = set() if is_final else set(lost)
        if not is_final:
            lost = [position for position in lost if problems[position] == _ASSIGNED_A_DTENSOR]
        if lost:
            info = next(each for each in self._unit.param_infos() if each.position == lost[0])
            raise RuntimeError(
                f"torch_overrides: the edit of {UNITS.path(info.module)}.{info.name} is lost. A "
                f"forward had left that weight unsharded, and {problems[lost[0]]}. Call "
                "torch_overrides.reshard(model) on every rank first."
            )

    def _write_back(self, position: int) -> str | None:
        """Return why the edit of this weight cannot be kept, or keep it and return None."""
        weight = self._unit.weights[position]
        if weight.was_converted():
            return None  # as for resizing an embedding, which is left to torch
        if not weight.take_assignment():
            return _ASSIGNED_A_DTENSOR
        edited, shard = weight.local_shard_in_unsharded(), weight.local_shard()
        if edited is None:
            return "in another layout than its shard's"
        if position in self._edited_shards:
            return "its shard was edited too"
        if edited.dtype != shard.dtype:
            is_unchanged = torch.allclose(shard.to(edited), edited, rtol=0, atol=0, equal_nan=True)
            return None if is_unchanged else f"in {edited.dtype}, which would round the edit"
        with torch.inference_mode(shard.is_inference()):
            shard.copy_(edited)
        self._unit.after_writing_a_shard()
        self._written_back.add(position)
        log_once(_WRITTEN_BACK)
        return None


def _share_requires_grad(unit: Unit, trainable: list[bool]) -> None:
    """Freezing either a shard or its unsharded parameter freezes both. Update ``trainable``."""
    for position, (shard, param) in enumerate(zip(unit.sharded_params(), unit.unsharded_params())):
        if param is not None and shard.requires_grad != param.requires_grad:
            shard.requires_grad = param.requires_grad = not trainable[position]
            _refrozen[unit] = trainable
        trainable[position] = shard.requires_grad


# Counting the edits that go through ``parameter.data``, which torch gives a fresh version counter


def _install_data_attribute(patcher: Patcher) -> None:
    # FSDP1 assigns to each parameter's `.data` in each pass, so the setter stays torch's own.
    patcher.add(nn.Parameter, "data", property(_get_parameter_data, set_data))
    if hasattr(fsdp, "fully_shard"):
        from torch.distributed.tensor import DTensor

        patcher.add(DTensor, "data", property(_get_dtensor_data, _set_dtensor_data))


def _follow_unsharded(unit: Unit) -> None:
    for weight in unit.weights:
        if (unsharded := weight.unsharded) is not None and weight_behind(unsharded) is None:
            weight.register(unsharded)


@traced
def _get_parameter_data(self: torch.Tensor) -> torch.Tensor:
    if is_tracing():  # dynamo would mistake get_data for this very property
        return self.detach()
    data = get_data(self)
    if self.__dict__.get("_params") is not None:
        return data  # a flat parameter that only FSDP1 sees, and reads at each all-gather
    if (weight := weight_of(self)) is not None:
        data = _counted_in(weight.shard_edits, data)
        if weight.data_aliases is not None:
            weight.data_aliases[id(data)] = data
    elif (weight := weight_behind(self)) is not None and weight.unit.tree.running_pass is None:
        data = _counted_in(weight.unsharded_edits, data)
    return data


def _counted_in(edits: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Return an alias of ``data`` that shares the version counter of ``edits``.

    The parameter's own counter would do, but autograd reads it, and ``.data`` is how programs edit
    a weight without autograd noticing.
    """
    if type(data) is not torch.Tensor or data.is_inference() or data.is_meta or in_fake_mode():
        return data
    with torch._C._DisableTorchDispatch():  # a dispatch mode need not see an alias being made
        alias = edits.detach()
    set_data(alias, data)
    return alias


@traced
def _get_dtensor_data(self: Any) -> torch.Tensor:
    if is_tracing():
        return self.detach()
    if (weight_of(self) or weight_behind(self)) is None:
        return get_data(self)
    with torch.inference_mode(self.is_inference()):  # or the alias could not take the counter
        alias = self.detach()  # this shares the shard's counter, which FSDP's forward never saves
        alias._local_tensor = self._local_tensor.detach()
    return alias


@traced
def _set_dtensor_data(self: torch.Tensor, value: torch.Tensor) -> None:
    weight: Any = None if is_tracing() else weight_of(self)
    if weight is None or not isinstance(value, torch.Tensor) or not weight.assign_shard(value):
        set_data(self, value)


# Keeping optimizers and ``zero_grad()`` on the shards while a unit is kept


def _install_optimizers(patcher: Patcher) -> None:
    patcher.wrap(Optimizer, "add_param_group", _optimize_the_shards, takes=["self", "param_group"])
    for name in ("FullyShardedDataParallel", "FSDPModule"):
        if (cls := getattr(fsdp, name, None)) is not None:
            patcher.add(cls, "zero_grad", ClassInterceptor(cls, "zero_grad", _zero_grad))

    @functools.cache
    def add_once(register: Function, hook: Function) -> None:
        patcher.on_revert(register(hook).remove)

    def hook_into_steps(unit: Unit) -> None:
        if unit.has_dtensors:
            add_once(register_optimizer_step_pre_hook, _refuse_unreduced_gradients)
        add_once(register_optimizer_step_pre_hook, _write_back_before_step)
        add_once(register_optimizer_step_post_hook, _count_the_step)

    patcher.on_revert(UNITS.subscribe(hook_into_steps))  # a process with no unit pays nothing


def shard_behind(tensor: Any) -> object:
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


def _clear_shards_in_zero_grad(unit: Unit) -> None:
    """Have the plain modules in a kept unit clear its shards' gradients too, if it has any."""
    if not unit.has_dtensors or unit in _with_own_zero_grad:
        return
    if any(shard.grad is not None for shard in unit.sharded_params()):
        _with_own_zero_grad.add(unit)
        for module in (module for top in unit.modules for module in UNITS.plain(top)[1:]):
            intercept(module, "zero_grad", _zero_grad)


def _restore_zero_grad(unit: Unit) -> None:
    if unit in _with_own_zero_grad:
        _with_own_zero_grad.remove(unit)
        for module in (module for top in unit.modules for module in UNITS.plain(top)[1:]):
            stop_intercepting(module, "zero_grad")


def _zero_grad(module: nn.Module, body: Body, tensors: list[object]) -> None:
    """Run ``zero_grad()``, and then once more as if ``parameters()`` yielded the shards."""
    body(tensors)
    shards = [shard for each in module.parameters() if (shard := shard_behind(each)) is not each]
    if shards:
        with temporarily(module, why="zero_grad() goes by this", parameters=shards.__iter__):
            body(tensors)


@traced
def _refuse_unreduced_gradients(optimizer: Optimizer, *_: object) -> None:
    for unit in () if is_compiling() else weights_among(parameters_of(optimizer)):
        if unit.has_unreduced_gradients():
            raise RuntimeError(
                f"torch_overrides: this optimizer step would miss a gradient of {unit.path}, which "
                "no backward hook of FSDP has reduced: the loss used a weight or an activation of "
                "that unit, but none of its outputs. Call torch_overrides.reshard(model) before "
                "computing the loss; take a weight with torch_overrides.get_full_parameter, and "
                "return an activation from forward."
            )


@traced
def _write_back_before_step(optimizer: Optimizer, *_: object) -> None:
    if not is_compiling() and _ALL_VERSIONS:
        for unit in weights_among(parameters_of(optimizer)):
            if unit.versions is not None:
                unit.write_back()


@traced
def _count_the_step(optimizer: Optimizer, *_: object) -> None:
    """Count the step as an edit of each kept unit that it changed, on all ranks alike.

    The parameters' own counters cannot tell: a fused step raises none, and a rank that holds
    nothing of the trainable weights steps nothing.
    """
    if not is_compiling() and _ALL_VERSIONS:
        for unit, weights in weights_among(parameters_of(optimizer)).items():
            if unit.versions is not None and _were_stepped(unit, weights):
                increment_version(weights[0].shard_edits)


def _were_stepped(unit: Unit, weights: list[ShardedWeight]) -> bool:
    params = [weight.parameter for weight in weights]
    return any(param.grad is not None for param in params) or (
        any(param.requires_grad for param in params) and unit.may_have_gradients_elsewhere()
    )
