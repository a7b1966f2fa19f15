"""Merge PEFT's adapters into sharded weights."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import TYPE_CHECKING

from torch import nn

from ..features.summon import editable_weights, has_flat_shards
from ..patching.patcher import Function, Patcher, temporarily

if TYPE_CHECKING:
    from peft.tuners.tuners_utils import BaseTuner

_TUNERS = "peft.tuners.tuners_utils"


def install(patcher: Patcher) -> None:
    tuner = sys.modules[_TUNERS].BaseTuner
    for name in ("merge_adapter", "unmerge_adapter"):
        patcher.wrap(tuner, name, _merge_full_weights)
    patcher.wrap(tuner, "_unload_and_optionally_merge", _refuse_on_shards, takes=["self", "merge"])


def _merge_full_weights(original: Function) -> Function:
    """On stock FSDP1, PEFT multiplies the adapters' flat shards and adds that to other shards."""

    def merge_or_unmerge(self: BaseTuner, *args: object, **kwargs: object) -> object:
        with contextlib.ExitStack() as stack:
            for layer in _layers(self):
                methods = {
                    name: functools.partial(_edit, layer, getattr(layer, name))
                    for name in ("merge", "unmerge")
                }
                stack.enter_context(
                    temporarily(layer, why="to unshard one layer at a time", **methods)
                )
            return original(self, *args, **kwargs)

    return merge_or_unmerge


def _edit(layer: nn.Module, method: Function, *args: object, **kwargs: object) -> object:
    with editable_weights(layer):
        return method(*args, **kwargs)


def _refuse_on_shards(original: Function) -> Function:
    """On stock FSDP1, ``merge_and_unload`` merges flat shards.

    It also cuts out layers whose weights FSDP1 goes on managing.
    """

    def _unload_and_optionally_merge(
        self: BaseTuner, merge: bool = True, *args: object, **kwargs: object
    ) -> object:
        if merge and any(map(has_flat_shards, _layers(self))):
            raise RuntimeError(
                f"merge_and_unload() cannot take apart this {type(self.model).__name__}, which "
                "FullyShardedDataParallel has sharded; nothing was changed. Call merge_adapter() "
                "on every rank to merge in place, or save the adapter and merge it into an "
                "unsharded model."
            )
        if merge:
            return _merge_full_weights(original)(self, merge, *args, **kwargs)
        return original(self, merge, *args, **kwargs)

    return _unload_and_optionally_merge


def _layers(tuner: BaseTuner) -> list[nn.Module]:
    layer_class = sys.modules[_TUNERS].BaseTunerLayer
    return [module for module in tuner.model.modules() if isinstance(module, layer_class)]
