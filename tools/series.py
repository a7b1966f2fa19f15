"""Move the patch series between patches/ and a scratch git tree of the installed torch.

unpack DIR   make the tree, one commit per patch; PYTHONPATH=DIR runs it
export DIR   write the tree's commits back to patches/
test         run the suite on a patched torch, with the overrides off
"""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PATCHES = ROOT / "patches"
BASE_RELEASE = "2.16.0"
EDITABLE = ("torch", "distributed", "fsdp")


def git(tree: Path, *arguments: str | Path, check: bool = True) -> subprocess.CompletedProcess[str]:
    identity = ["-c", "user.name=torch_overrides", "-c", "user.email=patches@example.invalid"]
    # The user's own diff and signing settings must not change the exported files.
    environment = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", *identity, "-C", str(tree), *map(str, arguments)]
    return subprocess.run(command, env=environment, check=check, text=True, stdout=subprocess.PIPE)


def release() -> str:
    return importlib.metadata.version("torch").split("+")[0]


def series() -> list[Path]:
    return [PATCHES / name for name in (PATCHES / "series").read_text().split()]


def copy_torch(tree: Path) -> None:
    """Copy FSDP's sources and link the rest, which is gigabytes."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit("torch is not installed in this environment")
    if tree.exists() and any(tree.iterdir()):
        sys.exit(f"{tree} is not empty; export or delete it first")
    source, target = Path(spec.origin).parent, tree / "torch"
    links = []
    for step in EDITABLE[1:]:
        target.mkdir(parents=True)
        for entry in source.iterdir():
            if entry.name not in (step, "__pycache__"):
                (target / entry.name).symlink_to(entry)
                links.append(f"/{(target / entry.name).relative_to(tree)}")
        source, target = source / step, target / step
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
    git(tree, "init", "--quiet", "--initial-branch=series")
    (tree / ".git/info").mkdir(exist_ok=True)
    (tree / ".git/info/exclude").write_text("\n".join(["__pycache__/", ".*_cache/", *links, ""]))
    git(tree, "add", "--all")
    git(tree, "commit", "--quiet", "--message", f"torch {release()}")
    git(tree, "tag", "base")


def apply(tree: Path, patch: Path) -> bool:
    if git(tree, "am", "--quiet", "--keep-non-patch", patch, check=False).returncode == 0:
        return True
    git(tree, "am", "--abort")
    return False


def unpack(tree: Path) -> None:
    copy_torch(tree)
    for patch in series():
        if not apply(tree, patch):
            sys.exit(f"{patch.name} does not apply to torch {release()}; it is for {BASE_RELEASE}")
    print(f"{tree} holds torch {release()} and {len(series())} commits")


def export(tree: Path, destination: Path = PATCHES) -> None:
    if git(tree, "status", "--porcelain").stdout:
        sys.exit(f"{tree} has uncommitted changes")
    with tempfile.TemporaryDirectory() as folder:
        options = ["--zero-commit", "--no-signature", "--quiet", "--output-directory", folder]
        git(tree, "format-patch", *options, "base")
        written = sorted(Path(folder).iterdir())
        for old in destination.glob("*.patch"):
            old.unlink()
        for patch in written:
            shutil.copy(patch, destination)
    (destination / "series").write_text("".join(f"{patch.name}\n" for patch in written))


def run_tests(tree: Path, *arguments: str | Path, **variables: str) -> None:
    environment = {**os.environ, "PYTHONPATH": str(tree), "OMP_NUM_THREADS": "1", **variables}
    environment.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or every rank compiles the copy again
    command = [sys.executable, "-m", "pytest", "-q", *map(str, arguments)]
    if subprocess.run(command, env=environment, cwd=ROOT).returncode:
        sys.exit(1)


def test_patched(tree: Path, count: int, markers: str) -> None:
    print(f"== torch {release()} with the first {count} patches, overrides off", flush=True)
    own_tests: list[str | Path] = [
        "--rootdir",
        tree,
        "--config-file",
        os.devnull,
        "-p",
        "no:cacheprovider",
    ]
    run_tests(tree, *own_tests, tree / "test", TORCH_OVERRIDES="0")
    run_tests(tree, "-m", markers, TEST_TARGET="patched", TEST_PATCHES=str(count))


def test(only_first: bool) -> None:
    """Test each prefix of the series, then the overrides on top of it."""
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder, "tree")
        copy_torch(tree)
        for count, patch in enumerate(series()[:1] if only_first else series(), start=1):
            if not apply(tree, patch):
                sys.exit(f"{patch.name} does not apply to torch {release()}")
            test_patched(tree, count, "patch" if only_first else "not libraries")
        if not only_first:
            print("== the whole series, overrides on", flush=True)
            run_tests(tree, "-m", "not libraries and not standalone", TEST_TARGET="overrides")
        stand_down = ["test/package/test_series.py", "-k", "stand_down"]
        run_tests(tree, *stand_down, TEST_TARGET="overrides", TEST_PATCHES=str(count))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name in ("unpack", "export"):
        commands.add_parser(name).add_argument("directory", type=Path)
    commands.add_parser("test").add_argument(
        "--only-first", action="store_true", help="the first patch's own tests alone"
    )
    arguments = parser.parse_args()
    if arguments.command == "test":
        test(arguments.only_first)
    else:
        {"unpack": unpack, "export": export}[arguments.command](arguments.directory.resolve())


if __name__ == "__main__":
    main()
