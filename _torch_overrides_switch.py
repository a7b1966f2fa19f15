"""Read the on/off environment variables.

This stands outside the package because ``torch_overrides.pth`` calls it at
interpreter start-up, where importing the package would activate it.
"""

from __future__ import annotations

import os
import sys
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


class _ActivateAfterSiteDirectories:
    """An import finder that finds nothing, and imports the package at the right moment.

    While a .pth file runs, later site directories are not on the path, and wrapt may be in one.
    Python looks for ``sitecustomize`` once they all are.
    """

    def find_spec(self, name: str, *_: object) -> None:
        if name in ("sitecustomize", "torch"):  # torch, if the .pth file ran after start-up
            # A new list, because Python is iterating over the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            __import__("torch_overrides")


def activate_if_switched_on() -> None:
    if read_switch():
        sys.meta_path.insert(0, _ActivateAfterSiteDirectories())
