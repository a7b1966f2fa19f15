"""A pass that raises leaves the model usable."""

import contextlib
import itertools
import warnings

import torch
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

from harness.case import RankTest, apis, control, fault
from harness.models import CONFIGS, Leaf, part_of, wrap
from harness.twins import Twins, from_every_rank, gathered_units, through


def fail(*_):
    raise KeyError("out of luck")


@instantiate_parametrized_tests
class TestForwardOnOneRank(RankTest):
    def fail_on_rank_0(self, twins, name):
        module = part_of(twins.plain, name)
        with module.register_forward_hook(
            fail if self.rank == 0 else lambda *_: None, prepend=True
        ):
            with contextlib.suppress(KeyError):
                twins.model(twins.batches()[self.rank])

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
