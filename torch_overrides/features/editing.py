"""Let code that edits one layer's weights by hand see them whole."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn

from ..core.registry import UNITS


def has_flat_shards(module: nn.Module) -> bool:
    """Whether computing with the weights of ``module`` would now use FSDP1's flat local shards."""
    return any(
        unit.params.are_flat() and not unit.unsharded.user_asked_for_them and unit.is_idle()
        for unit, _ in UNITS.owners(module)
    )


@contextlib.contextmanager
def editable_weights(layer: nn.Module, caller: str, override: str) -> Iterator[None]:
    """Unshard only the units that own weights of ``layer``, and keep what is written to them.

    Every rank must enter this. ``caller`` and ``override`` are for the error if one does not.
    """
    with contextlib.ExitStack() as stack:
        for unit, _ in UNITS.owners(layer):
            if unit.is_idle() and not unit.unsharded.user_asked_for_them:
                stack.enter_context(
                    unit.full_params.editing(f"{caller} of {UNITS.path(layer)}", override)
                )
        yield
