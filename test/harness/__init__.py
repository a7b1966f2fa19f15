"""Choose the target before torch is imported: see CONTRIBUTING.md for the three of them.

With TEST_DEVICE=cuda the ranks use NCCL if each has a GPU, and otherwise gloo on shared ones.
TEST_NCCL=1 forces NCCL on a shared GPU, through NCCL_HOSTID, which NCCL does not support.
TEST_TRL=1 adds the tests of TRL and timm, as `make matrix` does.
"""

import contextlib
import os
import sys


def _choice(variable, *choices):
    value = os.environ.get(variable, "").strip().lower() or choices[0]
    if value not in choices:
        raise SystemExit(f"{variable} must be one of {', '.join(choices)}, not {value!r}")
    return value


TARGET = _choice("TEST_TARGET", "overrides", "stock", "patched")
DEVICE_TYPE = _choice("TEST_DEVICE", "cpu", "cuda")
FORCES_NCCL = _choice("TEST_NCCL", "0", "1") == "1"
IS_QUICK = _choice("TEST_QUICK", "0", "1") == "1"
RUNS_TRL = _choice("TEST_TRL", "0", "1") == "1"
CHECKS_STREAMS = _choice("TEST_STREAMS", "0", "1") == "1"

if DEVICE_TYPE == "cpu":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
if FORCES_NCCL:
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
os.environ["TORCH_OVERRIDES"] = "1" if TARGET == "overrides" else "0"
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("DISTRIBUTED_TESTS_DEFAULT_TIMEOUT", "180")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
# On few cores, gloo's polling thread interrupts the thread whose lock it then spins on. Linux's
# batch policy, which ranks inherit, stops that. It is only for speed, so a refusal does no harm.
with contextlib.suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import torch_overrides  # noqa: E402

if TARGET == "overrides":
    torch_overrides.apply(strict=True)
else:
    from .stock import use_torchs_nearest_calls

    use_torchs_nearest_calls()
