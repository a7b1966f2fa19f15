"""An edit counts in the next forward, backward and checkpoint, whatever ran before it."""

import itertools
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

import torch_overrides
from harness.case import RankTest, apis, control, fault, needs, standalone
from harness.models import CONFIGS, WIDTH, Net, low_precision, wide_net
from harness.recording import collectives_of, meetings_of
from harness.twins import Twins, through

KEEP = {
    1: {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP, "use_orig_params": True},
    2: {"reshard_after_forward": False},
}
DEFAULT = {1: {"use_orig_params": True}, 2: {}}
EDITS = [
    lambda model, _: [param.mul_(0.5) for param in model.parameters()],
    lambda model, _: [param.data.neg_() for param in model.parameters()],
    lambda _, earlier: [param.data.add_(0.25) for param in earlier],
    lambda model, _: torch._foreach_mul_(list(model.parameters()), 1.5),
]


def edit(twins, how, earlier=(None, None)):
    with torch.no_grad():
        for model, params in zip(twins, earlier):
            how(model, params)


def one_row_head():
    """FSDP2 gives the first rank all of it."""
    return torch.nn.Linear(WIDTH, 1)


def kinds(action):
    return [kind for kind, _ in collectives_of(action)]


@instantiate_parametrized_tests
class TestEdits(RankTest):
    @parametrize("api", apis())
    def test_after_any_forward_with_no_backward(self, api):
        for config in (*CONFIGS[api], low_precision(api, torch.float32)):
            twins = Twins(api, wide_net(api), **config)
            earlier = [list(model.parameters()) for model in twins]
            twins.renew_optimizers()
            forwards = [
                twins.infer,
                twins.losses,  # with gradients on, and the result dropped
                lambda: twins.infer(through("encoder")),
                lambda: twins.infer(lambda model, x: model.generate(x)),
                lambda: twins.infer(through("head")),
            ]
            uses = [twins.infer, twins.assert_same_state, lambda: twins.train(steps=1)]
            for forward, how, use in zip(
                forwards * 2, itertools.cycle(EDITS), itertools.cycle(uses)
            ):
                forward()
                edit(twins, how, earlier)
                use()
                twins.assert_same()

    @parametrize("api", apis())
    def test_through_an_attribute(self, api):
        configs = [{}, low_precision(api, torch.float32), DEFAULT[api]]
        for config, use in itertools.product(configs, ("infer", "assert_same_state", "train")):
            twins = Twins(api, wide_net(api), **config)
            twins.infer()
            edit(
                twins,
                lambda model, _: (model.head.weight.data.mul_(2), model.head.bias.data.zero_()),
            )
            getattr(twins, use)()
            twins.assert_same()

    @parametrize("api", apis())
    def test_of_one_ranks_shard_only(self, api):
        for forward, use in itertools.product(
            ("infer", "losses"), ("infer", "assert_same_state", "train")
        ):
            twins = Twins(api, **DEFAULT[api])
            shard = twins.model.head.weight.data
            getattr(twins, forward)()
            twins.twin.head.weight.data[0, 0] = 3
            if self.rank == 0:
                (shard.to_local() if api == 2 else shard).view(-1)[0] = 3
            getattr(twins, use)()

    @standalone
    @parametrize("api", apis())
    def test_a_rank_that_alone_sees_it_where_the_others_stay_local_says_so(self, api):
        twins = Twins(api, **KEEP[api])
        shard = twins.model.head.weight.data
        twins.infer()
        os.environ["TORCH_OVERRIDES_TIMEOUT"] = "0.5"
        if self.rank == 0:
            (shard.to_local() if api == 2 else shard).add_(1)
            with self.assertRaisesRegex(RuntimeError, "After an edit.* of Net .* rank 1 did not"):
                twins.infer()

    @standalone
    @needs("fsdp2")
    def test_a_rank_that_holds_no_row_of_a_kept_head(self):
        for unseen in (EDITS[1], EDITS[3]):
            twins = Twins(2, one_row_head, **KEEP[2])
            twins.infer()
            edit(twins, unseen)
            x = twins.batches()[0]
            if self.rank == 0:
                with (
                    mock.patch.dict(os.environ, TORCH_OVERRIDES_TIMEOUT="0.5"),
                    self.assertRaisesRegex(RuntimeError, "rank 1 did not.* Edit each parameter"),
                ):
                    twins.model(x)
            dist.barrier()
            edit(twins, EDITS[0])
            twins.infer()
            twins.train()

    @parametrize("api", apis())
    def test_below_the_precision_of_the_copy(self, api):
        twins = Twins(api, wide_net(api), **KEEP[api], **low_precision(api, torch.float32))
        for _ in range(2):
            twins.infer()
            edit(
                twins, lambda model, _: [param.data.mul_(1 + 1e-8) for param in model.parameters()]
            )
        twins.tolerance = 1e-12
        twins.assert_same()
        twins.tolerance = 1e-5
        edit(twins, EDITS[1])
        twins.infer()

    @parametrize("api", apis(fsdp1=[control]))
    def test_freezing_after_validation(self, api):
        for freeze in (
            lambda head: head.requires_grad_(False),
            lambda head: head.weight.requires_grad_(False),
        ):
            twins = Twins(api, **DEFAULT[api])
            twins.train(steps=1)
            twins.infer()
            for model in twins:
                freeze(model.head)
            twins.train()

    @needs("fsdp2")
    def test_after_unshard_and_by_assignment(self):
        twins = Twins(2)
        earlier = [list(model.parameters()) for model in twins]
        for _ in range(2):
            twins.model.unshard()
            twins.infer()
            edit(twins, EDITS[2], earlier)
        twins.model.reshard()
        twins.infer()
        for model in twins:
            model.head.weight.data = model.head.weight.data * 2
        twins.train()

    def test_a_step_that_touches_one_ranks_shard_only(self):
        def frozen():
            net = Net().requires_grad_(False)
            net.head.weight.requires_grad_(True)
            return net

        twins = Twins(net=frozen, **KEEP[1])
        twins.renew_optimizers()
        twins.backward()
        twins.infer()
        twins.step()
        twins.infer()
        twins.step()  # with no gradients, which the rank with empty pieces cannot know
        twins.train()

    @needs("fsdp2")
    @parametrize("kept_by", ["validation", "backward"])
    def test_a_foreach_step_of_a_head_that_one_rank_holds(self, kept_by):
        os.environ["TORCH_OVERRIDES_TIMEOUT"] = "5"
        twins = Twins(2, one_row_head, **KEEP[2])
        twins.model.set_reshard_after_backward(kept_by == "validation")
        for optimizer in twins.optimizers:
            optimizer.param_groups[0]["foreach"] = True
        for _ in range(2):
            twins.backward()
            if kept_by == "validation":
                twins.infer()
            twins.step()
            twins.infer()

    @standalone
    @needs("fsdp2")
    def test_both_kinds_of_edit_to_one_weight_warn(self):
        twins = Twins(2)
        twins.infer()
        twins.model.head.weight.data.add_(1)
        edit(twins, EDITS[0])
        with self.assertWarnsRegex(UserWarning, "a weight of Net was edited both"):
            twins.infer()

    @fault("Inference tensors|inference tensor")
    @needs("fsdp2")
    def test_the_first_forward_is_under_inference_mode(self):
        for call in (through(), through("head"), lambda model, x: model.generate(x)):
            twins = Twins(2)
            with torch.inference_mode():
                call(twins.model, twins.batches()[0])
            twins.train()

    @fault("Tensor")
    @needs("fsdp2")
    def test_parameters_shows_the_shards_between_passes(self):
        twins = Twins(2, **KEEP[2])
        shards = list(map(id, twins.model.parameters()))
        for forward in (twins.infer, twins.losses):
            forward()
            self.assertTrue(list(map(id, twins.model.parameters())) == shards, "a whole Tensor")
            self.assertEqual(twins.model.head.weight, twins.twin.head.weight)


