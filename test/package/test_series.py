"""The patch files."""

import re

import pytest

from harness.docs import python_blocks
from harness.processes import TORCHRUN, run
from harness.vendor import verify
from tools import series

pytestmark = pytest.mark.standalone


def test_each_patch_follows_upstreams_conventions():
    assert series.series() == sorted(series.PATCHES.glob("*.patch"))
    for patch in series.series():
        text = patch.read_text()
        is_fsdp1 = patch == series.series()[0]
        tag, folder = ("FSDP", "fsdp") if is_fsdp1 else ("FSDP2", "_composable/fsdp")
        assert re.search(rf"^Subject: \[PATCH \d/\d\] \[{tag}\] ", text, re.MULTILINE)
        assert ("issues/113496" in text) == is_fsdp1
        assert not re.search(r"^(Bug|Forwarded):", text, re.MULTILINE)
        assert f"+++ b/test/distributed/{folder}/test_" in text and "\n+    def test_" in text
        assert text.count("\n+    def test_") == text.count("+    @skip_if_lt_x_gpu(")
        assert "def _run(" not in text and text.count("new file mode") == 1
        assert text.count("new file mode") == text.count('+# Owner(s): ["oncall: distributed"]')


@pytest.mark.needs("series_base")
def test_unpacking_and_exporting_changes_nothing(tmp_path):
    series.unpack(tmp_path / "tree")
    series.export(tmp_path / "tree", tmp_path)
    for original in (*series.series(), series.PATCHES / "series"):
        assert (tmp_path / original.name).read_text() == original.read_text()


@pytest.mark.needs("series_base")
@pytest.mark.parametrize("number", series.numbers_in(series.ALL))
def test_each_patch_applies_alone(tmp_path, number):
    series.unpack(tmp_path, [number])
    assert series.git(tmp_path, "rev-list", "--count", "base..").stdout.strip() == "1"


def example_of(page, position):
    """Return a program of ``page``, and the output that the page gives for stock torch."""
    text = (series.PATCHES / page).read_text()
    outputs = re.findall(r"^```text\n(.*?)\n```", text, re.MULTILINE | re.DOTALL)
    return python_blocks(text)[position], outputs[position]


def output_of(program, folder, tree="", overrides="0"):
    """Run it as printed. Return whether it succeeded, and what it wrote."""
    (folder / "example.py").write_text(program)
    variables = {"PYTHONPATH": str(tree), "TORCH_OVERRIDES": overrides}
    done = run(*TORCHRUN, "example.py", cwd=folder, check=False, **variables)
    return done.returncode == 0, done.stdout + done.stderr


def test_every_example_is_run():
    pages = {
        page.name: len(python_blocks(page.read_text())) for page in series.PATCHES.glob("*.md")
    }
    assert pages == {"PULL_REQUEST.md": len(series.series()), "ISSUE.md": 1}


@pytest.mark.needs("series_base")
@pytest.mark.parametrize("number", series.numbers_in(series.ALL))
def test_a_pull_requests_example_fails_as_printed_until_its_patch(tmp_path, number):
    program, printed = example_of("PULL_REQUEST.md", number - 1)
    succeeded, output = output_of(program, tmp_path)
    assert not succeeded and printed in output, output
    series.unpack(tmp_path / "tree", [number])
    succeeded, output = output_of(program, tmp_path, tmp_path / "tree")
    assert succeeded, output


@pytest.mark.needs("series_base")
def test_the_issues_example_fails_as_printed_but_for_the_overrides(tmp_path):
    program, printed = example_of("ISSUE.md", 0)
    series.unpack(tmp_path / "tree")
    for tree in ("", tmp_path / "tree"):
        succeeded, output = output_of(program, tmp_path, tree)
        assert not succeeded and printed in output, output
    succeeded, output = output_of(program, tmp_path, overrides="1")
    assert succeeded, output


def test_the_vendored_harness_is_checked(tmp_path):
    (tmp_path / "common_fsdp.py").write_text("edited")
    with pytest.raises(RuntimeError, match=r"not the file that torch 2\.13\.0 ships"):
        verify(tmp_path / "common_fsdp.py", "2.13.0")
    with pytest.warns(UserWarning, match=r"torch 9\.9 is not in"):
        verify(tmp_path / "common_fsdp.py", "9.9")
