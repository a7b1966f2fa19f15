"""Tell by version counters whether the weights of a kept FSDP2 unit have been edited."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from .param_groups import RESHARDING_METHODS, param_groups_of
from .unit import Fsdp2Unit


def announce_reshard(unit: Fsdp2Unit) -> None:
    for param_group in param_groups_of(unit.state):
        # Patch the instance, not the class, so that a unit that is not kept pays nothing.
        if RESHARDING_METHODS[0] not in param_group.__dict__:
            for name in RESHARDING_METHODS:
                param_group.__dict__[name] = functools.partial(_reshard, unit, param_group, name)


def _reshard(unit: Fsdp2Unit, param_group: FSDPParamGroup, name: str) -> None:
    stop_announcing_reshards(unit)
    try:
        unit.before_reshard()
    finally:
        unit.is_unsharded_by_user = False
        getattr(param_group, name)()


def stop_announcing_reshards(unit: Fsdp2Unit) -> None:
    for param_group, name in itertools.product(param_groups_of(unit.state), RESHARDING_METHODS):
        param_group.__dict__.pop(name, None)


def count_shard_edits(unit: Fsdp2Unit) -> list[object]:
    counts: list[object] = []
    for weight in unit.weights:
        shard: Any = weight.param.sharded_param
        own = shard.is_inference() or (shard._version, shard._local_tensor._version)
        counts.append((weight.shard_edits._version, own, id(shard)))
    return counts


def count_edits(unit: Fsdp2Unit) -> list[object]:
    counts: list[object] = []
    for weight in unit.weights:
        if (param := weight.unsharded) is None:
            counts.append(None)
            continue
        own = param.is_inference() or param._version
        storage = param.untyped_storage() if type(param) is nn.Parameter else None
        counts.append((weight.unsharded_edits._version, own, storage))
    return counts
