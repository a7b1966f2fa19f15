"""One function for each mistake. It returns the warning's text, or None.

To add one, write such a function, list it at the end of this file, and give it a row in
docs/errors.md. It must issue no collective and read no weight.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer

from ...core.originals import gradient_hook_tables, original_of
from ...core.unit import Unit
from ...core.unit.weights import weight_of
from .arguments import Call, lost_write
from .models import name_all
from .ties import shard_at, tie_message, tied_to_flat_shards, trained_copy_of
from .unsharded import drifting, inside_units, outside_units


def optimizer_built_before_sharding(optimizer: Optimizer) -> str | None:
    """
    optimizer = AdamW(model.parameters())
    fully_shard(model)
    """
    params = _parameters(optimizer)
    replaced = [(param, original_of(param)) for param in params if weight_of(param) is None]
    replaced = [(param, original) for param, original in replaced if original is not None]
    if any(param.grad is not None and not each.had_gradient for param, each in replaced if each):
        return None  # they are master weights, whose gradients the program sets itself
    held = set(map(id, params))
    places = [
        (holder, name)
        for _, original in replaced
        for holder, name in (original.places()[:1] if original else ())
        if (shard := shard_at(holder, name)) is not None
        if shard.requires_grad and id(shard) not in held
    ]
    if not places:
        return None
    return (
        f"this optimizer was built before sharding. FSDP has replaced {name_all(places)}, which "
        "will therefore never learn. Build the optimizer after sharding, from model.parameters()."
    )


def added_after_sharding(optimizer: Optimizer) -> str | None:
    """
    model = fully_shard(model)
    model.head = nn.Linear(width, classes)
    """
    if not (places := drifting(inside_units(optimizer))):
        return None
    return (
        f"{name_all(places)} came into the model after sharding. FSDP does not average such "
        "gradients, so the ranks are never synchronised and drift apart. Add or replace layers and "
        "adapters before sharding, or shard the new module too."
    )


def no_unit_on_top(optimizer: Optimizer) -> str | None:
    """
    for block in model.blocks:
        fully_shard(block)  # but not model, which also has a head
    """
    if not (places := drifting(outside_units(optimizer))):
        return None
    return (
        f"no FSDP unit encloses {name_all(places)}. Nothing averages such gradients, so the ranks "
        "drift apart. Call torch_overrides.make_root(model) on every rank, or shard all of it."
    )


def groups_chosen_by_ndim(optimizer: Optimizer) -> str | None:
    """
    model = FSDP(model, use_orig_params=True)
    decayed = [p for p in model.parameters() if p.ndim > 1]
    """
    decayed = [group["params"] for group in optimizer.param_groups if group.get("weight_decay")]
    weights = list(filter(None, map(weight_of, _parameters(optimizer))))
    if not decayed or any(decayed):
        return None
    flat = {id(each.parameter): each.unit for each in weights}
    trained = (each for unit in set(flat.values()) for each in unit.params.weights)
    if not any(len(each.shape) == 1 and id(each.parameter) in flat for each in trained):
        return None  # only matrices train, such as adapters, which may be left undecayed by name
    # Embeddings are matrices too, but are often left without decay on purpose.
    places = [
        (place.module, place.name)
        for unit in dict.fromkeys(flat.values())
        for place in unit.params.infos()
        for weight in [unit.params.weights[place.position]]
        if id(weight.parameter) in flat and weight.parameter.requires_grad
        if weight.parameter.dim() == 1 < len(weight.shape)
        if not isinstance(place.module, nn.Embedding)
    ]
    if not places:
        return None
    return (
        f"weight decay is off for {name_all(places)}: the optimizer's group with decay is "
        "empty. FSDP1's parameters are flat, with ndim 1, so they cannot be grouped by "
        "ndim or shape. Pass use_orig_params=True, and choose the groups by name."
    )


def tied_across_units(unit: Unit) -> str | None:
    """
    model.head.weight = model.embedding.weight
    model.embedding = FSDP(model.embedding)
    model = FSDP(model)
    """
    for place in unit.params.infos():
        if (other := trained_copy_of(unit, place)) is not None:
            return tie_message(place[:2], other)
    return next((tie_message(*pair) for pair in tied_to_flat_shards(unit)), None)


def gradient_hook_on_a_weight(unit: Unit) -> str | None:
    """
    model.head.weight.register_hook(lambda grad: grad * mask)
    fully_shard(model)  # or before the hook
    """
    places = []
    for place in unit.params.infos():
        weight = unit.params.weights[place.position]
        tables = list(weight.hooks_from_before_sharding)
        if unit.params.are_dtensors:  # FSDP2 does call a shard's post-accumulate hooks
            tables.append(weight.parameter._backward_hooks or {})
        elif weight.shard is not None:
            tables += gradient_hook_tables(weight.shard)
        if weight.parameter.requires_grad and any(tables):
            places.append((place.module, place.name))
    if not places:
        return None
    return (
        f"the gradient hook on {name_all(places)} never fires, because FSDP computes with "
        "all-gathered copies of the weights. Edit or read .grad between backward() and the "
        "optimizer's step; on FSDP2, register_post_accumulate_grad_hook also works after sharding."
    )


def write_to_a_copied_argument(call: Call) -> str | None:
    """
    def forward(self, x, side_losses):  # of a unit
        side_losses.append(self.router_loss(x))
    """
    if (container := lost_write(call)) is None:
        return None
    return (
        f"{call.unit.path} wrote to a {type(container).__name__} among its arguments, but FSDP had "
        "given it a copy. The caller never sees what was written, so side losses and shared caches "
        "are lost. Return the values from forward, or pass an object of your own class."
    )


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


OPTIMIZER_CHECKS: list[Callable[[Optimizer], str | None]] = [
    optimizer_built_before_sharding,
    added_after_sharding,
    no_unit_on_top,
    groups_chosen_by_ndim,
]
UNIT_CHECKS: list[Callable[[Unit], str | None]] = [tied_across_units, gradient_hook_on_a_weight]
CALL_CHECKS: list[Callable[[Call], str | None]] = [write_to_a_copied_argument]
