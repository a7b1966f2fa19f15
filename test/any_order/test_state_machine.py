"""Any order of actions gives the twin's result; and the machine that shows it has teeth."""

import pytest
from any_order.machine import Ranks, explore
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils

import torch_overrides
from harness.case import needs

pytestmark = pytest.mark.standalone


def test_any_order():
    with Ranks(2) as ranks:
        explore(ranks, programs=100, random_seed=0)
    assert ranks.programs >= 100


def stock():
    torch_overrides.revert()


def clear_the_childrens_flags():
    stock()
    share = _runtime_utils._share_state_and_init_handle_attrs

    def clear_then_share(root, module):
        for unit in root._all_fsdp_states[1:]:
            unit._is_root = None
        share(root, module)

    _runtime_utils._share_state_and_init_handle_attrs = clear_then_share


def initialise_straight_after_wrapping():
    stock()
    construct = FSDP.__init__

    def construct_and_initialise(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        for unit in FSDP.fsdp_modules(self):
            unit._is_root = None
        self.check_is_root()

    FSDP.__init__ = construct_and_initialise


@needs("stock_fsdp1")
@pytest.mark.parametrize(
    "prepare", [stock, clear_the_childrens_flags, initialise_straight_after_wrapping]
)
def test_it_catches(prepare):
    with Ranks(2, prepare) as ranks, pytest.raises(AssertionError) as caught:
        explore(ranks, programs=200, random_seed=0, torch_calls_only=True, shrink=False)
    assert not str(caught.value).startswith("build")


def test_torch_calls_alone_pass_with_the_overrides():
    """So the failures above come from the missing fix."""
    with Ranks(2) as ranks:
        explore(ranks, programs=40, random_seed=0, torch_calls_only=True, shrink=False)
    assert ranks.actions > 40
