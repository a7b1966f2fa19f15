"""Name the mistakes that make FSDP train to wrong values without an error."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

from torch import nn
from torch.optim import Optimizer

from ..core.registry import (
    UNITS,
    gradient_hook_tables,
    original_at,
    original_of,
    require_for,
    unwrapped_path,
)
from ..core.tensors import is_dtensor, parameters_of
from ..core.units import ShardedWeight, weight_of
from ..patching.settings import MistakeWarning
from .make_root import managed_elsewhere, roots_in, tensors_of


def diagnose(model: nn.Module, optimizer: Optimizer | None = None) -> list[str]:
    """Return what is wrong with the set-up of ``model`` and ``optimizer``, and warn of each.

    Each finding names its parameters and the remedy. This changes nothing and does not
    communicate, so one rank may call it. Call it just before training.

    It misses parameter groups by ``ndim`` if the empty one is left out, or only matrices train. It
    does name parameters that you average yourself; tell FSDP or ``make_root`` to ignore those.
    """
    require_for(model, "diagnose", "fsdp1_structure", "fsdp2_structure")
    if not (UNITS.within(model) or UNITS.ancestors(model)):
        return []
    weights = _Weights(model)
    findings = [*_outside_the_units(weights), *_ties(weights), *_gradient_hooks(weights)]
    if optimizer is not None:
        findings += [*_built_too_early(weights, optimizer), *_decay_by_ndim(weights, optimizer)]
    for finding in findings:
        warnings.warn(f"torch_overrides: {finding}", MistakeWarning, stacklevel=2)
    return findings


class _Weights:
    """The weights of a model, by their names in the unwrapped model."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._paths = {id(module): path for path, module in model.named_modules()}
        self.modules: dict[str, nn.Module] = {}
        self.sharded: dict[str, ShardedWeight] = {}
        """The trainable weights that a unit owns."""
        self.unowned: dict[str, nn.Parameter] = {}
        """The trainable parameters that their module's unit, if any, does not own."""
        owned = set()
        for unit, infos in UNITS.owners(model):
            for info in filter(unit.still_owns, infos):
                name, weight = self.name(info.module, info.name), unit.weights[info.position]
                owned.add(name)
                if weight.parameter.requires_grad:
                    self.modules[name], self.sharded[name] = info.module, weight
        for module in model.modules():
            for attribute, param in module.named_parameters(recurse=False):
                name = self.name(module, attribute)
                if param.requires_grad and name not in owned and attribute != "_flat_param":
                    self.modules[name], self.unowned[name] = module, param

    def name(self, module: nn.Module, attribute: str) -> str:
        """Return the weight's name, or an empty string if ``module`` is not in the model."""
        if id(module) not in self._paths:
            return ""
        return ".".join([*unwrapped_path(self._paths[id(module)].split(".")), attribute]).lstrip(
            "."
        )


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _outside_the_units(weights: _Weights) -> Iterator[str]:
    """Find the parameters whose gradients nothing averages, unless the user has asked for that."""
    around = [unit.modules[0] for unit in UNITS.ancestors(weights.model)]
    outermost = (weights.model, *around)[-1]
    managed = managed_elsewhere(outermost)
    for root in roots_in(outermost):
        managed += [*root.ignored, *root.replicated.parameters.values()]
    tensors = tensors_of(managed)
    ids = set(map(id, tensors))
    # to_empty() has replaced the ignored parameters of a model that was built on meta.
    replaced = {tensor.shape for tensor in tensors if tensor.is_meta}
    # Not UNITS.around: the registry has no link yet from a module that was added after sharding.
    units = [unit for unit in UNITS.within(outermost) if not unit.is_hidden_root]
    enclosed = {id(each) for unit in units for top in unit.modules for each in UNITS.plain(top)}
    added: list[str] = []
    outside: list[str] = []
    for name, param in weights.unowned.items():
        if not (
            id(param) in ids or param.shape in replaced or is_dtensor(param) or weight_of(param)
        ):
            (added if id(weights.modules[name]) in enclosed else outside).append(name)
    if added:
        yield (
            f"{_listed(added)} came into the model after sharding. FSDP does not average such "
            "gradients, so the ranks drift apart. Add or replace layers and adapters before "
            "sharding, or shard the new module too."
        )
    if outside:
        yield (
            f"no FSDP unit encloses {_listed(outside)}. Nothing averages such gradients, so the "
            "ranks drift apart. Call torch_overrides.make_root(model) on every rank, with any that "
            "are meant to differ by rank as ignored_params."
        )


