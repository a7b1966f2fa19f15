"""The overrides stay inside FSDP, but for a short list."""

import json
import os
import re

import pytest

from harness.features import FEATURES
from harness.processes import ROOT, run

pytestmark = pytest.mark.standalone

# Each of these reaches every model in the process. Fewer is better.
ALLOWED = {
    "torch.nn.modules.module.Module.apply",
    "torch.nn.modules.module.Module.load_state_dict",
    "torch.nn.modules.module.Module.state_dict",
    "torch.nn.parameter.Parameter.data",
    "torch.optim.optimizer.Optimizer.add_param_group",
    "torch.optim.optimizer.Optimizer._group_tensors_by_device_and_dtype",
    "torch.nn.utils.clip_grad.clip_grad_norm_",
    "torch.nn.utils.clip_grad_norm_",
}


@pytest.fixture(scope="module")
def footprint():
    path = os.pathsep.join([str(ROOT), str(ROOT / "test")])
    printed = run("test/patching/footprint.py", PYTHONPATH=path).stdout
    return json.loads(printed.splitlines()[-1])  # on some releases gloo prints there too


def without(names, pattern):
    return {name for name in names if not re.match(pattern, name)}


@pytest.mark.slow
def test_what_is_replaced_outside_torch_distributed(footprint):
    wanted = ALLOWED if FEATURES["fsdp2"] else without(ALLOWED, ".*_group_tensors")
    copiers, skip_list = r"copy\._deepcopy_dispatch\[", r"torch\._dynamo\.\w+\.SKIP_DIRS_RE$"
    assert without(footprint["import"], copiers) == wanted
    assert without(footprint["use"], f"{copiers}|{skip_list}") == wanted
    assert without(footprint["revert"], skip_list) == set()


def test_the_readme_lists_just_these():
    section = (ROOT / "README.md").read_text().split("## What the import replaces")[1]
    first_column = re.findall(r"^\| (.*?) \|", section.split("\n## ")[0], re.MULTILINE)
    listed = set(re.findall("`(.*?)`", " ".join(first_column)))
    # DTensor is in torch.distributed, but programs use it without FSDP too.
    assert listed == {"DTensor.data", *(re.sub(r"^[a-z_.]*\.", "", name) for name in ALLOWED)}


@pytest.mark.slow
def test_nothing_scans_the_heap(footprint):
    assert footprint["scans"] == []


def test_no_code_could_scan_the_heap():
    scan = re.compile(r"get_objects|get_referents|get_referrers")
    files = list((ROOT / "torch_overrides").rglob("*.py"))
    assert files and [path.name for path in files if scan.search(path.read_text())] == []
