"""The harness can start ranks that inherit nothing, as it must on a GPU."""

import multiprocessing

from torch.testing._internal.common_utils import run_tests

from harness.case import RankTest
from harness.twins import Twins, through


class TestSpawn(RankTest):
    def process_context(self):
        return multiprocessing.get_context("spawn")

    def test_a_part_and_then_the_whole_train(self):
        twins = Twins()
        twins.train(through("encoder"))
        twins.train()


if __name__ == "__main__":
    run_tests()
