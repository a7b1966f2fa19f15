"""The second oracle: wherever stock torch matches the twin, the overrides must do no worse.

They must give the same dtypes and ``parameters()``, issue no more collectives, stay off the store,
and reshard no unit that stock leaves unsharded. ``DELIBERATE`` lists the exceptions.
"""

import faulthandler
import os
from typing import NamedTuple

import torch
from any_order.program import PAST_THE_OUTPUTS, Observation

import torch_overrides
from harness.twins import REFUSALS

# Of all `train` actions. The rest are faults of stock torch, or come after one.
LEAST_SHARE_OF_TRAININGS = 0.6


class Difference(NamedTuple):
    """One respect in which an action did worse than on stock torch, on one rank."""

    respect: str
    arguments: dict
    config: dict
    ours: Observation
    stock: Observation

    def is_deliberate(self):
        return any(applies(self) for applies in DELIBERATE.values())

    def costs_at_most(self, gathers):
        """Whether it is just that many more all-gathers, each of which may begin with a meeting."""
        if self.respect not in ("collectives", "meetings"):
            return False
        return getattr(self.ours, self.respect) - getattr(self.stock, self.respect) <= gathers


def _gathers_an_edited_unit_again(difference):
    stock = difference.stock
    stale_units = sum(is_edited and is_used for is_edited, is_used in zip(stock.edited, stock.used))
    return difference.costs_at_most(stale_units)


def _gathers_a_summoned_layers_owner(difference):
    return difference.ours.summons_a_layer and difference.costs_at_most(1)


def _is_unsharded_with_mixed_precision(difference):
    return difference.config.get("strategy") == "NO_SHARD" and difference.config["mixed_precision"]


def _casts_an_unsharded_unit(difference):
    return (
        _is_unsharded_with_mixed_precision(difference)
        and difference.respect == "dtypes"
        and difference.ours.dtypes == [torch.float32]
    )


def _trains_an_unsharded_layer_in_low_precision(difference):
    """Stock torch uses the full-precision weights, whose gradients it reduces only by luck."""
    return _casts_an_unsharded_unit(difference) and difference.ours.records_gradients


def _meets_for_an_unsharded_layer_in_low_precision(difference):
    return (
        _is_unsharded_with_mixed_precision(difference)
        and difference.ours.records_gradients
        and difference.respect == "meetings"
        and difference.costs_at_most(1)
    )


def _casts_for_a_registered_method(difference):
    """Stock torch ignores the registration on FSDP1, and a NO_SHARD unit's weights are whole."""
    return _casts_an_unsharded_unit(difference) and difference.arguments.get("how") == "registered"


def _enters_by_a_hidden_output(difference):
    is_unseen = difference.arguments.get("how") in ("view_in_place", "boxed")
    return is_unseen and difference.respect == "collectives"


def _reduces_a_layer_in_its_own_checkpoint(difference):
    return (
        difference.arguments.get("how") == "reentrant_checkpoint"
        and len(difference.arguments.get("parts", ())) > 1
        and not difference.ours.is_whole_forward
        and difference.respect in ("collectives", "meetings")
    )


def _meets_for_the_units_inside_a_call(difference):
    return (
        difference.config.get("strategy") == "FULL_SHARD"
        and not difference.config["use_orig_params"]
        and difference.ours.calls_around_units
        and difference.respect == "meetings"
    )


def _trains_a_part_too_after_a_dropped_graph(difference):
    return (
        difference.config["api"] == 1
        and difference.ours.follows_a_dropped_graph
        and len(difference.arguments.get("parts", ())) > 1
        and difference.respect != "meetings"
        and (difference.respect == "gathered" or difference.costs_at_most(1))
    )


def _reduces_each_checkpoint_after_a_dropped_graph(difference):
    """Stock torch's hook is lost for one checkpoint, so it is wrong unless a second follows."""
    return (
        difference.config["api"] == 1
        and difference.config["mixed_precision"]
        and difference.ours.follows_a_dropped_graph
        and difference.arguments.get("how") == "reentrant_checkpoint"
        and len(difference.arguments["parts"]) > 1
        and difference.respect == "collectives"
        and difference.costs_at_most(len(difference.ours.gathered))
    )


# Where we differ on purpose from a stock run that is right so far, in the words of docs/limits.md.
DELIBERATE = {
    "Editing or stepping the weights of a kept unit": _gathers_an_edited_unit_again,
    "One rank alone summons a plain FSDP1 layer": _gathers_a_summoned_layers_owner,
    "FSDP1 under mixed precision, outside `forward`": _trains_an_unsharded_layer_in_low_precision,
    "Its first backward waits for the other ranks": _meets_for_an_unsharded_layer_in_low_precision,
    "A registered method always computes as `forward` does": _casts_for_a_registered_method,
    "After an FSDP1 forward whose backward never comes": _trains_a_part_too_after_a_dropped_graph,
    "two reentrant checkpoints then reduce twice": _reduces_each_checkpoint_after_a_dropped_graph,
    "A backward that enters a unit through a view changed in place": _enters_by_a_hidden_output,
    "A layer in a reentrant checkpoint of its own": _reduces_a_layer_in_its_own_checkpoint,
    "An FSDP1 inner call that all-gathers the units inside it": _meets_for_the_units_inside_a_call,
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
        self.compared = self.trainings = self.compared_trainings = 0
        self.refused = 0
        """The programs that ended in an error that they are allowed."""
        self._follows, self._is_over, self._config = False, False, None

    def run(self, action, torch_has_it=True, **arguments):
        if self._is_over and action != "build":
            return
        self._is_over = False
        try:
            ours = self.ours.run(action, **arguments)
        except AssertionError as error:
            if not self._may_refuse(action, arguments, str(error)):
                raise
            self._is_over, self.refused = True, self.refused + 1
            return
        self.trainings += action == "train"
        self._follows = torch_has_it and (self._follows or action == "build")
        if self._stock is None or not self._follows:
            return
        try:
            stock = self._stock.run(action, **arguments)
        except AssertionError:
            self._follows = False
            return
        if action == "build":
            self._config = arguments["config"]
        has_fewer_parameters = len(stock[0].parameters) < len(ours[0].parameters)
        if has_fewer_parameters and self._config.get("strategy") == "NO_SHARD":
            self._follows = False  # stock has lost some, after autograd.grad or in a frozen unit
            return
        self.compared += 1
        self.compared_trainings += action == "train"
        for mine, theirs in zip(ours, stock):
            for respect, finding in worse_than([mine], [theirs]).items():
                difference = Difference(respect, arguments, self._config, mine, theirs)
                assert difference.is_deliberate(), f"{action}, {respect}: {finding}"
                self._follows = False

    def _may_refuse(self, action, arguments, error):
        """Whether the action is one that may raise this error, and stock torch fails at it too."""
        if arguments.get("how") not in PAST_THE_OUTPUTS or not REFUSALS.search(error):
            return False
        if self._stock is None or not self._follows:
            return True
        try:
            self._stock.run(action, **arguments)
        except AssertionError:
            return True
        return False

    def assert_most_training_was_compared(self):
        """Without this, a change that makes stock drop out early would pass for agreement."""
        assert self.compared_trainings >= LEAST_SHARE_OF_TRAININGS * self.trainings > 0, (
            f"only {self.compared_trainings} of {self.trainings} trainings were compared with stock"
        )
