"""clip_grad_norm_ gives the unsharded twin's norm."""

import itertools
import math
import os

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_ as aliased
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

from harness.case import RankTest, apis, control, device, fault, standalone
from harness.models import CONFIGS, WIDTH, Net, part_of, rootless, shard
from harness.recording import collectives_of, meetings_of, operations_of
from harness.twins import Twins, from_every_rank, whole
from torch_overrides import clip_grad_norm_, no_sync


def trainable_on_rank_0_only():
    net = Net().requires_grad_(False)
    net.head.weight.requires_grad_(True)
    return net


def combined(norm, order=2):
    """What programs do with the norm of a rank's FSDP1 shards."""
    return torch.linalg.vector_norm(torch.stack(from_every_rank(norm.cpu())), order).to(norm)


def local_norm(params, order=2):
    gradients = [param.grad.flatten() for param in params if param.grad is not None]
    return torch.linalg.vector_norm(torch.cat([torch.zeros(1, device=device()), *gradients]), order)


@instantiate_parametrized_tests
class TestClipping(RankTest):
    @pytest.mark.slow
    @fault("Scalars are not close|DTensor")
    @parametrize("api", apis())
    def test_models_and_parts(self, api):
        for config, sharder in itertools.product(CONFIGS[api], (shard, rootless)):
            twins = Twins(api, sharder=sharder, **config)
            twins.renew_optimizers()
            for name, order in (
                ("", 2),
                ("", 1),
                ("", math.inf),
                ("head", 2),
                ("branch", 3),
                ("encoder.1", 2),
            ):
                twins.backward()
                twins.infer()  # leaves FSDP2's root showing its gathered parameters
                wanted = nn.utils.clip_grad_norm_(
                    part_of(twins.twin, name).parameters(), 0.01, order
                )
                self.assertEqual(clip_grad_norm_(part_of(twins.model, name), 0.01, order), wanted)
                twins.assert_same()
                twins.step()

    @fault("differs from the twin's|DTensor")
    @parametrize("api", apis())
    def test_torchs_own_function(self, api):
        for config, sharder in itertools.product(CONFIGS[api], (rootless, shard)):
            twins = Twins(api, sharder=sharder, **config)
            for name, order in (("", 2), ("", math.inf), ("encoder.1", 1)):
                twins.backward()
                # Where FSDP1 shards, torch's function returns the norm of this rank's gradients.
                own = api == 1 and local_norm(part_of(twins.model, name).parameters(), order)
                got, wanted = (
                    aliased(part_of(model, name).parameters(), 0.01, norm_type=order)
                    for model in twins
                )
                self.assertEqual(whole(got), own if api == 1 else wanted)
                twins.assert_same()
                twins.step()

    @control
    def test_torchs_own_function_with_a_rank_that_has_no_gradient(self):
        twins = Twins(net=trainable_on_rank_0_only, use_orig_params=True)
        twins.backward()
        got, wanted = (aliased(model.parameters(), 0.01) for model in twins)
        self.assertEqual(combined(got), wanted)
        twins.assert_same()

    @control
    def test_one_rank_clips_an_empty_list(self):
        twins = Twins(net=trainable_on_rank_0_only, use_orig_params=True)
        twins.backward()
        if self.rank == 1:
            self.assertEqual(meetings_of(lambda: self.assertEqual(aliased([], 0.01).item(), 0)), 0)

    @parametrize("use_orig_params", [False, True])
    def test_a_norm_that_is_reduced_by_hand_counts_once(self, use_orig_params):
        twins = Twins(use_orig_params=use_orig_params)
        for order in (2, 1, math.inf):
            twins.backward()
            got, wanted = (aliased(model.parameters(), 0.01, order) for model in twins)
            self.assertEqual(combined(got, order), wanted)
            twins.assert_same()

    @standalone
    @parametrize("use_orig_params", [False, True])
    def test_torchs_own_function_is_non_finite_on_every_rank(self, use_orig_params):
        for value, order in itertools.product((math.nan, math.inf), (2, math.inf)):
            twins = Twins(use_orig_params=use_orig_params)
            twins.backward()
            gradients = (each.grad for each in twins.model.parameters() if each.grad is not None)
            if self.rank == 1:
                next(gradients)[0] = value
            with self.assertRaisesRegex(RuntimeError, "non-finite"):
                aliased(twins.model.parameters(), 1, order, error_if_nonfinite=True)
            self.assertFalse(aliased(twins.model.parameters(), 1, order).isfinite())

    @control
    def test_torchs_own_function_on_gradients_that_no_sync_left_whole(self):
        twins = Twins(use_orig_params=True)
        with twins.model.no_sync():
            twins.backward()
        self.assertEqual(collectives_of(lambda: aliased(twins.model.parameters(), 0.01)), [])

    @standalone
    def test_torchs_own_function_on_one_rank_and_with_no_limit(self):
        twins = Twins(use_orig_params=True)
        twins.backward()
        self.assertEqual(collectives_of(lambda: aliased(twins.model.parameters(), math.inf)), [])
        got, wanted = (aliased(model.parameters(), math.inf) for model in twins)
        self.assertEqual(combined(got), wanted)
        os.environ["TORCH_OVERRIDES_TIMEOUT"] = "0.5"
        if self.rank == 0:
            self.assertEqual(collectives_of(lambda: aliased(twins.twin.parameters(), 1e9)), [])
            with self.assertRaisesRegex(
                RuntimeError, "clip_grad_norm_ on rank 0 .* rank 1 did not"
            ):
                aliased(twins.model.parameters(), 1)

    @standalone
    @parametrize("use_orig_params", [False, True])
    def test_steady_steps_use_foreach_and_stay_off_the_store(self, use_orig_params):
        def clip():
            aliased(twins.model.parameters(), 0.01)

        counts = []
        for depth in (4, 40):
            twins = Twins(
                net=lambda: nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(depth))),
                use_orig_params=use_orig_params,
            )
            twins.backward()
            with self.our_notices() as said:
                self.assertEqual([meetings_of(clip) for _ in range(3)], [1, 0, 0])
            self.assertEqual(len(said), int(self.rank == 0 and depth == 4))
            counts.append(len(operations_of(clip)))
        self.assertEqual(*counts)

    def test_a_complex_parameter_that_is_ignored_and_one_that_a_single_rank_has(self):
        def make():
            net = Net()
            net.head.pole = nn.Parameter(torch.ones(2, dtype=torch.cfloat))
            return net

        twins = Twins(net=make, sharder=lambda net, _: shard(net, ignored_states=[net.head.pole]))
        twins.backward()
        for model in twins:
            model.head.pole.grad = torch.full_like(model.head.pole, 1 + 1j)
        for model in twins:
            aliased(model.parameters(), 0.01)
        twins.assert_same()
        params = [each for each in twins.model.parameters() if self.rank or not each.is_complex()]
        before = local_norm(params)
        aliased(params, 0.001)
        self.assertEqual(*from_every_rank((local_norm(params) / before).item()))

    @standalone
    @parametrize("api", apis())
    def test_a_non_finite_gradient_on_one_rank_raises_on_all(self, api):
        twins = Twins(api, sharder=rootless)
        twins.backward()
        if self.rank == 1:
            twins.model.head.bias.grad[0] = math.nan
        for order in (2, math.inf):
            with self.assertRaisesRegex(RuntimeError, "of Net is non-finite"):
                clip_grad_norm_(twins.model, 1, order, error_if_nonfinite=True)

    @standalone
    @parametrize("api", apis())
    def test_mistakes(self, api):
        twins = Twins(api, sharder=rootless)
        self.assertEqual(clip_grad_norm_(twins.model, 1).item(), 0)
        with self.assertRaisesRegex(TypeError, "takes the module"):
            clip_grad_norm_(twins.model.parameters(), 1)
        with no_sync(twins.model):
            twins.backward()
        with self.assertRaisesRegex(RuntimeError, "no_sync left unreduced"):
            clip_grad_norm_(twins.model, 1)
        twins.train()


if __name__ == "__main__":
    run_tests()
