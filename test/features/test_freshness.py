"""An edit counts in the next forward, backward and checkpoint, whatever ran before it."""

import functools
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

import torch_overrides
from harness.case import RankTest, apis, control, fault, needs, standalone
from harness.features import FEATURES
from harness.models import CONFIGS, DEFAULT, KEEP, WIDTH, Net, low_precision, wide_net, wrap
from harness.recording import collectives_of, meetings_of, operations_of
from harness.twins import Twins, from_every_rank, through, whole
from torch_overrides import get_full_parameter, reshard

EDITS = [
    lambda model, _: [param.mul_(0.5) for param in model.parameters()],
    lambda model, _: [param.data.neg_() for param in model.parameters()],
    lambda _, earlier: [param.data.add_(0.25) for param in earlier],
    lambda model, _: torch._foreach_mul_(list(model.parameters()), 1.5),
]

LOST = r"the edit of Net\.head\.\w+ is lost"


def edit(twins, how, earlier=(None, None)):
    with torch.no_grad():
        for model, params in zip(twins, earlier):
            how(model, params)


def one_row_head():
    """FSDP2 gives the first rank all of it."""
    return torch.nn.Linear(WIDTH, 1)


def with_one_row_head():
    net = Net()
    net.head = one_row_head()
    return net


def kinds(action):
    return [kind for kind, _ in collectives_of(action)]


