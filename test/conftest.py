"""Select the tests for the target, and treat a skip as a failure."""

import os
import re

import pytest

from harness import TARGET
from harness.features import FEATURES
from harness.stock import FAULTS

PATCHES = int(os.environ.get("TEST_PATCHES", "0"))


def _applies(item):
    if not all(FEATURES[mark.args[0]] for mark in item.iter_markers("needs")):
        return False
    if item.get_closest_marker("standalone"):
        return TARGET == "overrides"
    if TARGET == "patched" and not item.get_closest_marker("control"):
        mark = item.get_closest_marker("patch")
        return mark is not None and 0 < mark.args[0] <= PATCHES
    return True


def _shows_its_fault(item, error):
    mark = item.get_closest_marker("fault")
    return re.search(mark.args[0], error) if mark else FAULTS.search(error)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _applies(item)])
    items[:] = filter(_applies, items)


def pytest_report_header():
    missing = [name for name, present in FEATURES.items() if not present]
    return f"target: {TARGET}; this torch lacks: {', '.join(missing) or 'nothing'}"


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
