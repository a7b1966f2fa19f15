"""Select the tests for the target, and treat a skip as a failure."""

import re

import pytest
import torch

from harness import DEVICE_TYPE, IS_QUICK, RUNS_TRL, TARGET
from harness.case import backend_for
from harness.features import FEATURES
from harness.stock import FAULTS


def _applies(item):
    if not all(FEATURES[mark.args[0]] for mark in item.iter_markers("needs")):
        return False
    if item.get_closest_marker("trl") and not RUNS_TRL:
        return False
    if IS_QUICK and (item.get_closest_marker("slow") or item.get_closest_marker("slowest")):
        return False
    if item.get_closest_marker("standalone"):
        return TARGET == "overrides"
    if item.get_closest_marker("series"):
        return TARGET == "patched"
    return TARGET != "patched" or bool(item.get_closest_marker("control"))


def _shows_its_fault(item, error):
    mark = item.get_closest_marker("fault")
    return re.search(mark.args[0], error) if mark else FAULTS.search(error)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _applies(item)])
    items[:] = filter(_applies, items)


def pytest_sessionstart(session):
    if DEVICE_TYPE == "cuda" and not torch.cuda.device_count():
        pytest.exit(f"TEST_DEVICE=cuda, but torch {torch.__version__} finds no GPU.", 2)
    backends = ", ".join(f"{backend_for(size)} for {size} ranks" for size in (2, 4))
    missing = ", ".join(name for name, present in FEATURES.items() if not present) or "nothing"
    # Not through pytest_report_header, which -q hides.
    session.config.pluginmanager.get_plugin("terminalreporter").write_line(
        f"target: {TARGET}; device: {DEVICE_TYPE}; backend: {backends}; "
        f"torch {torch.__version__} lacks: {missing}"
    )


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = (
            "failed",
            f"A skipped test is not a passed one: {report.longrepr}",
        )
    elif TARGET == "stock" and call.when == "call" and not item.get_closest_marker("control"):
        if report.passed:
            report.outcome, report.longrepr = (
                "failed",
                "Passes without the fix: mark it as a control.",
            )
        elif _shows_its_fault(item, str(call.excinfo.value)):
            report.outcome, report.wasxfail = "skipped", "stock torch has this fault"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"A test module was skipped: {report.longrepr}"
    return report
