"""A pass that raises leaves the model usable."""

import contextlib
import dataclasses
import itertools
import warnings

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

from harness.case import RankTest, apis, control, device, fault, standalone
from harness.models import CONFIGS, WIDTH, Block, Leaf, Net, low_precision, part_of, rootless, wrap
from harness.recording import collectives_of
from harness.twins import Twins, from_every_rank, gathered_units, through


def fail(*_):
    raise KeyError("out of luck")


@instantiate_parametrized_tests
class TestForwardOnOneRank(RankTest):
    def fail_on_rank_0(self, twins, name, called=""):
        module = part_of(twins.plain, name)
        with module.register_forward_hook(
            fail if self.rank == 0 else lambda *_: None, prepend=True
        ):
            with contextlib.suppress(KeyError):
                part_of(twins.model, called)(twins.batches()[self.rank])

    @control
    @parametrize("api", apis())
    def test_an_evaluation_batch_is_skipped(self, api):
        for config in CONFIGS[api]:
            twins = Twins(api, **config)
            with torch.no_grad():
                self.fail_on_rank_0(twins, "head")
            self.assertEqual(*from_every_rank(gathered_units(twins.model)))
            twins.infer()

    @fault("differs from the twin's|is a view and its base|Timed out|by peer")
    @parametrize("api", apis())
    def test_training_goes_on_after_a_skipped_batch(self, api):
        for config, grad in itertools.product(CONFIGS[api], (False, True)):
            twins = Twins(api, **config)
            twins.renew_optimizers()
            with torch.set_grad_enabled(grad):
                self.fail_on_rank_0(twins, "head")
            self.assertEqual(*from_every_rank(gathered_units(twins.model)))
            twins.train()

    @fault("Booleans mismatch")
    @parametrize("api", apis())
    def test_it_is_skipped_after_raising_in_the_last_unit(self, api):
        twins = Twins(api, **({"reshard_after_forward": True} if api == 2 else {}))
        leaf = "branch.0.module" if api == 1 else "branch.0"
        self.fail_on_rank_0(twins, leaf)
        self.assertEqual(*from_every_rank(gathered_units(twins.model)))
        twins.train()

    @control
    @parametrize("api", apis())
    def test_that_rank_repeats_a_forward_that_has_freed_nothing(self, api):
        twins = Twins(api, Leaf, wrap, **({"reshard_after_forward": True} if api == 2 else {}))
        with torch.no_grad():
            self.fail_on_rank_0(twins, "")
            if self.rank == 0:
                x = torch.ones_like(twins.twin.bias)
                self.assertEqual(twins.model(x), twins.twin(x))
        twins.train()

    @control
    def test_that_rank_repeats_an_fsdp1_part_with_gradients_and_prefetches_as_the_others(self):
        twins = Twins(1)
        twins.train(steps=1)
        leaf, x = twins.model.decoder.leaf, twins.batches()[self.rank]
        if self.rank == 0:
            with leaf.module.register_forward_hook(fail), contextlib.suppress(KeyError):
                leaf(x)
        leaf(x)
        self.assertEqual(*from_every_rank(collectives_of(twins.backward)))
        twins.assert_same()

    def test_that_rank_repeats_an_inner_call_and_reshards_as_the_others(self):
        twins = Twins(1)
        twins.train(steps=1)
        x = twins.batches()[self.rank]
        with torch.no_grad():
            self.fail_on_rank_0(twins, "decoder.mix", called="decoder.mix")
            if self.rank == 0:
                twins.model.decoder.mix(x)
        self.assertEqual(*from_every_rank(gathered_units(twins.model)))
        twins.train()

    @control
    def test_a_kept_fsdp1_unit_shows_the_same_parameters_on_that_rank(self):
        """Otherwise an edit goes to the shard on one rank and to the full weight on the others."""
        twins = Twins(1, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP, use_orig_params=True)
        self.fail_on_rank_0(twins, "head")
        self.assertEqual(*from_every_rank([param.shape for param in twins.model.parameters()]))


