"""Have ``save_pretrained`` write the full weights of a sharded model."""

from __future__ import annotations

import collections
import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import nn

from ..core.meeting import CalledOff, meeting_key_around
from ..core.registry import UNITS, walk
from ..core.tensors import is_dtensor
from ..features.summon import full_on_the_cpu, lacks_full_weights
from ..patching.patcher import Function, Patcher

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_solo_saves_seen: collections.Counter[str] = collections.Counter()
"""By store key, how many saves without an all-gather this rank knows of. The writer counts its own
on the store, so a higher count there means that it has gone ahead without this rank."""


def install(patcher: Patcher) -> None:
    model_class = sys.modules["transformers.modeling_utils"].PreTrainedModel
    takes = ["self", "save_directory", "is_main_process", "state_dict"]
    patcher.wrap(model_class, "save_pretrained", _save_full_weights, takes=takes)


def _save_full_weights(original: Function) -> Function:
    """On stock torch, saving fails on FSDP2's DTensors, and writes FSDP1's flat shards."""

    def save_pretrained(self: PreTrainedModel, *args: object, **kwargs: object) -> object:
        if not lacks_full_weights(self):
            return original(self, *args, **kwargs)
        call = inspect.signature(original).bind(self, *args, **kwargs)
        given = call.arguments
        writes = given.get("is_main_process", True)
        if hasattr(self, "should_save_on_this_rank"):  # it also requires the first rank
            writes = self.should_save_on_this_rank(writes)
        # All ranks usually call this with ``is_main_process``, and then the rank that writes may be
        # the only one that was given the state dict.
        save = Save(self, writes, given["save_directory"] if "is_main_process" in given else None)
        if given.get("state_dict") is not None or _works_on_stock(self, given):
            save.announce_own_state_dict()
            return original(self, *args, **kwargs)
        if (state := _state_gathered_by_hooks(self)) is not None:
            given["state_dict"] = state
            return original(*call.args, **call.kwargs)
        if not writes:
            given["state_dict"] = {}  # the call still makes the folder and completes the config
        with save.full_weights("save_pretrained", "transformers"):
            return original(*call.args, **call.kwargs)

    return save_pretrained


def _works_on_stock(model: PreTrainedModel, arguments: dict[str, Any]) -> bool:
    """Whether transformers has sharded the model itself, or is to write nothing that is sharded."""
    is_its_own = getattr(model.config, "distributed_config", None) is not None
    if is_its_own or arguments.get("distributed_checkpoint"):
        return True
    saves_adapters = getattr(model, "_hf_peft_config_loaded", False)
    return saves_adapters and not _has_sharded_weights_under(model, model.active_adapters())


class Save:
    """One call that saves ``model``."""

    def __init__(self, model: nn.Module, writes: bool, shared_path: object | None) -> None:
        """``writes`` says whether this rank writes the files.

        Give ``shared_path`` if the writer may have a state dict that the other ranks lack. It then
        needs no all-gather, and tells them so under a store key that includes this path.
        """
        self._model, self._writes = model, writes
        self._key = (
            f"torch_overrides/saved/{meeting_key_around(model)}/{shared_path}"
            if shared_path
            else ""
        )

    def announce_own_state_dict(self) -> None:
        """Note that this rank saves without an all-gather, so that none waits for the writer.

        This does not wait for any other rank.
        """
        if self._key:
            _solo_saves_seen[self._key] += 1
            self._count_solo_saves(add=int(self._writes))

    @contextlib.contextmanager
    def full_weights(self, name: str, override: str) -> Iterator[None]:
        """Give the writer full weights on the CPU, unless it turns out to have saved alone."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(
                    full_on_the_cpu(
                        self._model, self._writes, name, override, self._has_writer_saved_alone
                    )
                )
            except CalledOff:
                _solo_saves_seen[self._key] += 1
            yield

    def _has_writer_saved_alone(self) -> bool:
        if not self._key or self._writes:
            return False
        return self._count_solo_saves(add=0) > _solo_saves_seen[self._key]

    def _count_solo_saves(self, add: int) -> int:
        """Add to the writer's count on the store, and return the new count."""
        return dist.distributed_c10d._get_default_store().add(self._key, add)


def _has_sharded_weights_under(model: nn.Module, names: list[str]) -> bool:
    """Whether any step in the path of a sharded weight is one of ``names``."""
    infos = [info for _, owned in UNITS.owners(model) for info in owned]
    steps = {step for info in infos for step in (*UNITS.path(info.module).split("."), info.name)}
    return not steps.isdisjoint(names)


def _state_gathered_by_hooks(model: nn.Module) -> dict[str, Any] | None:
    """Return the state dict if the user's own hooks make all its values full tensors, else None.

    On FSDP2, users get full weights with a state-dict hook that calls ``full_tensor()``.
    """
    has_hooks = any(module._state_dict_hooks for module in walk(model))
    if not has_hooks or not all(unit.has_dtensors for unit, _ in UNITS.owners(model)):
        return None
    state = model.state_dict()
    return None if any(map(is_dtensor, state.values())) else state
