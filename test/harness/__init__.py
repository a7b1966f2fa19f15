"""Choose the target before torch is imported: see CONTRIBUTING.md for the three of them."""

import os
import sys

TARGET = os.environ.get("TEST_TARGET", "overrides")
if TARGET not in ("overrides", "stock", "patched"):
    raise ValueError(f"TEST_TARGET must be overrides, stock or patched, not {TARGET!r}")

os.environ["TORCH_OVERRIDES"] = "1" if TARGET == "overrides" else "0"
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("DISTRIBUTED_TESTS_DEFAULT_TIMEOUT", "180")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

import torch_overrides  # noqa: E402

if TARGET == "overrides":
    torch_overrides.apply(strict=True)
elif TARGET == "stock":
    from .stock import use_torchs_nearest_calls

    use_torchs_nearest_calls()