class TestAnFsdp1ForwardThatRaisesBeforeAnyReshard(RankTest):
    """Stock torch lets one rank go on alone."""

    def trained(self, dtype=torch.float32, **options):
        def net():
            return nn.Sequential(nn.Linear(WIDTH, WIDTH), Leaf(), Leaf()).to(dtype)

        twins = Twins(1, net, tolerance=1e-4, **options)
        twins.train(steps=1)
        return twins, twins.batches()[self.rank]

    def raise_in(self, twins, x):
        with twins.plain[1].module.register_forward_hook(fail), contextlib.suppress(KeyError):
            twins.model(x)

    @control
    def test_a_repeat_under_mixed_precision_reduces_in_the_others_order(self):
        twins, x = self.trained(torch.float64, **low_precision(1, torch.float32))
        if self.rank == 0:
            self.raise_in(twins, x)
        twins.backward()
        twins.assert_same()

    def test_so_does_one_whose_units_do_not_run_in_the_order_of_their_definition(self):
        class Backwards(nn.Sequential):
            def forward(self, x):
                return self[1](self[2](self[0](x)))

        def net():
            return Backwards(nn.Linear(WIDTH, WIDTH), Leaf(), Leaf()).double()

        options = {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP, "tolerance": 1e-4}
        twins = Twins(1, net, **options, **low_precision(1, torch.float32))
        twins.train(steps=1)
        x = twins.batches()[self.rank]
        if self.rank == 0:
            self.raise_in(twins, x)
        twins.backward()
        twins.assert_same()

    @control
    def test_what_it_has_prefetched_is_not_all_gathered_again(self):
        twins, x = self.trained(forward_prefetch=True)
        self.raise_in(twins, x)
        self.assertEqual(gathered_units(twins.model), [True] * 3)
        twins.train()

    @control
    def test_one_rank_calls_the_layer_to_find_the_cause(self):
        for grad, orig in itertools.product((False, True), repeat=2):
            twins, x = self.trained(use_orig_params=orig)
            self.raise_in(twins, x)
            if self.rank == 0:
                with torch.set_grad_enabled(grad):
                    self.assertEqual(twins.plain[1].module(x), twins.twin[1](x))
            self.assertEqual(*from_every_rank(gathered_units(twins.model)))
            twins.train(steps=1)


