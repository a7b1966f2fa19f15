"""Have torch.compile skip our wrappers, as it skips the FSDP code that they wrap."""

from __future__ import annotations

import functools
from types import ModuleType

import wrapt

# Not _stale_weights: its hook runs inside a compiled optimizer step and must not break that graph.
_SKIPPED = ("fsdp1", "fsdp2", "rootless", "_forward_methods", "_hierarchy", "_torch_helpers")


@functools.cache
def keep_wrappers_out_of_graphs() -> None:
    wrapt.register_post_import_hook(_skip_wrappers, "torch._dynamo")


def _skip_wrappers(dynamo: ModuleType) -> None:
    for rules_name in ("trace_rules", "skipfiles"):
        add = getattr(getattr(dynamo, rules_name, None), "add", None)
        if add is not None:
            for name in _SKIPPED:
                add(f"{__package__}.{name}")
            return
