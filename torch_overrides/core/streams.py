"""Order work between device streams. For each use, a test has a race that fails without it."""

from __future__ import annotations

from collections.abc import Iterable

import torch


def order_streams(*, first: Iterable[torch.Stream], then: Iterable[torch.Stream]) -> None:
    """Have future work on the streams ``then`` wait for the work now queued on ``first``."""
    earlier = list(first)
    for later in then:
        for stream in earlier:
            if stream is not later:
                later.wait_stream(stream)
