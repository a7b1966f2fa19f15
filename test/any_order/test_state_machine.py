"""Any order of actions gives the twin's result; and the machine that shows it has teeth."""

import re

import pytest
import torch
from any_order.machine import Ranks, explore, explore_training
from any_order.program import Observation, identity_of
from any_order.stock import DELIBERATE, Comparison, Difference, become_stock
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils

from harness import IS_QUICK
from harness.case import needs
from harness.processes import ROOT
from torch_overrides.core.entry import BackwardSetup
from torch_overrides.fsdp1.unit import Fsdp1Unit

pytestmark = pytest.mark.standalone


def test_any_order():
    programs, training_loops = (40, 30) if IS_QUICK else (100, 75)
    with Ranks(2) as ranks, Ranks(2, become_stock) as stock:
        oracle = Comparison(ranks, stock)
        compared = explore(oracle, programs, random_seed=0)
        assert ranks.programs >= programs and compared >= 2 * programs
        explore_training(oracle, training_loops, random_seed=0)
    oracle.assert_most_training_was_compared()


@needs("simulated_streams")
def test_any_order_on_simulated_streams():
    with Ranks(2, checks_streams=True) as ranks:
        explore(Comparison(ranks), programs=25, random_seed=1, shrink=False)
    assert ranks.programs >= 25


@needs("fsdp2")
def test_a_unit_in_a_reentrant_checkpoint_of_its_own_prefetches_as_on_stock():
    frozen = (True, True, False, False, [])
    tree = (True, False, False, False, [frozen, (True, False, False, False, [frozen])])
    config = {"api": 2, "mixed_precision": False}
    with Ranks(2) as ranks, Ranks(2, become_stock) as stock:
        oracle = Comparison(ranks, stock)
        oracle.run("build", tree=tree, config=config, rootless=False, units_only=True)
        oracle.run("train", parts=[0])
        oracle.run("train", parts=[0, 3], how="reentrant_checkpoint")
    assert oracle.compared_trainings == 2


def test_each_deliberate_difference_from_stock_is_in_the_manual():
    limits = (ROOT / "docs/limits.md").read_text()
    assert [words for words in DELIBERATE if words not in limits] == []


NOTHING = Observation(
    dtypes=[],
    collectives=0,
    meetings=0,
    gathered=[True, True],
    parameters=[],
    is_whole_forward=True,
    calls_around_units=False,
    records_gradients=False,
    summons_a_layer=False,
    follows_a_dropped_graph=False,
    edited=[False, False],
    used=[False, False],
)
USE_AFTER_AN_EDIT = {"edited": [True, False], "used": [True, True], "collectives": 1}
LAYER_SUMMON = {"summons_a_layer": True, "collectives": 1}
INNER_CALL = {"is_whole_forward": False, "records_gradients": True, "dtypes": [torch.float32]}


@pytest.mark.parametrize(
    ("respect", "ours", "is_exempt"),
    [
        ("collectives", USE_AFTER_AN_EDIT, True),
        ("collectives", {**USE_AFTER_AN_EDIT, "collectives": 2}, False),
        ("collectives", {**USE_AFTER_AN_EDIT, "used": [False, True]}, False),
        ("parameters", USE_AFTER_AN_EDIT, False),
        ("collectives", LAYER_SUMMON, True),
        ("collectives", {**LAYER_SUMMON, "collectives": 2}, False),
        ("collectives", {**LAYER_SUMMON, "summons_a_layer": False}, False),
        ("gathered", LAYER_SUMMON, False),
        ("dtypes", INNER_CALL, True),
        ("dtypes", {**INNER_CALL, "dtypes": [torch.float64]}, False),
        ("dtypes", {**INNER_CALL, "records_gradients": False}, False),
        ("collectives", {**INNER_CALL, "collectives": 1}, False),
        ("meetings", {**INNER_CALL, "meetings": 1}, True),
        ("meetings", {**INNER_CALL, "meetings": 2}, False),
        ("collectives", {"follows_a_dropped_graph": True, "collectives": 1}, False),
    ],
)
def test_an_exemption_is_no_wider_than_its_words(respect, ours, is_exempt):
    config = {"api": 1, "strategy": "NO_SHARD", "use_orig_params": True, "mixed_precision": True}
    ours = NOTHING._replace(**ours)
    stock = ours._replace(collectives=0, meetings=0, dtypes=[])
    assert Difference(respect, {}, config, ours, stock).is_deliberate() == is_exempt


