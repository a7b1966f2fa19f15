"""get_full_parameter, and the error that points to it."""

import torch
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

from harness.case import RankTest, apis, standalone
from harness.models import CONFIGS, Leaf, Net, low_precision, rootless, tied_net, wide_net
from harness.twins import Twins
from torch_overrides import get_full_parameter, no_sync


def project(model, x, name="head"):
    weight = get_full_parameter(model, f"{name}.weight")
    return nn.functional.linear(
        x.to(weight.dtype), weight, get_full_parameter(model, f"{name}.bias")
    )


class Fused(Net):
    """Its last leaf is a unit that never runs."""

    def forward(self, x):
        return project(self, project(self, self.encoder(x)), "branch.0")


@standalone
@instantiate_parametrized_tests
class TestFullParameter(RankTest):
    @parametrize("api", apis())
    def test_outside_a_forward(self, api):
        for config in (*CONFIGS[api], low_precision(api, torch.float32)):
            twins = Twins(api, wide_net(api), **config)
            twins.train(project, steps=1)
            twins.train(lambda model, x: project(model, model(x)), steps=1)
            with no_sync(twins.model):
                twins.backward(lambda model, x: project(model, x, "decoder.mix"))
            twins.train(steps=1)

    @parametrize("api", apis())
    def test_inside_a_forward(self, api):
        for config in CONFIGS[api]:
            twins = Twins(api, Fused, **config)
            twins.infer()
            twins.train()

    @parametrize("api", apis())
    def test_every_name_gives_a_plain_tensor_that_lasts(self, api):
        for options in ({}, {"sharder": rootless}):
            twins = Twins(api, tied_net, **options)
            wanted = dict(twins.twin.named_parameters(remove_duplicate=False))
            with torch.no_grad():
                got = {name: get_full_parameter(twins.model, name) for name in wanted}
            twins.backward(lambda model, x: project(model, model(x), "branch.1"))
            twins.assert_same()
            self.assertEqual(got, wanted)
            self.assertLessEqual(
                {type(each) for each in got.values()}, {torch.Tensor, nn.Parameter}
            )

    def test_an_unsharded_model(self):
        model = nn.Sequential(Leaf())
        self.assertIs(get_full_parameter(model, "0.bias"), model[0].bias)

    @parametrize("api", apis())
    def test_an_unknown_name_on_one_rank_raises_on_all(self, api):
        twins = Twins(api)
        for name in ("haed.weight", "head.wieght", "head", "decoder.turn", ""):
            with self.assertRaisesRegex(ValueError, f"Net has no parameter '{name}'"):
                get_full_parameter(twins.model, name if self.rank else "head.weight")
        twins.train(project)


if __name__ == "__main__":
    run_tests()
