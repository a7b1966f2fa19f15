"""clip_grad_norm_ gives the unsharded twin's norm."""

import itertools
import math

from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

from harness.case import RankTest, apis, fault, standalone
from harness.models import CONFIGS, part_of, rootless, shard
from harness.twins import Twins
from torch_overrides import clip_grad_norm_, no_sync


@instantiate_parametrized_tests
class TestClipping(RankTest):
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