@instantiate_parametrized_tests
class TestEdits(RankTest):
    @pytest.mark.slow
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
                if "mp_policy" in config and how is not EDITS[2]:
                    reshard(twins.model)  # an edit in low precision is refused
                shows_views = any(type(each) is torch.Tensor for each in twins.model.parameters())
                if shows_views and how is EDITS[1]:
                    reshard(twins.model)  # no counter shows `.data` of a view: see docs/limits.md
                edit(twins, how, earlier)
                use()
                twins.assert_same()

    @parametrize("api", apis())
    def test_through_an_attribute(self, api):
        def in_place(model, _):
            model.head.weight.mul_(2), model.head.bias.zero_()

        def through_data(model, _):
            model.head.weight.data.mul_(2), model.head.bias.data.zero_()

        # No counter shows an edit of `.data` of a flat parameter's view, which is no Parameter.
        cases = [({}, in_place), (DEFAULT[api], in_place), (DEFAULT[api], through_data)]
        for (config, how), use in itertools.product(cases, ("infer", "assert_same_state", "train")):
            twins = Twins(api, wide_net(api), **config)
            twins.infer()
            edit(twins, how)
            getattr(twins, use)()
            reshard(twins.model)
            twins.assert_same()

    @standalone
    @parametrize("api", apis())
    def test_through_an_attribute_in_low_precision_is_refused(self, api):
        for use in (Twins.train, lambda twins: reshard(twins.model)):
            twins = Twins(api, wide_net(api), **low_precision(api, torch.float32))
            twins.renew_optimizers()
            twins.infer()
            with torch.no_grad():
                for layer in (twins.model.head, twins.model.branch[1]):  # in each rank's shard
                    layer.weight.mul_(2)
            with self.assertRaisesRegex(RuntimeError, "weight is lost.*float32.*overrides.reshard"):
                use(twins)
            twins.infer()
            for model in twins:
                model.zero_grad()
            twins.train()

    @standalone
    @parametrize("api", apis())
    def test_an_edit_of_one_row_is_refused_on_the_rank_that_holds_it(self, api):
        """The others cannot tell it from an edit that was undone, which one rank may make alone."""
        twins = Twins(api, wide_net(api), **low_precision(api, torch.float32))
        twins.infer()
        with torch.no_grad():
            twins.model.head.weight[0].mul_(2)
        try:
            reshard(twins.model)
            is_refused = False
        except RuntimeError as error:
            self.assertRegex(str(error), LOST)
            is_refused = True
        self.assertEqual(from_every_rank(is_refused), [True, False])
        twins.infer()  # the model is usable, without the edit

    @parametrize("api", apis())
    def test_that_changes_one_ranks_shard_only(self, api):
        def listed(model):
            return [param for name, param in model.named_parameters() if "head.bias" in name]

        edits = [
            lambda model, _: listed(model)[0].add_(1),
            lambda model, _: listed(model)[0].data.add_(1),
            lambda model, _: torch._foreach_add_(listed(model), 1),
            lambda _, earlier: earlier[0].data.add_(1),
            lambda _, earlier: earlier[1].add_(1),
            lambda _, earlier: torch._foreach_add_(earlier[:1], 1),
            lambda _, earlier: torch._foreach_add_(earlier[1:], 1),
            lambda _, earlier: torch._foreach_add_([earlier[0].detach()], 1),
        ]
        for config, forward in itertools.product((DEFAULT, KEEP), ("infer", "losses")):
            twins = Twins(api, with_one_row_head, **config[api])
            earlier = [[*listed(model), listed(model)[0].data] for model in twins]
            twins.renew_optimizers()
            for how in edits:
                getattr(twins, forward)()
                edit(twins, how, earlier)
                twins.infer()
            twins.train()

    @needs("fsdp2")
    def test_through_an_alias_from_before_the_first_forward(self):
        """Older releases move the last rank's shards, which are shorter, in that forward."""
        for config in (DEFAULT, KEEP):
            twins = Twins(2, **config[2])
            aliases = [[param.data for param in model.parameters()] for model in twins]
            for use in (twins.train, twins.infer, twins.infer):
                use()
                edit(twins, lambda _, earlier: [alias.mul_(0.5) for alias in earlier], aliases)
            twins.assert_same_state()

    @standalone
    @parametrize("api", apis())
    def test_a_rank_that_edits_alone_says_so(self, api):
        twins = Twins(api, **KEEP[api])
        shard = twins.model.head.weight.data
        twins.infer()
        os.environ["TORCH_OVERRIDES_TIMEOUT"] = "0.5"
        if self.rank == 0:
            (shard.to_local() if api == 2 else shard).add_(1)
            with self.assertRaisesRegex(RuntimeError, "After an edit.* of Net .* rank 1 did not"):
                twins.infer()

    @parametrize("api", apis())
    def test_through_a_detached_alias(self, api):
        twins = Twins(api, **KEEP[api])
        held = [[param.detach() for param in model.parameters()] for model in twins]
        for _ in range(2):
            twins.infer()
            edit(twins, lambda _, earlier: [alias.add_(0.25) for alias in earlier], held)
        twins.infer()
        twins.train()

    @parametrize("api", apis(fsdp2=[control]))
    def test_below_the_precision_of_the_copy(self, api):
        twins = Twins(api, wide_net(api), **KEEP[api], **low_precision(api, torch.float32))
        shards = [list(model.parameters()) for model in twins]
        for _ in range(2):
            twins.infer()
            edit(twins, lambda _, earlier: [each.data.mul_(1 + 1e-8) for each in earlier], shards)
        twins.tolerance = 1e-12
        twins.assert_same()
        twins.tolerance = 1e-5
        reshard(twins.model)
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
    def test_of_both_the_copy_and_the_shard_need_a_reshard_in_between(self):
        for first, second in itertools.permutations((EDITS[0], EDITS[2])):
            twins = Twins(2)
            earlier = [list(model.parameters()) for model in twins]
            twins.infer()
            edit(twins, first, earlier)
            reshard(twins.model)
            edit(twins, second, earlier)
            twins.infer()
            for how in (first, second):
                edit(twins, how, earlier)
            with self.assertRaisesRegex(RuntimeError, LOST + ".*shard was edited too.*reshard"):
                twins.infer()

    @parametrize("api", apis())
    def test_a_fused_step_after_validation(self, api):
        twins = Twins(api, **KEEP[api])
        fused = {"fused": True} if FEATURES["fused_optimizers"] else {"foreach": True}
        twins.make_optimizer = functools.partial(torch.optim.Adam, lr=0.1, eps=1.0, **fused)
        twins.renew_optimizers()
        for _ in range(2):
            twins.backward()
            twins.infer()
            twins.step()
            twins.infer()

    @fault("non-leaf Tensor|differs from the twin's")
    @parametrize("api", apis())
    def test_an_optimizer_that_is_built_after_a_forward(self, api):
        for forward in ("infer", "losses"):
            twins = Twins(api, **KEEP[api])
            getattr(twins, forward)()
            twins.renew_optimizers()
            twins.train()

    @needs("fsdp2")
    def test_clearing_and_clipping_gradients_after_validation(self):
        twins = Twins(2)
        twins.backward()
        twins.infer()
        norms = [nn.utils.clip_grad_norm_(model.parameters(), 0.01) for model in twins]
        twins.assert_same()
        self.assertEqual(whole(norms[0]), norms[1])
        for model in twins:
            model.zero_grad()
        twins.assert_same()

    @fault("Inference tensors|inference tensor")
    @needs("fsdp2")
    def test_the_first_forward_is_under_inference_mode(self):
        for call in (through(), through("head"), lambda model, x: model.generate(x)):
            twins = Twins(2)
            with torch.inference_mode():
                call(twins.model, twins.batches()[0])
            twins.train()

    @fault(r"(?s)in assert_same_state\b.*Tensor-likes are not close")
    @needs("fsdp2")
    def test_resharding_to_a_smaller_mesh_or_along_another_dimension(self):
        from torch.distributed.tensor import Shard

        def make():
            return nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, 6))

        def by_columns(param):
            return Shard(1) if param.shape == (6, 4) else None

        for options in ({"reshard_after_forward": 1}, {"shard_placement_fn": by_columns}):
            twins = Twins(2, make, wrap, **options)
            for how in (EDITS[0], EDITS[1], EDITS[3]):
                twins.infer()
                edit(twins, how)
                twins.infer()
                twins.assert_same_state()


