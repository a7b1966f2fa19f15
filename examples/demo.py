"""Run save_submodule.py on two ranks, without the patch and with it: ``make demo``."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path


def run(patched: bool) -> subprocess.CompletedProcess[str]:
    print(f"== {'with' if patched else 'without'} torch_overrides", flush=True)
    launch = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    environment = {**os.environ, "TORCH_OVERRIDES": str(int(patched)), "OMP_NUM_THREADS": "1"}
    environment.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    script = Path(__file__).with_name("save_submodule.py")
    done = subprocess.run(
        [sys.executable, *launch.split(), str(script)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    for line in done.stdout.splitlines():
        if line.startswith(("saved", "train", "reloaded")):
            print(line)
    return done


if __name__ == "__main__":
    stock, patched = run(patched=False), run(patched=True)
    if patched.returncode:
        sys.exit(patched.stderr)
    if stock.returncode == 0:
        print("This torch has the fix itself.", file=sys.stderr)
    elif "_is_root" not in stock.stdout:
        sys.exit(f"Expected stock torch's _is_root error.\n{stock.stderr}")
