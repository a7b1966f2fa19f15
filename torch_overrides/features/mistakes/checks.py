"""One function for each mistake. It returns the warning's text, or None.

Each check's docstring shows a program that makes the mistake.

To add one, write such a function, list it at the end of this file, and give it a row in
docs/errors.md. It must issue no collective and read no weight.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import nn
from torch.optim import Optimizer

from ...core.originals import gradient_hook_tables, original_of
from ...core.tensors import parameters_of
from ...core.unit import Unit
from ...core.unit.weights import weight_of
from .arguments import Call, lost_write
from .models import name_all
from .ties import shard_at, tie_message, tied_to_flat_shards, tied_weight_in_another_unit
from .unsharded import drifting, inside_units, outside_units


def optimizer_built_before_sharding(optimizer: Optimizer) -> str | None:
    """The optimizer holds parameters that FSDP has since replaced, so they never learn.

    optimizer = AdamW(model.parameters())
    fully_shard(model)
    """
    params = parameters_of(optimizer)
    unowned = [(param, original_of(param)) for param in params if weight_of(param) is None]
    replaced = [(param, original) for param, original in unowned if original is not None]
    if any(param.grad is not None and not original.had_gradient for param, original in replaced):
        return None  # they are master weights, whose gradients the program sets itself
    held = set(map(id, params))
    locations = []
    for _, original in replaced:
        for module, name in original.locations()[:1]:  # a tied weight is named once
            shard = shard_at(module, name)
            if shard is not None and shard.requires_grad and id(shard) not in held:
                locations.append((module, name))
    if not locations:
        return None
    return (
        f"this optimizer was built before sharding. FSDP has replaced {name_all(locations)}, which "
        "will therefore never learn. Build the optimizer after sharding, from model.parameters()."
    )


def added_after_sharding(optimizer: Optimizer) -> str | None:
    """A parameter came into a unit after sharding, so nothing averages its gradient.

    model = fully_shard(model)
    model.head = nn.Linear(width, classes)
    """
    if not (locations := drifting(inside_units(optimizer))):
        return None
    return (
        f"{name_all(locations)} came into the model after sharding. FSDP does not average such "
        "gradients, so the ranks are never synchronised and drift apart. Add or replace layers and "
        "adapters before sharding, or shard the new module too."
    )


def no_unit_on_top(optimizer: Optimizer) -> str | None:
    """A parameter is outside every unit, so nothing averages its gradient.

    for block in model.blocks:
        fully_shard(block)  # but not model, which also has a head
    """
    if not (locations := drifting(outside_units(optimizer))):
        return None
    return (
        f"no FSDP unit encloses {name_all(locations)}. Nothing averages such gradients, so the "
        "ranks drift apart. Call torch_overrides.make_root(model) on every rank, or shard all of "
        "it."
    )


def groups_chosen_by_ndim(optimizer: Optimizer) -> str | None:
    """Weight decay was chosen by ``ndim``, but FSDP1's parameters are all 1-D, so none gets it.

    model = FSDP(model, use_orig_params=True)
    decayed = [p for p in model.parameters() if p.ndim > 1]
    """
    decayed = [
        param_group["params"]
        for param_group in optimizer.param_groups
        if param_group.get("weight_decay")
    ]
    if not decayed or any(decayed):
        return None
    weights = filter(None, map(weight_of, parameters_of(optimizer)))
    unit_by_param = {id(weight.parameter): weight.unit for weight in weights}
    all_weights = (weight for unit in set(unit_by_param.values()) for weight in unit.params.weights)
    if not any(
        len(weight.shape) == 1 and id(weight.parameter) in unit_by_param for weight in all_weights
    ):
        return None  # only matrices train, such as adapters, which may be left undecayed by name
    locations = []
    for unit in dict.fromkeys(unit_by_param.values()):
        for info in unit.params.infos():
            weight = unit.params.weights[info.position]
            if id(weight.parameter) not in unit_by_param or not weight.parameter.requires_grad:
                continue
            is_flattened_matrix = weight.parameter.dim() == 1 and len(weight.shape) > 1
            # Embeddings are matrices too, but are often left without decay on purpose.
            if is_flattened_matrix and not isinstance(info.module, nn.Embedding):
                locations.append((info.module, info.name))
    if not locations:
        return None
    return (
        f"weight decay is off for {name_all(locations)}: the optimizer's group with decay is "
        "empty. FSDP1's parameters are flat, with ndim 1, so they cannot be grouped by "
        "ndim or shape. Pass use_orig_params=True, and choose the groups by name."
    )


def tied_across_units(unit: Unit) -> str | None:
    """A tied weight is in two units, which cannot share it.

    model.head.weight = model.embedding.weight
    model.embedding = FSDP(model.embedding)
    model = FSDP(model)
    """
    for info in unit.params.infos():
        if (other := tied_weight_in_another_unit(unit, info)) is not None:
            return tie_message(info[:2], other)
    return next((tie_message(*pair) for pair in tied_to_flat_shards(unit)), None)


def gradient_hook_on_a_weight(unit: Unit) -> str | None:
    """A weight has a gradient hook that FSDP never calls.

    model.head.weight.register_hook(lambda grad: grad * mask)
    fully_shard(model)  # or before the hook
    """
    locations = []
    for info in unit.params.infos():
        weight = unit.params.weights[info.position]
        tables = list(weight.hooks_from_before_sharding)
        if unit.params.are_dtensors:  # FSDP2 does call a shard's post-accumulate hooks
            tables.append(weight.parameter._backward_hooks or {})
        elif weight.shard is not None:
            tables += gradient_hook_tables(weight.shard)
        if weight.parameter.requires_grad and any(tables):
            locations.append((info.module, info.name))
    if not locations:
        return None
    return (
        f"the gradient hook on {name_all(locations)} never fires, because FSDP computes with "
        "all-gathered copies of the weights. Edit or read .grad between backward() and the "
        "optimizer's step; on FSDP2, register_post_accumulate_grad_hook also works after sharding."
    )


def write_to_a_copied_argument(call: Call) -> str | None:
    """A unit's forward writes to a list or dict that FSDP has copied, so the write is lost.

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


OPTIMIZER_CHECKS: list[Callable[[Optimizer], str | None]] = [
    optimizer_built_before_sharding,
    added_after_sharding,
    no_unit_on_top,
    groups_chosen_by_ndim,
]
UNIT_CHECKS: list[Callable[[Unit], str | None]] = [tied_across_units, gradient_hook_on_a_weight]
CALL_CHECKS: list[Callable[[Call], str | None]] = [write_to_a_copied_argument]
