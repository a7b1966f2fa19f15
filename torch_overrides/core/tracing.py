"""Show what we do that stock torch would not: in the debug log, and in torch's profiler."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator

import torch

from .unit import Unit

_logger = logging.getLogger("torch_overrides")


@contextlib.contextmanager
def recorded(action: str, subject: str) -> Iterator[None]:
    label = f"torch_overrides::{action} ({subject})"
    _logger.debug("%s", label)
    with torch.profiler.record_function(label):
        yield


def recording_adoption(
    unit: Unit, was_initialised: bool
) -> contextlib.AbstractContextManager[None]:
    """Stock torch initialises the other inner units too, so those are no news."""
    is_news = was_initialised and not unit.nesting.is_adopted
    return recorded("adopt", unit.path) if is_news else contextlib.nullcontext()


@functools.cache
def log_once(message: str) -> None:
    """Tell a program that may be correct what we did. Under ``-W error`` a warning would raise."""
    _logger.warning("torch_overrides: %s", message)
