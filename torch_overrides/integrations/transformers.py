"""Have ``save_pretrained`` write the whole weights of a sharded model."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from ..features.summon.context import needs_gathering, whole_on_the_cpu
from ..patching.patcher import Function, Patcher


def install(patcher: Patcher) -> None:
    model_class = sys.modules["transformers.modeling_utils"].PreTrainedModel
    takes = ["self", "save_directory", "is_main_process", "state_dict"]
    patcher.wrap(model_class, "save_pretrained", _save_whole_weights, takes=takes)


def _save_whole_weights(original: Function) -> Function:
    """On stock it fails on FSDP2's DTensors, and writes FSDP1's flat shards."""

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not needs_gathering(self):
            return original(self, *args, **kwargs)
        given = inspect.signature(original).bind(self, *args, **kwargs).arguments
        if given.get("state_dict") is not None or _gathers_by_itself(self, given):
            return original(self, *args, **kwargs)
        writes = given.get("is_main_process", True)
        if hasattr(self, "should_save_on_this_rank"):  # which also asks for the first rank
            writes = self.should_save_on_this_rank(writes)
        with whole_on_the_cpu(self, writes, "save_pretrained", "transformers"):
            return original(self, *args, **kwargs) if writes else None

    return save_pretrained


def _gathers_by_itself(model: Any, arguments: dict[str, Any]) -> bool:
    """Whether transformers has sharded the model itself, or is to write shards."""
    is_its_own = getattr(model.config, "distributed_config", None) is not None
    return is_its_own or bool(arguments.get("distributed_checkpoint"))