def _ties(weights: _Weights) -> Iterator[str]:
    """Find the weights that were one parameter before sharding, and are in different units."""
    pairs = set()
    for name, weight in weights.sharded.items():
        original = original_at(weights.modules[name], name.rpartition(".")[2])
        for location in original.locations() if original else ():
            other = weights.sharded.get(weights.name(*location))
            if other is not None and other.unit is not weight.unit:
                pairs.add(frozenset([name, weights.name(*location)]))
    # With use_orig_params the first unit takes a tied weight, and the next is left with its shard.
    names = {weight: name for name, weight in weights.sharded.items()}
    for name, param in weights.unowned.items():
        taken = weight_of(param)
        if taken in names and taken.unit is not UNITS.around(weights.modules[name]):
            pairs.add(frozenset([name, names[taken]]))
    for first, second in sorted(map(sorted, pairs)):
        yield (
            f"{first} and {second} are tied, but are in different FSDP units, which cannot share a "
            "weight: two copies train apart, or the forward fails. Leave both modules out of the "
            "wrap policy, so that one unit owns the weight."
        )


def _gradient_hooks(weights: _Weights) -> Iterator[str]:
    hooked = []
    for name, weight in weights.sharded.items():
        tables = list(weight.hooks_from_before_sharding)
        if weight.unit.has_dtensors:  # FSDP2 does call a shard's post-accumulate hooks
            tables.append(weight.parameter._backward_hooks or {})
        elif weight.shard is not None:
            tables += gradient_hook_tables(weight.shard)
        if any(tables):
            hooked.append(name)
    if hooked:
        yield (
            f"the gradient hook on {_listed(hooked)} never fires, because FSDP computes with "
            "all-gathered copies of the weights. Edit or read .grad between backward() and the "
            "optimizer's step; on FSDP2, register_post_accumulate_grad_hook also works after "
            "sharding."
        )


def _built_too_early(weights: _Weights, optimizer: Optimizer) -> Iterator[str]:
    params = parameters_of(optimizer)
    held = set(map(id, params))
    originals = filter(None, map(original_of, params))
    names = [weights.name(*at) for original in originals for at in original.locations()[:1]]
    missed = [
        name
        for name in names
        if name in weights.sharded and id(weights.sharded[name].parameter) not in held
    ]
    if missed:
        yield (
            f"this optimizer was built before sharding. FSDP has replaced {_listed(missed)}, which "
            "will therefore never learn. Build the optimizer after sharding, from "
            "model.parameters()."
        )


def _decay_by_ndim(weights: _Weights, optimizer: Optimizer) -> Iterator[str]:
    """FSDP1's parameters are all 1-D, so a group of those with ``ndim > 1`` is empty."""
    decayed = [group["params"] for group in optimizer.param_groups if group.get("weight_decay")]
    held = set(map(id, parameters_of(optimizer)))
    trained = {name: each for name, each in weights.sharded.items() if id(each.parameter) in held}
    # If only matrices train, such as adapters, they may have been left undecayed by name.
    if not decayed or any(decayed) or all(len(each.shape) > 1 for each in trained.values()):
        return
    matrices = [
        name
        for name, weight in trained.items()
        if weight.parameter.dim() == 1 < len(weight.shape)
        and not isinstance(weights.modules[name], nn.Embedding)  # often undecayed on purpose
    ]
    if matrices:
        yield (
            f"weight decay is off for {_listed(matrices)}: the optimizer's group with decay is "
            "empty. FSDP1's parameters are flat, with ndim 1, so they cannot be grouped by ndim or "
            "shape. Pass use_orig_params=True, and choose the groups by name."
        )
