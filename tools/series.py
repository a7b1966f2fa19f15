"""Move the patch series between patches/ and a scratch git tree of the installed torch.

unpack DIR   make the tree, one commit per patch; PYTHONPATH=DIR runs it
export DIR   write the tree's commits back to patches/
test [N...]  test each prefix, or those of N patches, with the overrides off and then on
"""

from __future__ import annotations

import argparse
import contextlib
import difflib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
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
    if tree.exists() and any(tree.iterdir()):
        sys.exit(f"{tree} is not empty; export or delete it first")
    # By its distribution, since the torch that would be imported may be such a copy itself.
    source = Path(str(importlib.metadata.distribution("torch").locate_file("torch")))
    target = tree / "torch"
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


def unpack(tree: Path, count: int | None = None) -> None:
    copy_torch(tree)
    patches = series()[:count]
    for patch in patches:
        if not apply(tree, patch):
            sys.exit(f"{patch.name} does not apply to torch {release()}; it is for {BASE_RELEASE}")
    print(f"{tree} holds torch {release()} and {len(patches)} of the patches", flush=True)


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


def reformatted_lines(source: str) -> list[str]:
    """Ruff's default of 88 columns is PyTorch's."""
    command = [sys.executable, "-m", "ruff", "format", "--isolated", "-"]
    done = subprocess.run(command, input=source, text=True, stdout=subprocess.PIPE, check=True)
    diff = difflib.unified_diff(source.splitlines(), done.stdout.splitlines(), n=0)
    return [line for line in list(diff)[2:] if not line.startswith("@@")]


def check_format(tree: Path) -> None:
    """Allow what ruff would change in torch's own lines, since PyTorch pins another release."""
    for name in git(tree, "diff", "--name-only", "base").stdout.split():
        is_new = not git(tree, "ls-tree", "base", name).stdout
        before = "" if is_new else git(tree, "show", f"base:{name}").stdout
        if reformatted_lines((tree / name).read_text()) != reformatted_lines(before):
            sys.exit(f"{name} needs `ruff format --isolated`")


@contextlib.contextmanager
def patched_torch(count: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder, "tree")
        unpack(tree, count)
        check_format(tree)
        yield tree


def test_root_fix() -> None:
    with patched_torch(1) as tree:
        run_tests(tree, "-m", "patch and not series", TEST_TARGET="patched", TEST_PATCHES="1")


def test_prefix(count: int) -> None:
    with patched_torch(count) as tree:
        apart = ["--rootdir", str(tree), "--config-file", os.devnull, "-p", "no:cacheprovider"]
        its_tests = git(tree, "diff", "--name-only", "HEAD~", "test").stdout.strip()
        run_tests(tree, *apart, tree / its_tests, TORCH_OVERRIDES="0")
        run_tests(tree, "-m", "not libraries", TEST_TARGET="patched", TEST_PATCHES=str(count))
        run_tests(tree, TEST_TARGET="overrides")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name in ("unpack", "export"):
        commands.add_parser(name).add_argument("directory", type=Path)
    test = commands.add_parser("test")
    test.add_argument("counts", nargs="*", type=int, metavar="N")
    test.add_argument(
        "--only-first", action="store_true", help="only the root tests, on the first patch"
    )
    arguments = parser.parse_args()
    if arguments.command == "test" and arguments.only_first:
        test_root_fix()
    elif arguments.command == "test":
        prefixes = range(1, len(series()) + 1)
        if not set(arguments.counts) <= set(prefixes):
            parser.error(f"N must be from 1 to {len(prefixes)}, the number of patches")
        for count in arguments.counts or prefixes:
            test_prefix(count)
    elif arguments.command == "unpack":
        unpack(arguments.directory.resolve())
    else:
        export(arguments.directory.resolve())


if __name__ == "__main__":
    main()
