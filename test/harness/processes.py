"""Run Python in fresh interpreters."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


def run(*arguments, python=sys.executable, cwd=ROOT, check=True, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TORCH_OVERRIDES"}
    done = subprocess.run(
        [python, *map(str, arguments)],
        env={**environment, **variables},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]
    return done


def run_code(code, **options):
    return run("-c", textwrap.dedent(code), **options)