def test_only_an_unsharded_layer_may_change_its_dtype():
    config = {"api": 1, "use_orig_params": True, "mixed_precision": True}
    for strategy in ("FULL_SHARD", "SHARD_GRAD_OP"):
        ours = NOTHING._replace(**INNER_CALL)
        difference = Difference("dtypes", {}, {**config, "strategy": strategy}, ours, NOTHING)
        assert not difference.is_deliberate()


def test_a_class_with_a_borrowed_name_is_another_type():
    disguised = type("Parameter", (nn.Parameter,), {"__module__": nn.Parameter.__module__})
    assert identity_of(disguised) != identity_of(nn.Parameter)


class LookingFor:
    """An oracle that fails on one fault only, and drops a program that meets another first."""

    compared = 0

    def __init__(self, ranks, fault):
        self._ranks, self._fault, self._is_over = ranks, fault, False

    def run(self, action, _torch_has_it=True, **arguments):
        if self._is_over and action != "build":
            return
        self._is_over = False
        try:
            self._ranks.run(action, **arguments)
        except AssertionError as error:
            if action == "build" or re.search(self._fault, str(error)):
                raise
            self._is_over = True


def clear_the_childrens_flags():
    become_stock()
    share = _runtime_utils._share_state_and_init_handle_attrs

    def clear_then_share(root, module):
        for unit in root._all_fsdp_states[1:]:
            unit._is_root = None
        share(root, module)

    _runtime_utils._share_state_and_init_handle_attrs = clear_then_share


def initialise_straight_after_wrapping():
    become_stock()
    construct = FSDP.__init__

    def construct_and_initialise(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        for unit in FSDP.fsdp_modules(self):
            unit._is_root = None
        self.check_is_root()

    FSDP.__init__ = construct_and_initialise


ROOT_ERROR = r"(?m)^AssertionError: Non-root FSDP instance's `_is_root` should not have been set"
WRONG_GRADIENT = r"(?ms)\Atrain .*^AssertionError: gradient of \S+ differs from the twin's"


@pytest.mark.parametrize(
    ("prepare", "fault"),
    [
        pytest.param(become_stock, ROOT_ERROR, id="stock"),
        # Both workarounds end that error, and then train wrongly without one.
        pytest.param(clear_the_childrens_flags, WRONG_GRADIENT, id="cleared_flags"),
        pytest.param(initialise_straight_after_wrapping, WRONG_GRADIENT, id="early_root"),
    ],
)
def test_it_catches(prepare, fault):
    with Ranks(2, prepare) as ranks, pytest.raises(AssertionError, match=fault):
        oracle = LookingFor(ranks, fault)
        explore(oracle, programs=200, random_seed=0, apis=[1], shrink=False, series=True)


@pytest.mark.slow
@pytest.mark.parametrize("series", [False, True])
def test_torch_calls_alone_pass_with_the_overrides(series):
    """So the failures above come from the missing fix."""
    with Ranks(2) as ranks:
        explore(
            Comparison(ranks),
            programs=40,
            random_seed=0,
            apis=[1],
            torch_calls_only=True,
            shrink=False,
            series=series,
        )
    assert ranks.actions > 40


def without_erasing():
    BackwardSetup.erase = lambda self: None


def without_root_duties():
    Fsdp1Unit.prepare_as_root = lambda self, args, kwargs, *_, **__: (args, kwargs)


def without_the_entrys_input_cast():
    duties = Fsdp1Unit.prepare_as_root

    def duties_but_no_cast(self, args, kwargs, *more, **options):
        duties(self, args, kwargs, *more, **options)
        return args, kwargs

    Fsdp1Unit.prepare_as_root = duties_but_no_cast


def without_noticing_stale_weights():
    Fsdp1Unit.reshard = lambda self: None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prepare", "api", "symptom"),
    [
        (without_erasing, 1, "would prefetch"),
        pytest.param(without_erasing, 2, "would prefetch", marks=needs("fsdp2")),
        (without_root_duties, 1, "same dtype|differs from the twin's"),
        (without_the_entrys_input_cast, 1, "same dtype"),
        (without_noticing_stale_weights, 1, "differs from the twin's|are not close"),
    ],
)
def test_it_misses_no_piece_of_ours(prepare, api, symptom):
    with Ranks(2, prepare) as ranks, pytest.raises(AssertionError, match=symptom):
        explore(Comparison(ranks), programs=200, random_seed=0, apis=[api], shrink=False)
