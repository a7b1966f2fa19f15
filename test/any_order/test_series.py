"""No prefix of the series turns an error into a wrong number, or breaks a correct program."""

import pytest
from any_order.machine import Ranks, explore
from any_order.series import NeverSilent, check_is_unpatched, unpatched_context
from any_order.stock import silence
from torch.distributed.fsdp import _runtime_utils

from harness import PATCHES

pytestmark = pytest.mark.series

FIRST_TO_ADOPT = 5  # before it, FSDP2 raises wherever stock torch does


def explore_series(api, programs, prepare=silence):
    with (
        Ranks(2, prepare) as patched,
        Ranks(2, check_is_unpatched, context=unpatched_context()) as stock,
    ):
        oracle = NeverSilent(patched, stock)
        return explore(oracle, programs, random_seed=PATCHES, apis=[api], shrink=False, series=True)


def test_fsdp1():
    assert explore_series(1, programs=60) >= 20


@pytest.mark.patch(2)
def test_fsdp2():
    mended = explore_series(2, programs=60)
    assert mended >= 20 or PATCHES < FIRST_TO_ADOPT


def without_the_refusal():
    silence()
    _runtime_utils._check_forward_without_root = lambda state: None


def without_the_claim():
    silence()
    _runtime_utils._claim_root = _runtime_utils._lazy_init


@pytest.mark.needs("first_patch_alone")
@pytest.mark.parametrize(
    ("prepare", "verdict"),
    [(without_the_refusal, "stock torch raises, but now"), (without_the_claim, "right on stock")],
)
def test_it_catches(prepare, verdict):
    with pytest.raises(AssertionError, match=verdict + "|frees weights that stock keeps"):
        explore_series(1, programs=300, prepare=prepare)
