"""A gather that stock torch would not issue waits for the other ranks, and can give up."""

import datetime
import functools
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import ShardingStrategy
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.testing._internal.distributed.fake_pg import FakeStore

from harness import models
from harness.case import RankTest, apis, device, standalone, start_rank
from harness.recording import meetings_of
from harness.twins import Twins as AnyTwins
from harness.twins import from_every_rank
from torch_overrides import get_part_state_dict, set_part_state_dict
from torch_overrides.core import meeting


class Net(models.Net):
    def generate(self, x):
        """It begins with the root's own layer, so stock torch would raise before any gather."""
        return super().generate(self.head(x))


Twins = functools.partial(AnyTwins, net=Net)


def generate(model, x):
    return model.generate(x)


def on_group(api, group):
    return (
        {"process_group": group}
        if api == 1
        else {"mesh": DeviceMesh.from_group(group, device().type)}
    )


@standalone
@instantiate_parametrized_tests
class TestMeeting(RankTest):
    @property
    def world_size(self):
        return 3

    def give_up(self, model, missing):
        os.environ["TORCH_OVERRIDES_TIMEOUT"] = " 0.6"
        facts = rf"Net.generate\(\) on rank {self.rank} .* {missing} did not"
        with self.assertRaisesRegex(RuntimeError, f"{facts}.*TORCH_OVERRIDES_DISABLE=generate"):
            model.generate(torch.ones(5, device=device()))
        del os.environ["TORCH_OVERRIDES_TIMEOUT"]

    @pytest.mark.slow
    @parametrize("api", apis())
    def test_ranks_that_come_one_after_another_never_pair_up(self, api):
        twins = Twins(api)
        for rank, missing in enumerate(("ranks 1, 2", "ranks 0, 2", "ranks 0, 1")):
            if self.rank == rank:
                self.give_up(twins.model, missing)
            dist.barrier()
        if self.rank != 1:
            self.give_up(twins.model, "rank 1")
        dist.barrier()
        twins.infer(generate)
        twins.train()

    @parametrize("api", apis())
    def test_a_late_rank_is_named_in_the_log_and_waited_for(self, api):
        twins, meeting.WARN_AFTER_SECONDS = Twins(api), 0.5
        dist.barrier()
        time.sleep(2 * (self.rank == 2))
        with self.our_notices() as said:
            twins.infer(generate)
        self.assertEqual(len(said), int(self.rank != 2))
        for message in said:
            self.assertRegex(message, r"Net.generate\(\).* rank 2 did not.* up to \d+ s")

    @parametrize("api", apis())
    def test_a_rank_that_saves_or_loads_a_part_alone_gets_an_error(self, api):
        twins, os.environ["TORCH_OVERRIDES_TIMEOUT"] = Twins(api), "0.3"
        for function, *state in ((get_part_state_dict,), (set_part_state_dict, {})):
            if self.rank == 0:
                facts = rf"{function.__name__}\(Net, 'head'\) on rank 0 .* ranks 1, 2 did not"
                with self.assertRaisesRegex(RuntimeError, facts):
                    function(twins.model, "head", *state)
        dist.barrier()
        del os.environ["TORCH_OVERRIDES_TIMEOUT"]
        self.assertEqual(list(get_part_state_dict(twins.model, "head")), ["weight", "bias"])

    @parametrize("api", apis())
    def test_ranks_that_call_two_models_of_one_class_do_not_pair_up(self, api):
        policy, opponent = Twins(api), Twins(api)
        os.environ["TORCH_OVERRIDES_TIMEOUT"] = "0.5"
        with self.assertRaisesRegex(RuntimeError, "Calling Net.head .* did not make the same call"):
            (opponent if self.rank else policy).model.head(torch.ones(5, device=device()))
        del os.environ["TORCH_OVERRIDES_TIMEOUT"]
        dist.barrier()
        policy.infer(generate)

    def test_the_default_is_half_the_groups_timeout(self):
        group = dist.new_group(timeout=datetime.timedelta(seconds=4))
        twins = Twins(process_group=group)
        if self.rank == 0:
            with self.assertRaisesRegex(RuntimeError, "within 2 s"):
                twins.infer(generate)

    def test_a_lone_call_after_a_forward_gets_an_error_where_stock_hangs(self):
        """The root's own weights are still unsharded, so only the units inside it all-gather."""
        twins, os.environ["TORCH_OVERRIDES_TIMEOUT"] = Twins(), "0.3"
        twins.infer(lambda model, x: model(x))
        if self.rank == 0:
            with self.assertRaisesRegex(RuntimeError, "branch on rank 0 .* ranks 1, 2 did not"):
                twins.model.branch(twins.batches()[0])
        dist.barrier()
        del os.environ["TORCH_OVERRIDES_TIMEOUT"]
        twins.infer(lambda model, x: model.branch(x))

    def test_the_store_does_not_grow(self):
        twins = Twins()
        store = dist.distributed_c10d._get_default_store()

        def keys():
            dist.barrier()
            return max(from_every_rank(store.num_keys()))

        before = keys()
        if self.rank == 0:
            self.give_up(twins.model, "ranks 1, 2")
        dist.barrier()
        self.assertGreater(meetings_of(lambda: [twins.infer(generate) for _ in range(10)]), 9)
        self.assertEqual(keys(), before)

    @parametrize("api", apis())
    def test_no_meeting_where_nothing_must_be_gathered(self, api):
        keep = {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP}
        twins = Twins(api, **(keep if api == 1 else {"reshard_after_forward": False}))
        counts = [meetings_of(lambda: twins.infer(generate)) for _ in range(2 + self.rank)]
        self.assertEqual(counts, [1] + [0] * (1 + self.rank))

    @parametrize("api", apis())
    def test_only_the_units_own_ranks_meet(self, api):
        group = dist.new_group([1, 2])
        if self.rank > 0:
            twins = Twins(api, **on_group(api, group))
            self.assertEqual(meetings_of(lambda: twins.infer(generate)), 1)

    def test_simulated_ranks_are_not_waited_for(self):
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
        twins = Twins()
        self.assertEqual(meetings_of(lambda: twins.model.generate(twins.batches()[0])), 0)
        dist.destroy_process_group()
        start_rank(self.rank, self.world_size, self.folder / "restored")


if __name__ == "__main__":
    run_tests()
