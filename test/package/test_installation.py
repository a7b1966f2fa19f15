"""The wheel, the sdist and a git URL, installed outside the checkout."""

import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from harness.docs import python_blocks
from harness.processes import ROOT, TORCHRUN, run, run_code

pytestmark = pytest.mark.standalone
IS_IMPORTED = "import sys; print('torch_overrides' in sys.modules, 'torch' in sys.modules)"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    clone = folder / "clone"
    shutil.copytree(
        ROOT,
        clone,
        ignore=shutil.ignore_patterns(".*", "test", "build", "*.egg-info", "__pycache__"),
    )
    for command in (
        "init",
        "add --all",
        "-c user.name=test -c user.email=test@example.invalid commit -m test",
    ):
        subprocess.run(["git", *command.split()], cwd=clone, check=True, capture_output=True)
    run("-m", "build", "--no-isolation", "--outdir", folder, clone)
    return {
        "wheel": next(folder.glob("*.whl")),
        "sdist": next(folder.glob("*.tar.gz")),
        "git": f"git+{clone.as_uri()}",
    }


def install(source, folder):
    """Make an environment that borrows this one's torch but not its copy of the package."""
    run("-m", "venv", "--without-pip", folder / "env")
    (site,) = folder.glob("env/lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = {"python": folder / "env/bin/python", "cwd": folder}
    flags = ["--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"]
    run("-m", "pip", "install", *flags, source, **options)
    assert (site / "torch_overrides/py.typed").exists()
    return options


@pytest.mark.parametrize(
    "kind", ["wheel", *(pytest.param(kind, marks=pytest.mark.slowest) for kind in ("sdist", "git"))]
)
def test_status_and_the_switch(kind, sources, tmp_path):
    options = install(sources[kind], tmp_path)
    location = run_code("import torch_overrides; print(torch_overrides.__file__)", **options).stdout
    assert tmp_path in Path(location).parents
    assert re.search("fsdp1_root +active", run("-m", "torch_overrides", "status", **options).stdout)
    for value, imported in (
        ({}, False),
        ({"TORCH_OVERRIDES": "0"}, False),
        ({"TORCH_OVERRIDES": "On"}, True),
    ):
        assert run_code(IS_IMPORTED, **options, **value).stdout.split() == [str(imported), "False"]
    unclear = run_code(IS_IMPORTED, TORCH_OVERRIDES="2", **options)
    assert "not understood" in unclear.stderr and unclear.stdout.startswith("False")


def test_the_switch_when_wrapt_is_in_a_later_site_directory(sources, tmp_path):
    options = install(sources["wheel"], tmp_path)
    (borrowed,) = tmp_path.glob("env/lib/python*/site-packages/borrowed.pth")
    borrowed.rename(borrowed.with_name("zzz_after_ours.pth"))
    done = run_code(IS_IMPORTED, TORCH_OVERRIDES="1", **options)
    assert (done.stdout.split(), done.stderr) == (["True", "False"], "")


@pytest.mark.slowest
@pytest.mark.needs("root_fault")
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_the_readmes_program_and_its_fix(kind, sources, tmp_path):
    options = install(sources[kind], tmp_path)
    program, fix, *_ = python_blocks((ROOT / "README.md").read_text())
    start = "import torch\ndevice = torch.device('cpu')\n"
    start += "torch.distributed.init_process_group('gloo')\n"
    end = "torch.distributed.destroy_process_group()\n"
    (tmp_path / "broken.py").write_text(start + program + end)
    (tmp_path / "fixed.py").write_text(start + fix + program + end)
    broken = run(*TORCHRUN, "broken.py", check=False, **options)
    assert broken.returncode and "`_is_root` should not have been set yet" in broken.stderr
    run(*TORCHRUN, "fixed.py", **options)


@pytest.mark.slow
def test_check_from_the_wheel(sources, tmp_path):
    table = run("-m", "torch_overrides", "check", **install(sources["wheel"], tmp_path)).stdout
    assert (
        "wrong values  ok" in table and "raises        ok" in table and "No fault remains" in table
    )


@pytest.mark.slow
def test_the_switch_reaches_launched_processes(tmp_path):
    script = tmp_path / "unedited.py"
    script.write_text(
        "import multiprocessing, sys\n"
        "def report():\n"
        "    import torch.distributed.fsdp\n"
        "    print(sys.modules['torch_overrides'].status()['fsdp1_root'].state)\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process(target=report).start()\n"
    )
    assert run(*TORCHRUN, script, cwd=tmp_path, TORCH_OVERRIDES="1").stdout.count("active") == 2
