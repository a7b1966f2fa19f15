"""Order work between device streams. Each use has a race in the suite that needs it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


def order_streams(*, first: Iterable[Any], then: Iterable[Any]) -> None:
    """Have what is queued on ``then`` from now on wait for what ``first`` holds so far."""
    earlier = list(first)
    for later in then:
        for stream in earlier:
            if stream is not later:
                later.wait_stream(stream)
