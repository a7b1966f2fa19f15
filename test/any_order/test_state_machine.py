"""Any order of actions gives the twin's result; and the machine that shows it has teeth."""

import pytest
from any_order.machine import Ranks, explore
from any_order.stock import DELIBERATE, Comparison, become_stock
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils

from harness import IS_QUICK
from harness.case import needs
from harness.processes import ROOT
from torch_overrides.core.passes import BackwardSetup
from torch_overrides.fsdp1.unit.forward import Fsdp1Forward
from torch_overrides.fsdp1.unit.unsharded import Fsdp1Unsharded

pytestmark = pytest.mark.standalone


def test_any_order():
    programs = 40 if IS_QUICK else 100
    with Ranks(2) as ranks, Ranks(2, become_stock) as stock:
        compared = explore(Comparison(ranks, stock), programs, random_seed=0)
    assert ranks.programs >= programs and compared >= 2 * programs


@needs("simulated_streams")
def test_any_order_on_simulated_streams():
    with Ranks(2, checks_streams=True) as ranks:
        explore(Comparison(ranks), programs=25, random_seed=1, shrink=False)
    assert ranks.programs >= 25


def test_each_deliberate_difference_from_stock_is_in_the_manual():
    limits = (ROOT / "docs/limits.md").read_text()
    assert [words for words in DELIBERATE if words not in limits] == []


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


@pytest.mark.parametrize(
    "prepare", [become_stock, clear_the_childrens_flags, initialise_straight_after_wrapping]
)
def test_it_catches(prepare):
    with Ranks(2, prepare) as ranks, pytest.raises(AssertionError) as caught:
        explore(
            Comparison(ranks),
            programs=200,
            random_seed=0,
            apis=[1],
            torch_calls_only=True,
            shrink=False,
        )
    assert not str(caught.value).startswith("build")


@pytest.mark.slow
def test_torch_calls_alone_pass_with_the_overrides():
    """So the failures above come from the missing fix."""
    with Ranks(2) as ranks:
        explore(
            Comparison(ranks),
            programs=40,
            random_seed=0,
            apis=[1],
            torch_calls_only=True,
            shrink=False,
        )
    assert ranks.actions > 40


def without_erasing():
    BackwardSetup.erase = lambda self: None


def without_root_duties():
    Fsdp1Forward.prepare_as_root = lambda self, args, kwargs, **_: (args, kwargs)


def without_the_entrys_input_cast():
    duties = Fsdp1Forward.prepare_as_root

    def duties_but_no_cast(self, args, kwargs, **options):
        duties(self, args, kwargs, **options)
        return args, kwargs

    Fsdp1Forward.prepare_as_root = duties_but_no_cast


def without_noticing_stale_weights():
    Fsdp1Unsharded.reshard = lambda self: None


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
