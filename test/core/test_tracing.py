"""The debug log and the profiler show what we do, and nothing in a steady step."""

import logging

import pytest
import torch
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

import torch_overrides
from harness.case import RankTest, apis
from harness.twins import Twins, through

pytestmark = pytest.mark.standalone


@instantiate_parametrized_tests
class TestTracing(RankTest):
    def traced(self, action):
        logging.getLogger("torch_overrides").setLevel(logging.DEBUG)
        cpu = [torch.profiler.ProfilerActivity.CPU]
        with self.our_notices() as logged, torch.profiler.profile(activities=cpu) as profile:
            action()
        ranges = {each.name for each in profile.events() if "torch_overrides::" in each.name}
        self.assertEqual(ranges, set(logged))
        return {each.removeprefix("torch_overrides::") for each in ranges}

    @parametrize("api", apis())
    def test_adoptions_meetings_and_all_gathers(self, api):
        def summon():
            with torch_overrides.summon_full_params(twins.model.head, writeback=False):
                pass

        twins = Twins(api)
        twins.train(through("decoder"))
        self.assertEqual(self.traced(twins.train), {"adopt (Net.decoder)"})
        self.assertEqual(self.traced(twins.train), set())
        self.assertEqual(
            self.traced(lambda: twins.infer(through("head"))),
            {"meeting (Net#1)", "all_gather_and_call (Net.head)"},
        )
        self.assertIn("all_gather (Net)", self.traced(summon))


if __name__ == "__main__":
    run_tests()
