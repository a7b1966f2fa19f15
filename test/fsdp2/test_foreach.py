"""A model with both DTensors and plain parameters takes the foreach paths, as on a GPU."""

import copy
import functools
import itertools
import math

import torch
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

from harness.case import RankTest, device, needs, standalone
from harness.models import DEFAULT, KEEP, rootless
from harness.twins import Twins, assert_same_state, whole

pytestmark = needs("fsdp2")


def hand_wrapped(optimizer=torch.optim.SGD, **options):
    twins = Twins(2, sharder=rootless)
    twins.make_optimizer = functools.partial(optimizer, lr=0.1, **options)
    twins.renew_optimizers()
    return twins


@instantiate_parametrized_tests
class TestForeach(RankTest):
    @parametrize("path", ["foreach", "fused"])
    def test_a_step_leaves_the_groups_and_the_state_dict_as_they_are(self, path):
        for optimizer, options in (
            (torch.optim.AdamW, {"eps": 1.0, "amsgrad": True}),
            (torch.optim.Adam, {"eps": 1.0, "weight_decay": 0.1}),
        ):
            twins = hand_wrapped(optimizer, **options, **{path: True})
            twins.train()
            (group,) = twins.optimizers[0].param_groups
            self.assertEqual(
                list(map(id, group["params"])), list(map(id, twins.model.parameters()))
            )
            ours, wanted = (each.state_dict() for each in twins.optimizers)
            self.assertEqual(ours["param_groups"], wanted["param_groups"])
            self.assertEqual(list(ours["state"]), list(wanted["state"]))
            for at, state in wanted["state"].items():
                assert_same_state(ours["state"][at], state)
            twins.optimizers[0].load_state_dict(copy.deepcopy(ours))
            twins.train(steps=1)

    def test_other_optimizers(self):
        hand_wrapped(momentum=0.9, foreach=True).train()
        for optimizer in (torch.optim.Adagrad, torch.optim.RMSprop, torch.optim.Adadelta):
            hand_wrapped(optimizer, eps=1.0, foreach=True).train()

    def test_zeroing_the_gradients_in_place(self):
        twins = hand_wrapped(foreach=True)
        for _ in range(2):
            twins.backward()
            for optimizer in twins.optimizers:
                optimizer.zero_grad(set_to_none=False)
            twins.assert_same()

    @parametrize("foreach", [None, True])
    def test_clipping(self, foreach):
        twins = hand_wrapped(foreach=True)
        twins.backward()
        got, wanted = (
            nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=foreach) for model in twins
        )
        self.assertEqual(whole(got), wanted)
        twins.assert_same()

    def test_clipping_by_value(self):
        twins = hand_wrapped(foreach=True)
        twins.backward()
        for model in twins:
            nn.utils.clip_grad_value_(model.parameters(), 0.01, foreach=True)
        twins.assert_same()

    @parametrize("path", ["foreach", "fused"])
    def test_a_scaler_skips_a_step_on_every_rank_if_one_overflows(self, path):
        twins = hand_wrapped(torch.optim.Adam, eps=1.0, **{path: True})
        scalers = [torch.amp.GradScaler(device().type, init_scale=4.0) for _ in twins]
        for overflowing in (None, "head", "decoder.mix", None):
            for scaler, loss in zip(scalers, twins.losses()):
                scaler.scale(loss).backward()
            if overflowing:
                for model in twins if self.rank == 1 else [twins.twin]:
                    gradient = model.get_submodule(overflowing).bias.grad
                    getattr(gradient, "_local_tensor", gradient)[0] = math.inf
            for scaler, optimizer in zip(scalers, twins.optimizers):
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            twins.assert_same()
            self.assertEqual(*(scaler.get_scale() for scaler in scalers))

    @standalone
    def test_a_foreach_edit_of_the_shards_counts_after_a_validation(self):
        edits = [
            lambda params: torch._foreach_mul_(params, 0.5),
            lambda params: torch._foreach_add_([each.data for each in params], 0.25),
            lambda params: torch._foreach_lerp_(params, [-each for each in params], 0.25),
        ]
        for config, options in itertools.product(
            (DEFAULT[2], KEEP[2]), ({}, {"sharder": rootless})
        ):
            twins = Twins(2, **config, **options)
            shards = [list(model.parameters()) for model in twins]
            for edit in edits:
                twins.infer()
                with torch.no_grad():
                    for params in shards:
                        edit(params)
            twins.infer()


if __name__ == "__main__":
    run_tests()
