"""Read the on/off environment variables.

This stands outside the package because _torch_overrides_startup.py calls it at
interpreter start-up, where importing the package would activate it.
"""

from __future__ import annotations

import os
import warnings

_ON = ("1", "true", "on", "yes")
_OFF = ("0", "false", "off", "no")


def read_switch(name: str = "TORCH_OVERRIDES") -> bool | None:
    """Return the variable's value, or None if it is unset, empty or not understood."""
    value = os.environ.get(name, "").strip()
    if value.lower() in _ON:
        return True
    if value.lower() in _OFF:
        return False
    if value:
        warnings.warn(
            f"{name}={value!r} is not understood and counts as unset. "
            f"Use one of {', '.join(_ON)} or {', '.join(_OFF)}.",
            stacklevel=1,
        )
    return None
