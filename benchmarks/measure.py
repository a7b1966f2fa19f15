"""Paired, interleaved timing, and exact counts of calls, collectives and bytes."""

from __future__ import annotations

import contextlib
import gc
import itertools
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

import torch_overrides

RESAMPLES = 1000
MEASURED = "measured action"

Action = Callable[[], object]
Setup = Callable[[], contextlib.AbstractContextManager[Action]]
"""Prepares one side of a comparison, untimed, and yields what to time."""


@contextlib.contextmanager
def overrides(active: bool) -> Iterator[None]:
    if not active:
        torch_overrides.revert()
    try:
        yield
    finally:
        torch_overrides.apply()


def built(build: Callable[[], Action], active: bool = True) -> Setup:
    """Shard anew for each measurement: after a ``revert()``, every earlier model is stock's."""

    @contextlib.contextmanager
    def setup() -> Iterator[Action]:
        with overrides(active):
            action = build()
            for _ in range(2):  # the first pass initialises FSDP, and the second prefetches
                action()
            yield action

    return setup


def ours_and_stock(build: Callable[..., Action], *args: Any) -> tuple[Setup, Setup]:
    return built(lambda: build(*args)), built(lambda: build(*args), active=False)


def warmed(action: Action) -> Setup:
    """For a comparison that has the overrides on for both sides."""
    return built(lambda: action)


def seconds(setup: Setup, repeats: int) -> float:
    with setup() as action:
        gc.collect()
        gc.disable()  # a collection would land on one side by chance
        try:
            if dist.get_backend() != "fake":
                dist.barrier()
            start = time.perf_counter()
            for _ in range(repeats):
                action()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            return (time.perf_counter() - start) / repeats
        finally:
            gc.enable()


def time_ratio(ours: Setup, baseline: Setup, pairs: int, repeats: int = 1) -> str:
    """Return the median ratio, its quartiles and standard error, and the baseline's median."""
    ratios, base_times = [], []
    gc.collect()  # an earlier benchmark's units would count as alive
    gc.freeze()  # keeps the collection before each timing short
    for pair in range(pairs):
        order = [ours, baseline][:: 1 if pair % 2 else -1]
        taken = {setup: seconds(setup, repeats) for setup in order}
        ratios.append(taken[ours] / taken[baseline])
        base_times.append(taken[baseline])
    gc.unfreeze()
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    error = statistics.stdev(
        statistics.median(random.choices(ratios, k=pairs)) for _ in range(RESAMPLES)
    )
    baseline_ms = statistics.median(base_times) * 1e3
    return f"{median:.3f}x ± {error:.3f} ({low:.2f} to {high:.2f}) of {baseline_ms:,.3g} ms"


def python_calls(setup: Setup) -> int:
    count = 0

    def profile(_frame: Any, event: str, _arg: Any) -> None:
        nonlocal count
        count += event == "call"

    # On one thread, so that the calls made in backward are seen on a GPU too.
    with setup() as action, torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(profile)
        action()
        sys.setprofile(None)
    return count


def _events(setup: Setup, **options: Any) -> list[Any]:
    """Return the profiler's events for one action, in order."""
    # An earlier action is profiled too: the profiler cannot size a freed block that it did not see.
    with setup() as action, torch.autograd.profiler.profile(**options) as profiler:
        action()
        with torch.autograd.profiler.record_function(MEASURED):
            action()
    results: Any = profiler.kineto_results
    events = sorted(results.events(), key=lambda event: event.start_ns())
    return list(itertools.dropwhile(lambda event: event.name() != MEASURED, events))


def collectives(setup: Setup) -> list[str]:
    return [event.name() for event in _events(setup) if event.name().startswith("c10d::")]


def peak_bytes(setup: Setup) -> int:
    """Return the most tensor bytes that the action holds at once, above what it began with."""
    events = _events(setup, profile_memory=True)
    sizes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return max(itertools.accumulate(sizes), default=0)


def report(title: str, baseline: str, result: str) -> None:
    if dist.get_backend() == "fake":
        title += f" (simulated, {dist.get_world_size():,} ranks)"
    if dist.get_rank() == 0:
        print(f"| {title} | {baseline} | {result} |", flush=True)


def ratio(ours: float, baseline: float, unit: str = "") -> str:
    scale, digits = (2**20, 2) if unit == "MiB" else (1, 0)
    amounts = " against ".join(f"{each / scale:,.{digits}f}" for each in (ours, baseline))
    return f"{ours / baseline:.3f}x ({amounts} {unit})"
