"""Read the environment variables and the ``-W`` options that tune the overrides. Needs no torch."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Collection

CHECK_RANKS = "TORCH_OVERRIDES_CHECK_RANKS"
DISABLE = "TORCH_OVERRIDES_DISABLE"
LIGHTNING = "TORCH_OVERRIDES_LIGHTNING"
TIMEOUT = "TORCH_OVERRIDES_TIMEOUT"
_VARIABLES = ("TORCH_OVERRIDES", CHECK_RANKS, DISABLE, LIGHTNING, TIMEOUT)


def warn_of_unknown_variables() -> None:
    for name in os.environ:
        if name.upper().startswith("TORCH_OVERRIDE") and name not in _VARIABLES:
            warnings.warn(
                f"{name} is no setting of torch_overrides, and is ignored. "
                f"The settings are: {', '.join(_VARIABLES)}.",
                stacklevel=1,
            )


def disabled_names(known: Collection[str]) -> set[str]:
    names = set(os.environ.get(DISABLE, "").lower().replace(",", " ").split())
    if unknown := sorted(names.difference(known)):
        warnings.warn(
            f"{DISABLE} names no override with {', '.join(map(repr, unknown))}, which is ignored. "
            f"The overrides are: {', '.join(known)}.",
            stacklevel=1,
        )
    return names


def timeout_seconds() -> float | None:
    """Return how long a rank waits for the others, or None for the default."""
    value = os.environ.get(TIMEOUT, "").strip()
    if not value:
        return None
    with contextlib.suppress(ValueError):
        if float(value) > 0:
            return float(value)
    warnings.warn(
        f"{TIMEOUT}={value!r} is not a positive number of seconds and counts as unset, which "
        "means half the process group's timeout.",
        stacklevel=1,
    )
    return None


class MistakeWarning(UserWarning):
    """The program will train to wrong values under FSDP, and nothing else would say so."""

    __module__ = "torch_overrides"


def honour_warning_options() -> None:
    """Apply the ``-W`` options that name ``MistakeWarning``.

    Python may read ``-W`` before it can import packages, and then drops an option that names one.
    """
    ours = [option for option in sys.warnoptions if "torch_overrides.MistakeWarning" in option]
    warnings._processoptions(ours)  # type: ignore[attr-defined]
