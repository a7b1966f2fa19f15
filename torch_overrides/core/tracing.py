"""Show what we do that stock torch would not: in the debug log, and in torch's profiler.

The actions are ``adopt`` (a root takes over units that ran before it), ``meeting``,
``all_gather_and_call``, ``reshard_after_edit``, ``all_gather_for_backward`` and
``all_gather_for_a_part``; and for a summon, ``all_gather`` and ``all_gather_to_find_edits``.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator

import torch

from .units import Role, Unit

_logger = logging.getLogger("torch_overrides")


@contextlib.contextmanager
def recorded(action: str, subject: str) -> Iterator[None]:
    """Log the action at debug level, and put a profiler range around it."""
    label = f"torch_overrides::{action} ({subject})"
    _logger.debug("%s", label)
    with torch.profiler.record_function(label):
        yield


def recording_adoption(
    unit: Unit, was_initialised: bool
) -> contextlib.AbstractContextManager[None]:
    """Record the adoption of a unit that was initialised on its own before.

    Other inner units are not recorded, because stock torch initialises those too.
    """
    is_new_adoption = was_initialised and unit.role is not Role.ADOPTED
    return recorded("adopt", unit.path) if is_new_adoption else contextlib.nullcontext()


@functools.cache
def log_once(message: str) -> None:
    """Tell the user what we did to a program that may well be correct.

    This logs, because a warning would raise under ``-W error``.
    """
    _logger.warning("torch_overrides: %s", message)
