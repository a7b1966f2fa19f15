"""The oracle for a torch with some of the patches, with the overrides off.

The series fixes less than the overrides do, so it may raise. But it must keep right what is right
on stock torch, and must not go wrong silently where stock torch raises. With the first patch, the
standard is the same program on stock torch without its early saves of a part.
"""

import multiprocessing
import os
import re
from multiprocessing import forkserver
from unittest import mock

from any_order.stock import silence, worse_than

from harness.features import FEATURES
from harness.processes import ROOT

RAISED, WRONG = "raised", "wrong"


def unpatched_context():
    """Start processes on the installed torch, and not on the copy that PYTHONPATH names."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["harness", "any_order.machine", __name__])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join([str(ROOT / "test"), str(ROOT)])):
        forkserver.ensure_running()
    return context


def check_is_unpatched():
    assert not FEATURES["first_patch"]
    silence()


def _outcome(ranks, action, arguments):
    """Return the ranks' observations or how they failed, and the message."""
    try:
        return ranks.run(action, **arguments), ""
    except AssertionError as error:
        files = re.findall(r'File "(.*)", line', str(error))
        # A hang or a crash has no traceback, and a comparison with the twin ends in our own code.
        by_torch = files and "/torch/testing/" not in files[-1] and "/torch/" in files[-1]
        is_stuck = re.search("Timed out|Connection (closed|reset)", str(error))
        return RAISED if by_torch and not is_stuck else WRONG, str(error)


class NeverSilent:
    def __init__(self, patched, stock):
        self._patched, self._stock = patched, stock
        self.compared = 0
        """The actions that came out right on both."""
        self.mended = 0
        """Those among them that came after a save that stock torch was spared."""

    def run(self, action, _torch_has_it=True, **arguments):
        for_stock = {}
        if action == "build":
            arguments = {**arguments, "units_only": True}
            for_stock = {"skips_early_saves": FEATURES["first_patch"]}
            self._is_over = self._has_skipped = False
        if self._is_over:
            return
        stock, stocks_message = _outcome(self._stock, action, {**arguments, **for_stock})
        self._is_over = bool(stocks_message)
        if stock == WRONG:
            return
        patched, message = _outcome(self._patched, action, arguments)
        if stock == RAISED:
            assert patched != WRONG, f"stock torch raises, but now {message}"
            return
        assert not message, f"right on stock torch, but {message}"
        if action == "save" and not any(stock[0].used):
            self._has_skipped = True
            return
        assert not (how := worse_than(patched, stock)), f"{action} {how}"
        self.compared += 1
        self.mended += self._has_skipped
