"""A program that is right on stock torch gives the same bits, through the same collectives.

The programs are in same_as_stock/programs.py.
"""

import pytest

from same_as_stock.programs import CASES
from same_as_stock.sides import run_both_sides
from same_as_stock.trace import difference

pytestmark = pytest.mark.standalone


@pytest.fixture(scope="module")
def sides(request):
    """Run all the selected cases at once, since starting an interpreter takes longer than many."""
    names = [
        item.callspec.params["name"]
        for item in request.session.items
        if getattr(item, "function", None) is test_same_as_stock
    ]
    return run_both_sides("same_as_stock", names, timeout=600)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.needs(feature) for feature in case.needs])
        for name, case in CASES.items()
    ],
)
def test_same_as_stock(sides, name):
    stock, ours = sides
    if message := difference(stock[name], ours[name]):
        pytest.fail(message, pytrace=False)


GATHER = "collective _allgather_base_: 8 of torch.float32, 4 of torch.float32"
LOSS = "value loss: 0.5"
RIGHT = [GATHER, LOSS]


@pytest.mark.parametrize(
    ("stock", "ours", "message"),
    [
        (RIGHT, [GATHER, "value loss: 0.6"], "Rank 1 first differs at line 2"),
        (RIGHT, [LOSS, GATHER], "Rank 1 first differs at line 1"),
        (RIGHT, [*RIGHT, GATHER], "Rank 1 first differs at line 3"),
        (["error: the same"], ["error: the same"], "Rank 1 failed on stock torch"),
        ([LOSS], [LOSS], "Rank 1 recorded no collective"),
        ([GATHER], [GATHER], "Rank 1 recorded no value"),
    ],
    ids=["value", "order", "extra_collective", "same_error", "no_collective", "no_value"],
)
def test_the_comparison_objects_to(stock, ours, message):
    assert difference([RIGHT, stock], [RIGHT, ours]).startswith(message)
