"""Registered methods, and generate() without registering."""

import copy
import inspect
import itertools
import pickle

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

import torch_overrides
from harness import TARGET
from harness.case import RankTest, apis, control, fault, needs
from harness.models import CONFIGS, FSDP1_CONFIGS, Leaf, Net, low_precision, shard, wide_net, wrap
from harness.recording import collectives_of
from harness.twins import Twins


def register(module, name):
    source = fsdp if TARGET != "overrides" or hasattr(fsdp, "fully_shard") else torch_overrides
    source.register_fsdp_forward_method(module, name)


def score(model, x):
    return model.score(x)


def generate(model, x):
    return model.generate(x)


@instantiate_parametrized_tests
class TestRegistration(RankTest):
    @parametrize("api", apis(fsdp2=[control]))
    def test_training_and_inference(self, api):
        for config in (*CONFIGS[api], low_precision(api, torch.float32)):
            twins = Twins(api, net=wide_net(api), **config)
            for _ in range(2):
                register(twins.model, "score")
            twins.train(score)
            twins.infer(score)
            twins.train(steps=1)
            twins.train(lambda model, x: score(model, x) + model(x), steps=1)

    def test_on_the_unwrapped_model_and_called_from_forward(self):
        class CallsScore(Net):
            def forward(self, x):
                return self.score(x) * 2

        twins = Twins(net=CallsScore)
        register(twins.model, "score")
        twins.train(lambda model, x: score(twins.plain if model is twins.model else model, x))
        twins.train()

    @fault("ValueError not raised")
    @parametrize("api", apis(fsdp2=[control]))
    def test_unknown_method(self, api):
        with self.assertRaisesRegex(ValueError, "does not have a method scroe"):
            register(Twins(api).model, "scroe")

    def test_our_own_name(self):
        twins = Twins()
        for model in twins:  # the twin is not sharded, so nothing happens to it
            torch_overrides.register_fsdp_forward_method(model, "score")
        self.assertNotIn("score", vars(twins.twin))
        twins.train(score)

    @control
    @parametrize("api", apis())
    def test_no_other_method_is_wrapped(self, api):
        class Describing(Net):
            def describe(self):
                return self.head.in_features

        model = Twins(api, net=Describing).model
        if self.rank == 0:
            self.assertEqual(collectives_of(model.describe), [])


@instantiate_parametrized_tests
class TestGenerate(RankTest):
    @parametrize("api", apis())
    def test_at_any_time(self, api):
        for config in (*CONFIGS[api], low_precision(api, torch.float32)):
            twins = Twins(api, net=wide_net(api), **config)
            for _ in range(2):
                x = twins.batches()[0]
                self.assertEqual(
                    twins.plain.generate(x),
                    twins.twin.generate(x),
                    exact_dtype=False,
                    atol=1e-5,
                    rtol=0,
                )
                twins.assert_freed_as_set()
                losses = twins.losses()
                twins.model.generate(x)
                for loss in losses:
                    loss.backward()
                twins.infer(generate)
                twins.step()
                twins.train(steps=1)

    @parametrize("api", apis())
    def test_the_root_is_gathered_once_a_call(self, api):
        twins = Twins(api, **({"reshard_after_forward": True} if api == 2 else {}))
        log = collectives_of(lambda: twins.infer(generate))
        root_size = max(size for _, size in log)
        self.assertEqual(log.count(("allgather", root_size)), 1)

    @parametrize("api", apis())
    def test_an_exception_leaves_the_model_usable(self, api):
        for config in CONFIGS[api]:
            twins = Twins(api, **config)
            with self.assertRaisesRegex(KeyError, "generate failed"):
                twins.model.generate(twins.batches()[0], fail=True)
            twins.assert_freed_as_set()
            twins.train()

    @fault("Expects tensor to be unsharded")
    def test_inside_summon_full_params(self):
        options = (*FSDP1_CONFIGS, low_precision(1, torch.float32))
        for config, recurse in itertools.product(options, (False, True)):
            twins = Twins(net=wide_net(1), **config)
            with FSDP.summon_full_params(twins.model, recurse=recurse):
                for _ in range(2):
                    twins.infer(generate)
                twins.assert_same_state("head")
            twins.train()

    def test_mixed_precision_uses_edits_made_in_the_summon(self):
        twins = Twins(net=wide_net(1), **low_precision(1, torch.float32))
        with torch.no_grad(), FSDP.summon_full_params(twins.model):
            for model in twins:
                model.head.bias.add_(1)
            self.assertEqual(collectives_of(lambda: twins.infer(generate)), [])
        twins.train()

    @fault("reset by peer|closed by peer|Timed out|to be unsharded")
    def test_on_one_rank_inside_summon_full_params(self):
        twins = Twins()
        x = twins.batches()[0]
        with FSDP.summon_full_params(twins.model):
            if self.rank == 0:
                self.assertEqual(collectives_of(lambda: twins.model.generate(x)), [])
        twins.train()

    @parametrize("api", apis())
    def test_on_a_submodule_whose_weights_the_root_owns(self, api):
        twins = Twins(api, net=lambda: nn.Sequential(Net()))
        twins.infer(lambda model, x: model[0].generate(x))
        twins.train()

    @needs("fsdp2")
    def test_a_backward_that_comes_through_no_units_output(self):
        class Keeping(Leaf):
            def generate(self, x):
                self.kept = x @ self.weight + self.bias

        Twins(2, Keeping, wrap).train(lambda model, x: model.generate(x) or model.kept)

    @parametrize("api", apis())
    def test_arguments_without_tensors_arrive_as_they_are(self, api):
        class Rules(list):
            pass

        class Echo(Net):
            def generate(self, x, rules):
                return self.head(x), id(rules)

        twins, rules = Twins(api, net=Echo), Rules([len])
        self.assertEqual(twins.model.generate(twins.batches()[0], rules=rules)[1], id(rules))

    @control
    def test_signature_pickling_and_copying(self):
        model = shard(Net())
        self.assertEqual(str(inspect.signature(model.generate)), "(x, steps=3, fail=False)")
        sampler = Sampler()
        model = wrap(nn.Sequential(Leaf(), sampler))
        self.assertNotIn(b"overrides", pickle.dumps(sampler))
        self.assertEqual(pickle.loads(pickle.dumps(sampler)).generate(), 3)
        self.assertEqual(copy.deepcopy(sampler).generate(), 3)
        if self.rank == 0:  # nothing in it is sharded
            self.assertEqual(collectives_of(sampler.generate), [])


class Sampler(nn.Module):
    def generate(self):
        return 3


if __name__ == "__main__":
    run_tests()
