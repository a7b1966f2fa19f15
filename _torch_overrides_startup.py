"""What ``torch_overrides.pth`` runs: import the package if ``TORCH_OVERRIDES`` is switched on."""

from __future__ import annotations

import sys

from _torch_overrides_switch import read_switch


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
