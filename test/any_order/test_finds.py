"""Orders that the state machine found, kept by name."""

import contextlib
import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.distributed.fsdp import BackwardPrefetch, ShardingStrategy
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils.checkpoint import checkpoint

import torch_overrides
from harness.case import RankTest, apis, control, device, fault, needs, standalone
from harness.models import WIDTH, Leaf, Net, low_precision, part_of, rootless, wide_net, wrap
from harness.recording import collectives_of, meetings_of
from harness.twins import Twins, from_every_rank, gathered_units, through
from torch_overrides import no_sync

# Low for a model in float64.
UNSHARDED_IN_LOW_PRECISION = {
    "sharding_strategy": ShardingStrategy.NO_SHARD,
    **low_precision(1, torch.float32),
}


@instantiate_parametrized_tests
class TestFinds(RankTest):
    def accumulate(self, api, first, last):
        twins = Twins(api, sharder=rootless)
        with no_sync(twins.model):
            twins.backward(through(first))
        twins.train(through(last), steps=1)

    @parametrize("api", apis())
    def test_a_backward_that_reaches_no_unit_ends_their_accumulation(self, api):
        self.accumulate(api, "decoder.leaf", "head")

    @parametrize("api", apis())
    def test_an_inner_units_backward_ends_the_loose_parameters_accumulation(self, api):
        self.accumulate(api, "head", "decoder.leaf")

    @control
    @parametrize("api", apis())
    def test_the_head_is_called_again_after_the_forward_without_a_meeting(self, api):
        """All ranks reduce for the forward's sake, so none can be in this backward alone."""
        twins = Twins(api)

        def call(model, x):
            return checkpoint(model, x, use_reentrant=False) + model.head(x)

        self.assertEqual(meetings_of(lambda: twins.backward(call)), 0)
        twins.step()
        twins.assert_same()

    @control
    @needs("fsdp2")
    def test_a_kept_head_is_called_before_the_forward_without_a_meeting(self):
        """One rank may add such a term alone, since the forward gives each weight a gradient."""
        twins = Twins(2)
        twins.renew_optimizers()
        twins.infer()
        self.assertEqual(meetings_of(lambda: twins.backward(lambda m, x: m.head(x) + m(x))), 0)
        twins.step()
        twins.assert_same()

    @control
    def test_an_unsharded_head_is_called_after_the_forward_without_a_meeting(self):
        twins = Twins(sharding_strategy=ShardingStrategy.NO_SHARD, use_orig_params=True)
        self.assertEqual(meetings_of(lambda: twins.backward(lambda m, x: m(x) + m.head(x))), 0)
        twins.assert_same()

    @standalone
    def test_generate_reads_an_unsharded_flat_weight_under_mixed_precision(self):
        class Reading(Leaf):
            def generate(self):
                return self.bias + 1

        twin = Reading().double().to(device())
        model = wrap(copy.deepcopy(twin), **UNSHARDED_IN_LOW_PRECISION)
        with torch.no_grad():
            self.assertEqual(model.generate(), twin.generate())  # in full precision, as on stock
            model(twin.bias)  # this leaves views of freed memory
            self.assertEqual(model.generate(), twin.generate().float())

    @control
    def test_generate_calls_an_unsharded_flat_layer_in_full_precision_before_any_forward(self):
        class Calling(Net):
            @torch.no_grad()
            def generate(self, x):
                return self.head(x)

        twin = Calling().double().to(device())
        model = wrap(copy.deepcopy(twin), **UNSHARDED_IN_LOW_PRECISION)
        x = torch.randn(3, WIDTH, dtype=torch.float64, device=device())
        for _ in range(2):
            self.assertEqual(model.generate(x), twin.generate(x), atol=0, rtol=0)

    @standalone
    @parametrize("use_orig_params", [False, True])
    def test_an_unsharded_layer_trains_in_low_precision(self, use_orig_params):
        twins = Twins(
            net=lambda: Net().double(),
            tolerance=1e-4,
            use_orig_params=use_orig_params,
            **UNSHARDED_IN_LOW_PRECISION,
        )
        self.assertEqual(twins.model.head(twins.batches()[0]).dtype, torch.float32)
        twins.train(through("head"))

    @standalone
    def test_an_unsharded_units_registered_method_computes_as_its_forward_does(self):
        class Scoring(Leaf):
            def score(self, x):
                return Leaf.forward(self, x)

        model = wrap(Scoring().double(), **UNSHARDED_IN_LOW_PRECISION)
        torch_overrides.register_fsdp_forward_method(model, "score")
        x = torch.randn(3, WIDTH, dtype=torch.float64, device=device())
        with torch.no_grad():
            self.assertEqual(model.score(x), model(x), atol=0, rtol=0)

    @fault("differs from the twin's")
    def test_a_reentrant_checkpoint_is_reduced_after_a_dropped_graph(self):
        twins = Twins(net=lambda: Net().double(), tolerance=1e-4, **UNSHARDED_IN_LOW_PRECISION)
        twins.losses()
        twins.backward(lambda model, x: checkpoint(model, x.requires_grad_(), use_reentrant=True))
        twins.assert_same()

    @standalone
    @needs("fsdp2")
    def test_a_units_generate_initialises_the_root_that_make_root_made(self):
        class Generating(Leaf):
            def generate(self, x):
                return self(x) + self.bias

        def wrap_each(net, api):
            return torch_overrides.make_root(nn.Sequential(*(wrap(layer, api) for layer in net)))

        twins = Twins(2, lambda: nn.Sequential(Generating(), Generating()), wrap_each)
        twins.infer(lambda model, x: model[1].generate(x))
        twins.infer()

    @control
    def test_a_low_precision_head_shares_a_backward_with_the_forward_without_a_meeting(self):
        twins = Twins(1, wide_net(1), tolerance=1e-4, **low_precision(1, torch.float32))
        self.assertEqual(meetings_of(lambda: twins.backward(lambda m, x: m.head(m(x)))), 0)
        twins.assert_same()

    @control
    def test_a_kept_fsdp1_head_that_runs_in_a_thread_shares_the_forwards_backward(self):
        """Each thread numbers its autograd nodes from zero, so the lower may be the later."""
        twins = Twins(1)
        twins.train(steps=1)

        def call(model, x):
            hidden = model(x)
            with ThreadPoolExecutor(1) as pool:
                return hidden + pool.submit(model.head, hidden).result()

        self.assertEqual(meetings_of(lambda: twins.backward(call)), 0)
        twins.step()
        twins.assert_same()

    @control
    def test_one_rank_takes_a_gradient_through_a_kept_fsdp1_head(self):
        twins = Twins(1)
        twins.infer()
        x = twins.batches()[0].requires_grad_()
        if self.rank == 0:
            self.assertEqual(*(torch.autograd.grad(each.head(x).sum(), x) for each in twins))
        self.assertEqual(*from_every_rank(gathered_units(twins.model)))
        twins.train()

    @control
    def test_an_inputs_gradient_through_a_kept_fsdp1_head_that_is_frozen(self):
        twins = Twins(1, lambda: Net().requires_grad_(False))
        twins.infer()
        x = twins.batches()[0].requires_grad_()
        self.assertEqual(*(torch.autograd.grad(each.head(x).sum(), x) for each in twins))
        twins.infer()

    @control
    def test_a_no_shard_layer_is_recomputed_after_the_model_without_a_meeting(self):
        twins = Twins(1, sharding_strategy=ShardingStrategy.NO_SHARD)

        def call(model, x):
            return sum(checkpoint(part, x, use_reentrant=False) for part in (model.head, model))

        self.assertEqual(meetings_of(lambda: twins.backward(call)), 0)
        twins.step()
        twins.assert_same()

    @fault("RuntimeError not raised")
    @needs("fsdp2")
    def test_the_step_refuses_a_heads_gradient_that_waits_for_a_dropped_graph(self):
        twins = Twins(2, reshard_after_forward=False)
        twins.losses(lambda model, x: model(x))
        twins.backward(lambda model, x: model.head(x.requires_grad_()))
        with self.assertRaisesRegex(RuntimeError, "would miss a gradient of Net.*reshard"):
            twins.step()

    @needs("fsdp2")
    def test_a_head_trains_after_a_dropped_graph_and_a_reshard(self):
        twins = Twins(2, reshard_after_forward=False)
        twins.losses(lambda model, x: model(x))
        torch_overrides.reshard(twins.model)
        twins.backward(lambda model, x: model.head(x.requires_grad_()))
        twins.step()
        twins.assert_same()

    @needs("fsdp2")
    def test_a_units_layers_accumulate_in_different_precisions(self):
        twins = Twins(2, wide_net(2), **low_precision(2, torch.float32))
        for last, is_kept in itertools.product(("", "branch.1"), (False, True)):
            if is_kept:
                twins.infer()
            with no_sync(twins.model):
                twins.backward(through("head"))
            twins.train(through(last), steps=1)

    def test_a_recomputed_root_prefetches_an_unsharded_unit_that_is_in_backward(self):
        def net():
            return nn.Sequential(Leaf(), Leaf(), nn.Linear(WIDTH, WIDTH), Leaf())

        for options in ({}, low_precision(1, torch.float32)):
            options |= {"use_orig_params": True, "forward_prefetch": True}
            twins = Twins(
                1, lambda: net().double(), sharding_strategy=ShardingStrategy.NO_SHARD, **options
            )
            twins.renew_optimizers()
            twins.train(lambda model, x: checkpoint(model, x, use_reentrant=False))
            twins.train()

    def test_an_unsharded_units_layer_is_recomputed_in_low_precision(self):
        options = {"sharding_strategy": ShardingStrategy.NO_SHARD, "use_orig_params": True}
        for name in ("decoder.mix", "head"):

            def recomputed(model, x):
                return checkpoint(part_of(model, name), x.requires_grad_(), use_reentrant=True)

            twins = Twins(1, wide_net(1), **options, **low_precision(1, torch.float32))
            twins.train(recomputed)
            twins.train(lambda model, x: recomputed(model, x) + recomputed(model, 2 * x))

    def test_a_root_is_recomputed_twice_in_one_backward(self):
        for name in ("", "head"):

            def recomputed(model, x):
                return checkpoint(part_of(model, name), x, use_reentrant=False)

            twins = Twins(1, wide_net(1), use_orig_params=True, **low_precision(1, torch.float32))
            twins.train(lambda model, x: recomputed(model, x) + recomputed(model, 2 * x))

    def train_the_decoder_and_then_the_whole(self, twins, prefix=""):
        twins.backward(through(prefix + "decoder"))
        twins.assert_idle(resharded=False)
        twins.step()
        twins.train()

    @fault("a unit is left (in a pass|prefetched)")
    def test_a_parts_backward_prefetches_from_a_root_forward_that_has_none(self):
        twins = Twins(backward_prefetch=BackwardPrefetch.BACKWARD_POST)
        twins.losses()
        self.train_the_decoder_and_then_the_whole(twins)

    def test_a_parts_backward_prefetches_from_a_forward_whose_root_was_replaced(self):
        twins = Twins(sharder=rootless)
        twins.losses()
        twins.extend(nn.Sequential, Leaf())
        twins.model = wrap(twins.model)
        twins.renew_optimizers()
        self.train_the_decoder_and_then_the_whole(twins, "0.")

    def test_a_parts_backward_prefetches_from_a_forward_that_ran_before_adoption(self):
        twins = Twins()
        twins.losses(through("encoder"))
        twins.infer()
        self.train_the_decoder_and_then_the_whole(twins)

    def test_an_unsharded_unit_that_was_prefetched_in_vain_keeps_its_parameters(self):
        options = {"sharding_strategy": ShardingStrategy.NO_SHARD, "use_orig_params": True}
        twins = Twins(**options)
        twins.losses(through("encoder"))
        twins.losses()
        twins.backward(lambda model, x: model.head(model.encoder[1](x)))
        self.assertEqual(len(list(twins.model.parameters())), len(list(twins.twin.parameters())))
        twins.assert_same()

    @fault(r"Expected 18 but got 16")
    def test_a_frozen_unsharded_unit_around_a_trainable_one_keeps_its_parameters(self):
        def frozen():
            net = Net()
            net.decoder.mix.requires_grad_(False)
            return net

        options = {"sharding_strategy": ShardingStrategy.NO_SHARD, "use_orig_params": True}
        twins = Twins(net=frozen, **options)
        twins.backward(through("decoder"))
        self.assertEqual(len(list(twins.model.parameters())), len(list(twins.twin.parameters())))
        twins.train()

    def test_a_model_wrapped_after_its_buffers_were_cast_saves_them_in_full_precision(self):
        options = low_precision(1, torch.float32)
        twins = Twins(net=wide_net(1), **options)
        twins.infer()
        for _ in range(2):
            twins.extend(nn.Sequential, Leaf())
            twins.model = wrap(twins.model, **options)
        twins.assert_same_state()

    def test_a_model_is_wrapped_after_a_forward_that_left_views_as_its_parameters(self):
        options = {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP, "use_orig_params": True}
        twins = Twins(**options)
        twins.renew_optimizers()
        twins.backward()
        twins.losses()
        twins.step()
        twins.extend(nn.Sequential, Leaf())
        twins.model = wrap(twins.model, **options)
        twins.assert_same()
        twins.train()

    @control
    def test_a_unit_that_a_new_one_ignores_keeps_the_views_of_its_forward(self):
        twins = Twins(sharding_strategy=ShardingStrategy.SHARD_GRAD_OP, use_orig_params=True)
        twins.losses()
        ignored = nn.Sequential(twins.model)
        wrap(nn.Sequential(ignored, Leaf()), ignored_modules=[ignored])
        self.assertEqual(twins.model.head.weight, twins.twin.head.weight)

    @fault("RuntimeError not raised")
    def test_an_edit_of_fsdp1s_low_precision_views_is_refused(self):
        options = {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP, "use_orig_params": True}
        twins = Twins(1, wide_net(1), **options, **low_precision(1, torch.float32))
        twins.renew_optimizers()
        twins.losses()
        with torch.no_grad():
            for param in twins.model.parameters():
                param.mul_(0.875)
            twins.model(twins.batches()[0])
        with self.assertRaisesRegex(RuntimeError, "is lost.*would round the edit.*reshard"):
            twins.backward()
            twins.step()

    @needs("fsdp2")
    def test_an_fsdp2_inner_call_that_raises_on_one_rank_reshards_as_on_the_others(self):
        def fail(*_):
            if self.rank == 0:
                raise KeyError

        twins = Twins(2)
        twins.infer()
        with twins.model.decoder.mix.register_forward_hook(fail), contextlib.suppress(KeyError):
            twins.infer(through("decoder.mix"))
        self.assertEqual(*from_every_rank(gathered_units(twins.model)))
        twins.train()

    @control
    def test_a_prefetch_that_comes_before_a_units_backward_is_no_edit(self):
        def net():  # the root returns its child's output, so the child's backward starts first
            return nn.Sequential(nn.Linear(WIDTH, WIDTH), Leaf())

        twins = Twins(net=net, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP)
        twins.infer()
        with twins.model.no_sync():
            twins.backward()
        self.assertEqual(
            [kind for kind, _ in collectives_of(twins.backward)], ["reduce_scatter"] * 2
        )


if __name__ == "__main__":
    run_tests()
