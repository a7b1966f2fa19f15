"""Move the patch series between patches/ and a scratch git tree of the installed torch.

unpack DIR   make the tree, one commit per patch; PYTHONPATH=DIR runs it
export DIR   write the tree's commits back to patches/
test [N...]  test patch N alone, or `all` together; by default each alone and then all

To move the series to a new release, unpack it on the old one, apply those commits to the new one
with `git am -3`, export, and raise BASE_RELEASE.
"""

from __future__ import annotations

import argparse
import difflib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PATCHES = ROOT / "patches"
BASE_RELEASE = "2.16.0"
EDITABLE = ("torch", "distributed", "fsdp")
ALL = "all"
NEAREST_TESTS = ["test/fsdp1", "test/fsdp2", "test/core/test_entry.py", "test/patching"]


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


def unpack(tree: Path, numbers: Sequence[int] | None = None) -> None:
    copy_torch(tree)
    for number in numbers or numbers_in(ALL):
        patch = series()[number - 1]
        if not apply(tree, patch):
            sys.exit(f"{patch.name} does not apply to torch {release()}; it is for {BASE_RELEASE}")
        print(f"{tree} holds torch {release()} and {patch.name}", flush=True)


def choices() -> list[str]:
    return [*(str(number) for number in numbers_in(ALL)), ALL]


def numbers_in(choice: str) -> list[int]:
    return list(range(1, len(series()) + 1)) if choice == ALL else [int(choice)]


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


def pytest(tree: Path | None, *arguments: str | Path, **variables: str) -> str:
    """Run on the torch in ``tree``, or else on the installed one. Returns pytest's totals."""
    # Without the checkout itself, which would hide the installed wheel from the tests of it.
    paths = os.pathsep.join(str(each) for each in (tree, ROOT / "test") if each is not None)
    environment = {**os.environ, "PYTHONPATH": paths, **variables}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or every rank compiles the copy again
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *map(str, arguments)]
    done = subprocess.run(command, env=environment, cwd=ROOT, text=True, stdout=subprocess.PIPE)
    if tree is not None:
        print(done.stdout, flush=True)
        if done.returncode:
            sys.exit(1)
    return done.stdout.strip().splitlines()[-1]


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


def test_own_tests(tree: Path) -> None:
    """The tests that the patches bring must all pass with them, and all fail without."""
    files = [
        tree / name for name in git(tree, "diff", "--name-only", "base", "test").stdout.split()
    ]
    apart: list[str | Path] = [
        "--rootdir",
        tree,
        "--config-file",
        os.devnull,
        "-p",
        "no:cacheprovider",
    ]
    arguments = [*apart, "-p", "harness.upstream", *files]
    if "skipped" in pytest(tree, *arguments, TEST_TARGET="patched"):
        sys.exit("A skipped test is not a passed one.")
    totals = pytest(None, *arguments, TEST_TARGET="patched")
    print(f"Without the patch: {totals}", flush=True)
    if "failed" not in totals or "passed" in totals:
        sys.exit("Every test of a patch must fail without it.")


def test(choice: str, own_tests_only: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder, "tree")
        unpack(tree, numbers_in(choice))
        check_format(tree)
        test_own_tests(tree)
        if not own_tests_only:
            pytest(tree, "-m", "not libraries", TEST_TARGET="patched")
            # Each patch is among all of them, so alone it meets only the tests nearest to it.
            pytest(tree, *([] if choice == ALL else NEAREST_TESTS), TEST_TARGET="overrides")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name in ("unpack", "export"):
        commands.add_parser(name).add_argument("directory", type=Path)
    testing = commands.add_parser("test")
    testing.add_argument("choices", nargs="*", type=str.lower, metavar="N")
    testing.add_argument("--own-tests-only", action="store_true", help="leave out our suite")
    arguments = parser.parse_args()
    if arguments.command == "test":
        if not set(arguments.choices) <= set(choices()):
            parser.error(f"N must be one of {', '.join(choices())}")
        for choice in arguments.choices or choices():
            test(choice, arguments.own_tests_only)
    elif arguments.command == "unpack":
        unpack(arguments.directory.resolve())
    else:
        export(arguments.directory.resolve())


if __name__ == "__main__":
    main()