@instantiate_parametrized_tests
class TestWeightsAsTensors(RankTest):
    @staticmethod
    def project(features):
        def call(model, x):
            with torch.no_grad():
                hidden = features(model, x)
            return nn.functional.linear(hidden, model.head.weight, model.head.bias)

        return call

    @needs("fsdp2")
    def test_the_head_learns_from_an_inner_calls_features(self):
        Twins(2).train(self.project(through("branch.1")))

    @standalone
    @needs("fsdp2")
    def test_a_gradient_that_nothing_reduces_raises_at_the_step(self):
        twins = Twins(2)
        twins.renew_optimizers()
        twins.backward(self.project(through()))
        with self.assertRaisesRegex(RuntimeError, "miss a gradient of Net.*get_full_parameter"):
            twins.step()
        twins.assert_same(gradients=False)

        def remedied(model, x):
            with torch.no_grad():
                hidden = model(x)
            reshard(model)
            head = [get_full_parameter(model, f"head.{name}") for name in ("weight", "bias")]
            return nn.functional.linear(hidden, *head)

        for model in twins:
            model.zero_grad()
        twins.train(remedied)

    @standalone
    def test_a_flat_parameters_view_is_never_silently_left_out(self):
        twins = Twins(1)
        with self.assertRaisesRegex(RuntimeError, "size of tensor"):
            twins.backward(self.project(through("branch.1")))
            twins.step()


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

    @standalone
    @parametrize("api", apis())
    def test_forwards_add_no_tensor_operation_and_no_meeting(self, api):
        def run(config):
            twins = Twins(api, **config)
            twins.train()
            x = twins.batches()[0]
            with torch.no_grad():
                twins.model(x), twins.model(x)
                for param in twins.model.parameters():
                    param.detach().sum()
                self.assertEqual(meetings_of(lambda: twins.model(x)), 0)
                return operations_of(lambda: twins.model(x))

        configs = (KEEP[api], DEFAULT[api], {})
        ours = list(map(run, configs))
        torch_overrides.revert()
        self.assertEqual(ours, list(map(run, configs)))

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
