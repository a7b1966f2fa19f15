"""Copy common_fsdp.py and its licence from the installed torch into git-ignored test/vendor/."""

import hashlib
import importlib
import importlib.metadata
import shutil
import sys
import warnings
from pathlib import Path

import torch

TEST = Path(__file__).resolve().parents[1]
CHECKSUMS = TEST / "common_fsdp.sha256"
VERSION = torch.__version__.split("+")[0]


def verify(source, version, checksums=CHECKSUMS):
    listed = dict(reversed(line.split()) for line in checksums.read_text().splitlines())
    digest = hashlib.sha256(source.read_bytes()).hexdigest()
    if version not in listed:
        warnings.warn(
            f"torch {version} is not in {checksums.name}; add: {digest}  {version}", stacklevel=2
        )
    elif digest != listed[version]:
        raise RuntimeError(f"{source} is not the file that torch {version} ships. Reinstall torch.")


def load_common_fsdp():
    source = Path(torch.__file__).parent / "testing/_internal/common_fsdp.py"
    folder = TEST / "vendor" / VERSION
    folder.mkdir(parents=True, exist_ok=True)
    copy = folder / source.name
    if not copy.exists() or copy.read_bytes() != source.read_bytes():
        shutil.copyfile(source, copy)
        (folder / "LICENSE").write_text(_licence(), encoding="utf-8")
    verify(copy, VERSION)
    sys.path.insert(0, str(folder))
    return importlib.import_module("common_fsdp")


def _licence():
    installed = importlib.metadata.distribution("torch")
    return installed.read_text("licenses/LICENSE") or installed.read_text("LICENSE")
