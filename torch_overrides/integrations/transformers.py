"""Have ``save_pretrained`` write the whole weights of a sharded model."""

from __future__ import annotations

import collections
import contextlib
import inspect
import sys
from typing import Any

import torch.distributed as dist

from ..core.meeting import CalledOff
from ..core.ranks import topic_around
from ..core.registry import UNITS, walk
from ..core.tensors import is_dtensor
from ..features.summon.context import needs_gathering, whole_on_the_cpu
from ..patching.patcher import Function, Patcher

_saves_seen: collections.Counter[str] = collections.Counter()


def install(patcher: Patcher) -> None:
    model_class = sys.modules["transformers.modeling_utils"].PreTrainedModel
    takes = ["self", "save_directory", "is_main_process", "state_dict"]
    patcher.wrap(model_class, "save_pretrained", _save_whole_weights, takes=takes)


def _save_whole_weights(original: Function) -> Function:
    """On stock it fails on FSDP2's DTensors, and writes FSDP1's flat shards."""

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not needs_gathering(self):
            return original(self, *args, **kwargs)
        call = inspect.signature(original).bind(self, *args, **kwargs)
        given = call.arguments
        writes = given.get("is_main_process", True)
        if hasattr(self, "should_save_on_this_rank"):  # which also asks for the first rank
            writes = self.should_save_on_this_rank(writes)
        # In the usual form for all ranks, only the writer may have been given the state dict.
        key = f"torch_overrides/saved/{topic_around(self)}/{given['save_directory']}"
        may_differ = "is_main_process" in given
        if given.get("state_dict") is not None or _needs_no_gathering(self, given):
            if may_differ:
                _saves_seen[key] += 1
                _count_saves(key, add=int(writes))
            return original(self, *args, **kwargs)
        if (state := _state_gathered_by_hooks(self)) is not None:
            given["state_dict"] = state
            return original(*call.args, **call.kwargs)

        def writer_needs_no_help() -> bool:
            return may_differ and not writes and _count_saves(key, add=0) > _saves_seen[key]

        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(
                    whole_on_the_cpu(
                        self, writes, "save_pretrained", "transformers", writer_needs_no_help
                    )
                )
            except CalledOff:
                _saves_seen[key] += 1
            if not writes:
                given["state_dict"] = {}  # it still makes the folder, and completes the config
            return original(*call.args, **call.kwargs)

    return save_pretrained


def _count_saves(key: str, add: int) -> int:
    """Count the calls in which the writer had its own state dict. This waits for no rank."""
    return dist.distributed_c10d._get_default_store().add(key, add)


def _needs_no_gathering(model: Any, arguments: dict[str, Any]) -> bool:
    """Whether transformers has sharded the model itself, or is to write nothing that is sharded."""
    is_its_own = getattr(model.config, "distributed_config", None) is not None
    if is_its_own or arguments.get("distributed_checkpoint"):
        return True
    if not getattr(model, "_hf_peft_config_loaded", False):
        return False
    weights = [weight for _, weights in UNITS.owners(model) for weight in weights]
    steps = {step for each in weights for step in (*UNITS.path(each.holder).split("."), each.name)}
    return steps.isdisjoint(model.active_adapters())


def _state_gathered_by_hooks(model: Any) -> dict[str, Any] | None:
    """On FSDP2, users work around the fault with a state-dict hook that calls full_tensor()."""
    hooks = (hook for module in walk(model) for hook in module._state_dict_hooks.values())
    if not any(hooks) or not all(unit.has_dtensor_shards for unit, _ in UNITS.owners(model)):
        return None
    state = model.state_dict()
    return None if any(map(is_dtensor, state.values())) else state
