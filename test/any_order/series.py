"""The oracle for a torch with some of the patches, with the overrides off.

The series fixes less than the overrides do, so it may raise. But it must keep right what is right
on stock torch, and must not go wrong silently after the point at which stock torch raises.
"""

import multiprocessing
import os
import re
from multiprocessing import forkserver
from unittest import mock

from any_order.stock import silence, worse_than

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
    from harness.features import FEATURES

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
        """The actions that came out right after stock torch had raised."""

    def run(self, action, _torch_has_it=True, **arguments):
        if action == "build":
            arguments = {**arguments, "units_only": True}
            self._history, self._is_over, self._stock_raised = [], False, False
        if self._is_over:
            return
        self._history.append((action, arguments))
        stock = RAISED if self._stock_raised else _outcome(self._stock, action, arguments)[0]
        if stock == WRONG:
            self._is_over = True
            return
        patched, message = _outcome(self._patched, action, arguments)
        self._stock_raised, self._is_over = stock == RAISED, bool(message)
        if not self._stock_raised:
            assert not message, f"right on stock torch, but {message}"
            assert not (how := worse_than(patched, stock)), f"{action} {how}"
        elif patched == WRONG:
            assert self._is_wrong_in_any_order(), f"stock torch raises, but now {message}"
        else:
            self.compared += not message

    def _is_wrong_in_any_order(self):
        """Whether this is a fault that stock torch has even if its root initialises first.

        Training through an FSDP1 part is one too, but the first patch undertakes to refuse that.
        """
        (_, build), *actions = self._history
        action, arguments = actions[-1]
        if build["config"]["api"] == 1 and action == "train" and arguments["parts"] != [0]:
            return False
        for action, arguments in [("build", {**build, "root_first": True}), *actions]:
            if (outcome := _outcome(self._stock, action, arguments)[0]) in (RAISED, WRONG):
                return outcome == WRONG
        return False
