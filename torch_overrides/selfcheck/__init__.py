"""``python -m torch_overrides check``: the faults on two ranks, without and with the patches."""

from __future__ import annotations

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from .. import __version__
from ..patching.activation import import_fsdp
from .ranks import WORLD_SIZE, backend_for

_TIMEOUT_SECONDS = 240


def check(device_type: str = "cpu") -> int:
    """Print the table. Returns 0 only if every fault is gone with the patches."""
    import_fsdp()
    if device_type == "cuda" and not torch.cuda.device_count():
        print(
            f"torch {torch.__version__} finds no GPU, so --device cuda cannot run.", file=sys.stderr
        )
        return 2
    print(_versions(device_type), flush=True)
    stock, _ = _run_ranks(False, device_type)
    patched, errors = _run_ranks(True, device_type)
    names = list(dict.fromkeys([*stock, *patched]))
    width = max(map(len, names), default=0)
    print(f"{'':{width}}  {'without':14}with the patches")
    for name in names:
        print(
            f"{name:{width}}  {stock.get(name, 'did not run'):14}{patched.get(name, 'did not run')}"
        )
    remaining = [name for name in names if patched.get(name) != "ok"]
    if remaining or not names:
        print(errors, file=sys.stderr)
        print(
            f"{len(remaining)} of {len(names)} faults remain."
            if names
            else "The ranks did not start."
        )
        print("See `python -m torch_overrides status`.")
        return 1
    print("No fault remains.")
    return 0


def _versions(device_type: str) -> str:
    """Return the versions and devices that a bug report needs."""
    backend = backend_for(device_type, WORLD_SIZE)
    facts = [
        f"torch_overrides {__version__}, torch {torch.__version__}, Python "
        f"{platform.python_version()}, {platform.system()} {platform.machine()}",
        f"{WORLD_SIZE} ranks on {device_type}, {backend}",
    ]
    if device_type == "cuda":
        gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(0)}"
        facts.append(f"{gpus}, CUDA {torch.version.cuda}")
    if backend == "nccl":
        facts.append(f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}")
    return "\n".join(facts)


def _run_ranks(patched: bool, device_type: str = "cpu") -> tuple[dict[str, str], str]:
    """Return rank 0's verdicts and the ranks' error output."""
    environment = {**os.environ, "TORCH_OVERRIDES": str(int(patched)), "OMP_NUM_THREADS": "1"}
    if device_type == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""  # never disturb a job on this machine's GPUs
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        command = [sys.executable, "-m", f"{__package__}.faults", folder, device_type]
        ranks = [
            subprocess.Popen([*command, str(rank)], env=environment, stdout=log, stderr=log)
            for rank in range(WORLD_SIZE)
        ]
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        try:
            while time.monotonic() < deadline:
                codes = [rank.poll() for rank in ranks]
                if None not in codes or any(codes):
                    break
                time.sleep(0.1)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        verdicts = Path(folder, "verdicts.json")
        log.seek(0)
        return json.loads(verdicts.read_text()) if verdicts.exists() else {}, log.read()[-3000:]
