"""Tell a program that may be correct what we did. Under ``-W error`` a warning would break it."""

from __future__ import annotations

import functools
import logging

_logger = logging.getLogger("torch_overrides")


@functools.cache
def log_once(message: str) -> None:
    _logger.warning("torch_overrides: %s", message)
