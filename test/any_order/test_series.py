"""No patch turns an error into a wrong number, or breaks a correct program."""

import pytest
from any_order.machine import Ranks, explore
from any_order.series import NeverSilent, check_is_unpatched, unpatched_context
from any_order.stock import silence
from torch.distributed.fsdp import _runtime_utils, _state_dict_utils

from harness.features import FEATURES

pytestmark = pytest.mark.series


def explore_series(api, programs, prepare=silence):
    with (
        Ranks(2, prepare) as patched,
        Ranks(2, check_is_unpatched, context=unpatched_context()) as stock,
    ):
        oracle = NeverSilent(patched, stock)
        explore(oracle, programs, random_seed=1, apis=[api], shrink=False, series=True)
    return oracle


def test_fsdp1():
    mended = explore_series(1, programs=150).mended
    assert (mended >= 20) == FEATURES["first_patch"]


def test_fsdp2():
    # Each program has its `build` compared, so this asks for two more actions on average.
    assert explore_series(2, programs=60).compared >= 3 * 60


def leaving_a_trace():
    silence()
    _state_dict_utils._lazy_init_for_state_dict = _runtime_utils._lazy_init


@pytest.mark.needs("first_patch")
def test_it_catches():
    with pytest.raises(AssertionError, match=r"(?s)right on stock torch, but .*`_is_root` should"):
        explore_series(1, programs=150, prepare=leaving_a_trace)
