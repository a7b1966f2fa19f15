"""Tell the module hooks that sharding added from the user's own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

FORWARD_TABLES = ("_forward_pre_hooks", "_forward_hooks")
TABLES = (
    *FORWARD_TABLES,
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_SHARDING_CODE = ("torch_overrides.", "torch.distributed.fsdp._fully_shard.")


def function_of(hook: object) -> Any:
    return getattr(hook, "func", hook)  # a functools.partial has no name of its own


def sharding_hooks(
    module: nn.Module, tables: tuple[str, ...] = TABLES
) -> Iterator[tuple[dict[int, Any], int]]:
    """Yield the table and the key of each hook that fully_shard or this package put there."""
    for table in (getattr(module, name) for name in tables):
        for key, hook in list(table.items()):
            if _source_of(hook).startswith(_SHARDING_CODE):
                yield table, key


def _source_of(hook: object) -> str:
    """Return the name of the Python module that defines ``hook``."""
    return getattr(function_of(hook), "__module__", None) or ""


def do_nothing(*_args: Any, **_kwargs: Any) -> None:
    """Replaces a hook or a method that must not run for a while."""
