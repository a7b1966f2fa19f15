"""The second oracle: wherever stock torch matches the twin, the overrides must do no worse."""

import faulthandler
import os

import torch_overrides

# Where we differ on purpose from a stock run that is right so far, in the words of docs/limits.md.
DELIBERATE = {
    "Editing or stepping the weights of a kept unit": lambda edited, **_: edited,
    "`summon_full_params` on a layer that is no unit": lambda action, **_: action == "summon",
    "FSDP1 under mixed precision, outside `forward`": lambda config, is_whole_forward, **_: (
        config["api"] == 1 and config["mixed_precision"] and not is_whole_forward
    ),
    "A backward that enters a unit past its outputs": lambda how, respect, **_: (
        how in ("hooked", "view_in_place", "boxed") and respect == "collectives"
    ),
    "A layer in a reentrant checkpoint of its own": lambda how, respect, shares_a_loss, **_: (
        how == "reentrant_checkpoint" and shares_a_loss and respect in ("collectives", "meetings")
    ),
    "An FSDP1 inner call that all-gathers the units inside it": (
        lambda config, respect, calls_around_units, **_: (
            config.get("strategy") == "FULL_SHARD"
            and not config["use_orig_params"]
            and calls_around_units
            and respect == "meetings"
        )
    ),
}


def worse_than(ours, stock):
    """Describe every respect in which some rank does worse, by the name of that respect."""
    worse = {}
    for mine, theirs in zip(ours, stock):
        if mine.dtypes != theirs.dtypes:
            worse["dtypes"] = "changes stock's dtypes"
        if mine.collectives > theirs.collectives:
            worse["collectives"] = f"issues {mine.collectives} for stock's {theirs.collectives}"
        if mine.meetings > theirs.meetings:
            worse["meetings"] = "goes to the store"
        if any(kept and not held for held, kept in zip(mine.gathered, theirs.gathered)):
            worse["gathered"] = "frees weights that stock keeps"
        if mine.parameters != theirs.parameters:
            worse["parameters"] = f"shows {mine.parameters} for stock's {theirs.parameters}"
    return worse


def become_stock():
    torch_overrides.revert()
    silence()


def silence():
    faulthandler.disable()
    for stream in (1, 2):  # stock torch's faults print stack traces
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


class Comparison:
    """Replays a program on stock ranks for as long as they get it right."""

    def __init__(self, ours, stock=None):
        self.ours, self._stock = ours, stock
        self.compared = 0
        self._follows, self._config, self._edited = False, None, False

    def run(self, action, torch_has_it=True, **arguments):
        ours = self.ours.run(action, **arguments)
        self._follows = torch_has_it and (self._follows or action == "build")
        if self._stock is None or not self._follows:
            return
        try:
            stock = self._stock.run(action, **arguments)
        except AssertionError:
            self._follows = False
            return
        if action == "build":
            self._config, self._edited = arguments["config"], False
        has_fewer_parameters = len(stock[0].parameters) < len(ours[0].parameters)
        if has_fewer_parameters and self._config.get("strategy") == "NO_SHARD":
            self._follows = False  # stock has lost some, after autograd.grad or in a frozen unit
            return
        self.compared += 1
        self._edited |= action in ("step", "edit") and any(stock[0].gathered)
        for respect, finding in worse_than(ours, stock).items():
            facts = {
                "action": action,
                "how": arguments.get("how"),
                "respect": respect,
                "config": self._config,
                "edited": self._edited,
                "is_whole_forward": ours[0].is_whole_forward,
                "calls_around_units": ours[0].calls_around_units,
                "shares_a_loss": len(arguments.get("parts", ())) > 1
                and not ours[0].is_whole_forward,
            }
            is_deliberate = any(applies(**facts) for applies in DELIBERATE.values())
            assert is_deliberate, f"{action}, {respect}: {finding}"
            self._follows = False