@instantiate_parametrized_tests
class TestWhatItCosts(RankTest):
    @standalone
    @parametrize("api", apis())
    def test_collectives_against_stock(self, api):
        def run(config):
            twins = Twins(api, **config)
            actions = (twins.backward, twins.infer, twins.infer, twins.backward, twins.backward)
            return [kinds(action) for action in actions]

        self.assertEqual(_global_optimizer_post_hooks, {})
        ours = [run(config) for config in (KEEP[api], DEFAULT[api])]
        self.assertEqual(meetings_of(Twins(api).train), 0)
        torch_overrides.revert()
        stock = [run(config) for config in (KEEP[api], DEFAULT[api])]
        self.assertEqual(ours, stock)

    @control
    @needs("fsdp2")
    def test_parameters_are_whole_until_the_backward_and_after_unshard(self):
        def penalised(model, x):
            output = model(x)
            return output + sum(param.square().sum() for param in model.head.parameters())

        twins = Twins(2)
        twins.train(penalised)
        twins.model.unshard()
        twins.infer()
        self.assertEqual(list(twins.model.head.parameters()), list(twins.twin.head.parameters()))
        twins.model.head.bias.data.add_(1)  # scribbled on, and thrown away
        twins.model.reshard()
        twins.train()

    @control
    @parametrize("api", apis())
    def test_ranks_that_take_different_paths_after_validation(self, api):
        class Short(Net):
            def forward(self, x, short=False):
                return self.head(x) if short else super().forward(x)

        twins = Twins(api, Short)
        twins.infer()
        with torch.set_grad_enabled(self.rank == 0):
            twins.model(twins.batches()[0])
        twins.infer()
        if self.rank == 0:
            twins.infer(lambda model, x: model(x, short=True))
        dist.barrier()
        twins.infer()

    @control
    @needs("fsdp2")
    def test_a_frozen_reference_pass_between_forward_and_backward(self):
        twins = Twins(2)
        twins.renew_optimizers()
        losses = twins.losses()
        twins.model.head.requires_grad_(False)
        twins.infer()
        twins.model.head.requires_grad_(True)
        for loss in losses:
            loss.backward()
        twins.assert_same()

    @needs("gathers_in_inference_mode")
    @control
    @parametrize("api", apis())
    def test_a_model_that_is_built_in_inference_mode(self, api):
        with torch.inference_mode():
            twins = Twins(api)
            for _ in range(2):
                twins.infer()

    @control
    def test_one_rank_summons_a_root_that_is_gathered(self):
        twins = Twins()
        twins.infer()
        if self.rank == 0:
            with FSDP.summon_full_params(twins.model, recurse=False):
                self.assertEqual(twins.model.head.weight, twins.twin.head.weight)
        dist.barrier()
        twins.infer()


if __name__ == "__main__":
    run_tests()
