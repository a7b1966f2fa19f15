"""Run the suite on every supported torch, and its other two targets on the series' release.

Each release gets an environment in .matrix/, from PyPI or, with micromamba, from conda-forge.
Library tests run on 2.9.1 and the series, and the `slowest` ones on 2.13.0 and the series.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tools.series import ALL, BASE_RELEASE, ROOT, choices

DEVELOPMENT_RELEASE = "2.13.0"
ON_SIMULATED_STREAMS = [
    "test/core/test_entry.py",
    "test/features/test_calls.py",
    "test/features/test_methods.py",
    "test/features/test_freshness.py",
    "test/features/test_averaging.py",
    "test/features/test_make_root.py",
]
VERSIONS = ["2.2.2", "2.4.1", "2.6.0", "2.9.1", "2.11.0", DEVELOPMENT_RELEASE, BASE_RELEASE]
# conda-forge has CPU builds of these; PyPI's need gigabytes of CUDA libraries.
ON_CONDA_FORGE = {"2.4.1", "2.6.0", "2.9.1"}
PYTEST = ["-m", "pytest", "-q", "--tb=short", "--show-capture=no"]
CORE = ["-m", "not libraries and not slowest"]
LIBRARIES = ["accelerate", "lightning", "peft", "transformers"]
OLDER_WITH_LIBRARIES = "2.9.1"
TEST_PACKAGES = [
    "wrapt",
    "pytest",
    "expecttest",
    "hypothesis",
    "setuptools",
    "build",
    "pip",
    "ruff",
]

Results = dict[str, tuple[bool, str]]
"""For each row of the table, whether it passed, and pytest's totals."""


def run(*command: str | Path) -> None:
    subprocess.run(list(map(str, command)), check=True, cwd=ROOT)


def install(python: Path, *packages: str | Path) -> None:
    # With bytecode, since the tests start many interpreters.
    options = ["--quiet", "--compile-bytecode", f"--python={python}"]
    run(sys.executable, "-m", "uv", "pip", "install", *options, *packages)


def prepare(version: str, folder: Path) -> Path:
    """Return the Python of an environment with this torch (``latest`` for the newest release)."""
    python, done = folder / "bin/python", folder / ".installed"
    if done.exists() and version != "latest":
        return python
    packages = [*TEST_PACKAGES, "numpy<2" if version.startswith("2.2.") else "numpy"]
    if version in ON_CONDA_FORGE and shutil.which("micromamba"):
        if not python.exists():
            create = ["micromamba", "create", "--yes", "--quiet", "--channel=conda-forge"]
            run(*create, "--prefix", folder, "python=3.11", f"pytorch-cpu={version}")
    else:
        packages += (
            ["--upgrade-package=torch", "torch"] if version == "latest" else [f"torch=={version}"]
        )
        if not python.exists():
            run(sys.executable, "-m", "uv", "venv", "--quiet", "--python", "3.11", folder)
    install(python, *packages)
    install(python, "--no-deps", "--editable", ROOT)
    done.touch()
    return python


def outcome(*command: str | Path, target: str = "overrides", **variables: str) -> tuple[bool, str]:
    environment = {**os.environ, "TEST_TARGET": target, **variables}
    done = subprocess.run(
        list(map(str, command)), cwd=ROOT, env=environment, text=True, stdout=subprocess.PIPE
    )
    print(done.stdout, flush=True)
    totals = re.findall(r"^\d+ (?:passed|failed).*(?= in )", done.stdout, re.MULTILINE)
    return done.returncode == 0, "; ".join(re.sub(r", \d+ warnings?", "", each) for each in totals)


def test_release(version: str, folder: Path) -> Results:
    print(f"== torch {version}", flush=True)
    python = prepare(version, folder / version)
    selection = ["-m", "not libraries"] if version == DEVELOPMENT_RELEASE else CORE
    results = {version: outcome(python, *PYTEST, *selection)}
    if version == DEVELOPMENT_RELEASE:
        streams = outcome(python, *PYTEST, *CORE, *ON_SIMULATED_STREAMS, TEST_STREAMS="1")
        results[f"{version} streams"] = streams
        install(python, *LIBRARIES, "trl")
        install(python, "--no-deps", "timm")
        results[f"{version} TRL"] = outcome(python, *PYTEST, "-m", "trl", TEST_TRL="1")
    if version == OLDER_WITH_LIBRARIES:
        install(python, *LIBRARIES)
        results[f"{version} libraries"] = outcome(python, *PYTEST, "-m", "libraries")
    if version == BASE_RELEASE:
        # Some of stock torch's faults abort a rank, which needs no stack dump.
        stock = ["-m", "not libraries", "-p", "no:faulthandler"]
        results[f"{version} stock"] = outcome(python, *PYTEST, *stock, target="stock")
        results |= test_patches(ALL, folder)
    return results


def test_patches(choice: str, folder: Path) -> Results:
    python = prepare(BASE_RELEASE, folder / BASE_RELEASE)
    install(python, *LIBRARIES)
    name = f"{BASE_RELEASE} patch {choice}"
    return {name: outcome(python, "tools/series.py", "test", choice)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", default=VERSIONS, help="releases, or 'latest'")
    parser.add_argument(
        "--patches", nargs="*", help="test these patches alone instead, or each and then all"
    )
    parser.add_argument(
        "--folder", type=Path, default=ROOT / ".matrix", help="for the environments"
    )
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    results: Results = {}
    if arguments.patches is None:
        for version in arguments.versions:
            results |= test_release(version, folder)
    else:
        for choice in arguments.patches or choices():
            results |= test_patches(choice, folder)
    for name, (passed, totals) in results.items():
        print(f"{name:18} {'ok' if passed else 'FAILED':7} {totals}")
    return int(not all(passed for passed, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main())
