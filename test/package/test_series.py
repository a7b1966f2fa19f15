"""The patch files, and the overrides on a torch that has them."""

import os
import re

import pytest

import torch_overrides
from harness.vendor import verify
from tools import series

pytestmark = pytest.mark.standalone
NATIVE = ["fsdp1_root", "fsdp1_entry", "forward_methods", "fsdp2_entry"]  # in the series' order


def test_the_overrides_stand_down_for_what_torch_has():
    native = {name for name, found in torch_overrides.status().items() if found.state == "native"}
    assert native == set(NATIVE[: int(os.environ.get("TEST_PATCHES", "0"))])


def test_each_patch_follows_upstreams_conventions():
    assert series.series() == sorted(series.PATCHES.glob("*.patch"))
    for patch in series.series():
        text = patch.read_text()
        assert re.search(r"^Subject: \[PATCH \d/\d\] \[FSDP\] ", text, re.MULTILINE)
        assert "\nBug: https://" in text and "\nForwarded: no\n" in text
        assert "+++ b/test/distributed/fsdp/test_" in text
        assert text.count("new file mode") == text.count('+# Owner(s): ["oncall: distributed"]')


@pytest.mark.needs("series_base")
def test_unpacking_and_exporting_changes_nothing(tmp_path):
    series.unpack(tmp_path / "tree")
    series.export(tmp_path / "tree", tmp_path)
    for original in (*series.series(), series.PATCHES / "series"):
        assert (tmp_path / original.name).read_text() == original.read_text()


def test_the_vendored_harness_is_checked(tmp_path):
    (tmp_path / "common_fsdp.py").write_text("edited")
    with pytest.raises(RuntimeError, match=r"not the file that torch 2\.13\.0 ships"):
        verify(tmp_path / "common_fsdp.py", "2.13.0")
    with pytest.warns(UserWarning, match=r"torch 9\.9 is not in"):
        verify(tmp_path / "common_fsdp.py", "9.9")
