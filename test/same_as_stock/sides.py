"""Start an interpreter for each side, and in it, two gloo ranks that run the programs."""

import datetime
import faulthandler
import gc
import importlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch.distributed as dist

from . import trace

ROOT = Path(__file__).resolve().parents[2]
WORLD_SIZE = 2
SECONDS_PER_COLLECTIVE = 60
SECONDS_PER_PROGRAM = 120


def run_both_sides(module, names, timeout):
    """Run ``python -m module``, which calls ``run_side``, on stock torch and with the overrides.

    Returns a dictionary for each side, from a program's name to the traces of its ranks.
    """
    with ThreadPoolExecutor() as pool:
        stock = pool.submit(_start_side, module, names, timeout, has_overrides=False)
        ours = pool.submit(_start_side, module, names, timeout, has_overrides=True)
        return stock.result(), ours.result()


def _start_side(module, names, timeout, has_overrides):
    # The checkout goes on PYTHONPATH because TORCH_OVERRIDES=1 imports the package at start-up,
    # and must not find another copy that is installed.
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    path = [str(ROOT), str(ROOT / "test"), *(os.path.abspath(each) for each in inherited if each)]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(path),
        "PYTHONHASHSEED": "0",
        "TORCH_OVERRIDES": "1" if has_overrides else "",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        done = subprocess.run(
            [sys.executable, "-m", module, results, *names],
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )
        side = "with the overrides" if has_overrides else "on stock torch"
        assert done.returncode == 0, f"{module} failed {side}:\n{done.stdout[-5000:]}"
        return json.loads(results.read_text())


def let_fsdp2_train_on_cpu():
    """Fill the gaps that old releases of FSDP2 have on the CPU, on both sides alike.

    The shims are loaded under another package name, which bypasses the ``__init__.py`` files that
    would apply the overrides.
    """
    for name, folder in (("shims", ""), ("shims.selfcheck", "selfcheck")):
        sys.modules[name] = alias = types.ModuleType(name)
        alias.__path__ = [str(ROOT / "torch_overrides" / folder)]
    importlib.import_module("shims.selfcheck.ranks").let_fsdp2_train_on_cpu()


def is_stock_side():
    return not os.environ["TORCH_OVERRIDES"]


def run_side(programs, *, reuse_ranks, prepare_rank=lambda: None):
    """Run those of ``programs``, a dictionary of functions, that the command line names.

    Each pair of ranks works in an empty directory that they share. With ``reuse_ranks``, they run
    one program after another, and are replaced only after an error.
    """
    results_file, *names = sys.argv[1:]
    _check_side()
    gc.freeze()  # or each collection on a rank goes through all of torch
    results = {}
    while waiting := [name for name in names if name not in results]:
        batch = waiting if reuse_ranks else waiting[:1]
        results |= _run_on_new_ranks({name: programs[name] for name in batch}, prepare_rank)
    Path(results_file).write_text(json.dumps(results))


def _check_side():
    """Two runs of the same thing would agree too, and prove nothing."""
    package = sys.modules.get("torch_overrides")
    if is_stock_side():
        assert package is None, "The stock side has imported torch_overrides."
        return
    assert package is not None, "TORCH_OVERRIDES=1 did not import the package. Is it installed?"
    assert Path(package.__file__).resolve().parents[1] == ROOT, f"{package} is another copy."
    assert any(each.active for each in package.status().values()), "No override is active."


def _run_on_new_ranks(programs, prepare_rank):
    """Return the traces of the programs up to the first that fails, and of that one."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            multiprocessing.get_context("fork").Process(
                target=_rank_main, args=(rank, folder, programs, prepare_rank)
            )
            for rank in range(WORLD_SIZE)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()  # each rank has a timeout of its own
        results = {}
        for index, name in enumerate(programs):
            results[name] = [
                _read_trace(folder, rank, index, process.exitcode)
                for rank, process in enumerate(processes)
            ]
            if any(line.startswith(trace.ERROR) for lines in results[name] for line in lines):
                break
        return results


def _read_trace(folder, rank, index, exit_code):
    file = folder / f"{rank}.{index}.json"
    if file.exists():
        return json.loads(file.read_text())
    output = (folder / f"{rank}.log").read_text(errors="replace")[-4000:]
    return [f"{trace.ERROR}: it crashed or timed out (exit code {exit_code}), after:\n{output}"]


def _rank_main(rank, folder, programs, prepare_rank):
    os.chdir(folder)
    log = os.open(f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    faulthandler.enable()
    faulthandler.dump_traceback_later(SECONDS_PER_PROGRAM, exit=True)
    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=WORLD_SIZE,
        timeout=datetime.timedelta(seconds=SECONDS_PER_COLLECTIVE),
    )
    prepare_rank()
    trace.record_collectives()
    for index, program in enumerate(programs.values()):
        faulthandler.dump_traceback_later(SECONDS_PER_PROGRAM, exit=True)
        trace.lines.clear()
        file = folder / f"{rank}.{index}.json"
        try:
            program()
            _check_side()
        except Exception:
            file.write_text(json.dumps([f"{trace.ERROR}:\n{traceback.format_exc()}"]))
            os._exit(1)  # at once, which also ends the other rank's wait for this one
        file.write_text(json.dumps(trace.lines))
        dist.barrier()
    os._exit(0)  # without waiting for the threads that a library has left behind