@standalone
@instantiate_parametrized_tests
class TestTheOutputThatOneRankNeverSees(RankTest):
    """The rank that raises must go on to prefetch as the others do."""

    def skip_a_batch(self, twins, name, ending=None, call=None, finished=0, input_grad=False):
        """``ending`` changes the output of the part ``name``, which then raises on one rank."""
        twins.infer()
        part, x = part_of(twins.model, name), twins.batches()[self.rank]
        inner, call = part.module if isinstance(part, FSDP) else part, call or through(name)
        with inner.register_forward_hook(lambda _, __, out: ending and ending(out), prepend=True):
            for _ in range(finished):
                call(twins.model, x)
            raises = fail if self.rank == 0 else lambda *_: None
            with inner.register_forward_hook(raises, prepend=True), contextlib.suppress(KeyError):
                call(twins.model, x.requires_grad_(input_grad))
        log = collectives_of(lambda: twins.backward(through("encoder")))
        self.assertEqual(*from_every_rank((log, gathered_units(twins.model))))
        twins.assert_same()

    def frozen(self, api, name="decoder"):
        def net():
            made = Net()
            part_of(made, name).requires_grad_(False)
            return made

        return Twins(api, net, **({"use_orig_params": True} if api == 1 else {}))

    @parametrize("api", apis())
    def test_a_frozen_part(self, api):
        self.skip_a_batch(self.frozen(api), "decoder")
        self.skip_a_batch(self.frozen(api), "decoder", lambda out: (out, object()))
        self.skip_a_batch(self.frozen(api), "decoder", finished=1, input_grad=True)

    @parametrize("api", apis())
    def test_a_frozen_part_whose_output_has_a_graph(self, api):
        prompt = torch.zeros((), requires_grad=True)
        self.skip_a_batch(self.frozen(api), "decoder", lambda out: out + prompt, finished=1)

    @parametrize("api", apis())
    def test_a_frozen_part_with_an_unsharded_adapter(self, api):
        twins = self.frozen(api)
        twins.infer()
        for model in (twins.plain, twins.twin):
            model.decoder.mix.adapter = nn.Parameter(torch.zeros((), device=device()))
        self.skip_a_batch(twins, "decoder", lambda out: out + twins.plain.decoder.mix.adapter)

    @parametrize("api", apis())
    def test_a_hand_wrapped_model(self, api):
        self.skip_a_batch(Twins(api, sharder=rootless), "")

    @parametrize("api", apis())
    def test_a_trainable_part_whose_output_has_no_graph(self, api):
        for ending in (torch.detach, lambda out: (out.detach(), object())):
            self.skip_a_batch(Twins(api), "decoder", ending, finished=1)

    @parametrize("api", apis())
    def test_a_part_that_has_been_unfrozen(self, api):
        twins = Twins(api, **({"use_orig_params": True} if api == 1 else {}))
        twins.infer()
        twins.model.decoder.requires_grad_(False)
        twins.model.decoder(twins.batches()[self.rank])
        twins.model.decoder.requires_grad_(True)
        self.skip_a_batch(twins, "decoder")

    @parametrize("api", apis())
    def test_a_part_whose_output_has_a_graph_only_sometimes(self, api):
        twins, endings = Twins(api), iter([torch.clone, torch.detach, torch.clone])
        self.skip_a_batch(twins, "decoder", lambda out: next(endings)(out), finished=2)

    @parametrize("api", apis())
    def test_a_frozen_teacher_that_runs_last(self, api):
        class Distilling(nn.Module):
            def __init__(self):
                super().__init__()
                self.encoder, self.teacher = Block(), Block().requires_grad_(False)

            def forward(self, x):
                return self.encoder(x) - self.teacher(x)

        twins = Twins(api, Distilling)
        self.skip_a_batch(twins, "teacher", call=through(), finished=1)

    @parametrize("api", apis())
    def test_a_root_whose_output_has_no_graph(self, api):
        self.skip_a_batch(Twins(api), "", torch.detach, finished=1)

    def test_a_roots_inputs_need_not_be_walkable(self):
        class Annotated(Net):
            def forward(self, x, note):
                return super().forward(x)

        note = dataclasses.make_dataclass("Note", ["parent"], eq=False)(None)
        note.parent = note
        Twins(net=Annotated).train(lambda model, x: model(x, note))

    @parametrize("api", apis())
    def test_a_layer_that_is_no_unit(self, api):
        self.skip_a_batch(Twins(api), "head")
        self.skip_a_batch(self.frozen(api, "head"), "head")

    @parametrize("api", apis())
    def test_generate_after_a_forward_with_gradients(self, api):
        twins = Twins(api)
        twins.train(steps=1)
        self.skip_a_batch(twins, "head", call=lambda model, x: model.generate(x, steps=0))


@instantiate_parametrized_tests
class TestBackward(RankTest):
    def fail_in_backward(self, twins, name=""):
        with twins.model.decoder.mix.register_forward_hook(
            lambda _, __, out: out.register_hook(fail) and None
        ):
            with self.assertRaises(KeyError):
                twins.backward(through(name))

    @parametrize("api", apis())
    def test_the_step_is_repeated(self, api):
        for failing, following in itertools.product(("", "decoder"), repeat=2):
            twins = Twins(api)
            twins.renew_optimizers()
            self.fail_in_backward(twins, failing)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                twins.train(through(following))
            self.assertIn(
                "did not finish, so its gradients are dropped", str(list(map(str, caught)))
            )
            twins.train()

    @parametrize("api", apis(fsdp2=[control]))
    def test_an_emergency_checkpoint(self, api):
        for config, name in itertools.product(CONFIGS[api], ("", "branch", "decoder")):
            twins = Twins(api, **config)
            self.fail_in_backward(twins)
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "The last backward")
                twins.assert_same_state(name)

    @fault("UserWarning not raised|expected to be in states")
    @parametrize("api", apis())
    def test_it_recovers_when_warnings_are_errors(self, api):
        twins = Twins(api)
        self.fail_in_backward(twins)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "The last backward")
            with self.assertRaisesRegex(UserWarning, "through Net did not finish"):
                twins.losses()
            twins.train()


if __name__ == "__main__":
    run_tests()
