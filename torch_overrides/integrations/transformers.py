"""Have ``save_pretrained`` write the full weights of a sharded model."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from ..features.saving import Save, has_sharded_weights_under, state_gathered_by_hooks
from ..features.summon import lacks_full_weights
from ..patching.patcher import Function, Patcher


def install(patcher: Patcher) -> None:
    model_class = sys.modules["transformers.modeling_utils"].PreTrainedModel
    takes = ["self", "save_directory", "is_main_process", "state_dict"]
    patcher.wrap(model_class, "save_pretrained", _save_full_weights, takes=takes)


def _save_full_weights(original: Function) -> Function:
    """On stock torch, saving fails on FSDP2's DTensors, and writes FSDP1's flat shards."""

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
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
        if (state := state_gathered_by_hooks(self)) is not None:
            given["state_dict"] = state
            return original(*call.args, **call.kwargs)
        if not writes:
            given["state_dict"] = {}  # the call still makes the folder and completes the config
        with save.full_weights("save_pretrained", "transformers"):
            return original(*call.args, **call.kwargs)

    return save_pretrained


def _works_on_stock(model: Any, arguments: dict[str, Any]) -> bool:
    """Whether transformers has sharded the model itself, or is to write nothing that is sharded."""
    is_its_own = getattr(model.config, "distributed_config", None) is not None
    if is_its_own or arguments.get("distributed_checkpoint"):
        return True
    saves_adapters = getattr(model, "_hf_peft_config_loaded", False)
    return saves_adapters and not has_sharded_weights_under(model, model.active_adapters())
