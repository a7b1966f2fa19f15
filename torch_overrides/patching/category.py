"""The category of the warnings about mistakes. It needs no torch, so ``-W`` can import it."""

import sys
import warnings


class MistakeWarning(UserWarning):
    """The program will train to wrong values under FSDP, and nothing else would say so."""

    __module__ = "torch_overrides"


def honour_warning_options() -> None:
    """Apply the ``-W`` options that name ``MistakeWarning``.

    Python may read ``-W`` before it can import packages, and then drops an option that names one.
    """
    ours = [option for option in sys.warnoptions if "torch_overrides.MistakeWarning" in option]
    warnings._processoptions(ours)  # type: ignore[attr-defined]
