"""Tell by version counters whether the weights of a kept FSDP1 unit have been edited."""

from __future__ import annotations

import torch

from ..core.tensors import version_of
from .unit import Fsdp1Unit


def announce_reshard(unit: Fsdp1Unit) -> None:
    handle = unit.fsdp._handle

    def free() -> None:
        del handle._free_unsharded_flat_param
        try:
            unit.before_reshard()
        finally:
            handle._free_unsharded_flat_param()

    # On the instance, not the class, so that a unit that is not kept pays nothing.
    handle.__dict__["_free_unsharded_flat_param"] = free


def count_shard_edits(unit: Fsdp1Unit) -> list[object]:
    params, weights = unit.fsdp._handle.flat_param._params, unit.weights
    if params is None:
        return [weights[0].shard_edits._version] * len(weights)
    return [
        (weight.shard_edits._version, param.is_inference() or param._version)
        for weight, param in zip(weights, params)
    ]


def count_shard_edits_between_passes(unit: Fsdp1Unit) -> list[object]:
    flat_param = unit.fsdp._handle.flat_param
    if flat_param._params is None:
        # A forward that edits its weights, as an embedding with max_norm does, counts here too.
        return [(version_of(flat_param), flat_param.untyped_storage())] * len(unit.weights)
    # An assignment to ``.data`` shows in the storage, also where the shard is empty.
    return [param.untyped_storage() for param in flat_param._params]


def count_edits(unit: Fsdp1Unit) -> list[object]:
    flat_param = unit.fsdp._handle.flat_param
    if flat_param._params is not None:  # the views share the flat parameter's counter
        return [version_of(flat_param)] * len(flat_param._params)
    counts: list[object] = []
    for name, module, _ in flat_param._param_infos:
        view = module.__dict__.get(name)
        if type(view) is not torch.Tensor or view.is_inference():
            counts.append(None)
        else:  # a view counts apart from the shard only after inference: see fsdp1/unshard.py
            counts.append((view._base is flat_param or view._version, view.untyped_storage()))
    return counts
