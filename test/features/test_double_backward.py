"""A backward through a gradient that torch.autograd.grad returned."""

import contextlib
import functools

import pytest
import torch
from torch.autograd import grad as torch_grad
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.fsdp import ShardingStrategy
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils.checkpoint import checkpoint

import torch_overrides
from harness.case import RankTest, apis, control, fault, needs
from harness.models import (
    DEFAULT,
    SETTINGS,
    Block,
    Leaf,
    Net,
    low_precision,
    part_of,
    rootless,
    shard,
    wide_net,
    wrap,
)
from harness.recording import collectives_of
from harness.twins import Twins, gathered_units


def slope(function, x, create_graph=True):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x).sum(), x, create_graph=create_graph)[0]


def two_slopes_after_both_forwards(model, x):
    inputs = [x.clone().requires_grad_(), (x * 2).requires_grad_()]
    outputs = [model(each) for each in inputs]
    first, second = (
        torch.autograd.grad(y.sum(), each, create_graph=True)[0] for y, each in zip(outputs, inputs)
    )
    return first + second


def curvature(model, x):
    x = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x, create_graph=True)[0]


def with_its_output(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    return y + torch.autograd.grad(y.square().sum(), x, create_graph=True)[0]


LOSSES = [
    slope,
    with_its_output,
    lambda model, x: model(x) + slope(model, x),
    lambda model, x: slope(model, x) + model(x),
    lambda model, x: slope(model, model(x)).mul_(3),
    two_slopes_after_both_forwards,
    curvature,
]


class ForceField(Net):
    def forward(self, x):
        with torch.enable_grad():
            force = slope(lambda at: self.branch(self.decoder(self.encoder(at))), x, self.training)
        return self.head(force)


def checkpointed(model, api, **options):
    apply_activation_checkpointing(model, check_fn=lambda each: isinstance(each, (Block, Leaf)))
    return shard(model, api, **options)


@instantiate_parametrized_tests
class TestDoubleBackward(RankTest):
    @parametrize("api", apis())
    def test_beside_other_forwards(self, api):
        for options in SETTINGS[api]:
            twins = Twins(api, **options)
            for loss in LOSSES:
                twins.train(loss, steps=1)
            twins.train(steps=1)

    @pytest.mark.slow
    @parametrize("api", apis())
    def test_mixed_precision(self, api):
        for options in SETTINGS[api]:
            options = {**options, **low_precision(api, torch.float32)}
            twins = Twins(api, wide_net(api), tolerance=1e-4, **options)
            for loss in LOSSES:
                twins.train(loss, steps=1)

    @pytest.mark.slow
    @parametrize("api", apis())
    def test_checkpointing(self, api):
        def whole(model, x):
            return slope(functools.partial(checkpoint, model, use_reentrant=False), x)

        for options in SETTINGS[api]:
            twins = Twins(api, sharder=checkpointed, **options)
            for loss in (*LOSSES, whole):
                twins.train(loss, steps=1)

    @parametrize("api", apis())
    def test_with_backwards_of_their_own_in_any_order(self, api):
        for options in SETTINGS[api]:
            twins = Twins(api, **options)
            twins.backward()
            penalties = twins.losses(slope)
            twins.assert_same()
            twins.backward()
            for penalty in penalties:
                penalty.backward(retain_graph=True)
                penalty.backward()
            twins.assert_same()
            twins.assert_idle()

    @pytest.mark.slow
    @parametrize("api", apis())
    def test_accumulating(self, api):
        for options in SETTINGS[api]:
            twins = Twins(api, **options)
            with torch_overrides.no_sync(twins.model):
                twins.backward(with_its_output)
                twins.backward(slope)
            twins.train(with_its_output, steps=1)

    @parametrize("api", apis())
    def test_parts_and_a_model_with_no_unit_on_top(self, api):
        for sharder in (shard, rootless):
            twins = Twins(api, sharder=sharder, **DEFAULT[api])
            for name in ("encoder", "decoder", "branch", ""):
                twins.train(lambda model, x: slope(part_of(model, name), x), steps=1)
            twins.infer()
            twins.train(lambda model, x: slope(lambda at: model.head(model.encoder(at)), x))

    @pytest.mark.slow
    @fault("setStorage|A leaf node was passed|not allocated yet")
    @parametrize("api", apis())
    def test_frozen_units(self, api):
        for name in ("encoder", "decoder.leaf"):

            def make():
                net = Net()
                part_of(net, name).requires_grad_(False)
                return net

            twins = Twins(api, make)
            for loss in LOSSES:
                twins.train(loss, steps=1)

    @fault("setStorage|differs from the twin's|expected to be in states|left in a pass|IDLE|mixed")
    @parametrize("api", apis())
    def test_inside_the_forward_in_training_and_validation(self, api):
        for options in SETTINGS[api]:
            twins = Twins(api, ForceField, **options)
            for is_training in (True, False):
                twins.train(steps=1)
                twins.backward()
                for model in twins:
                    model.train(is_training)
                twins.infer()
                twins.losses()
                twins.assert_idle(resharded=False)
                twins.assert_same()
                twins.step()
                twins.infer()
                twins.assert_same_state()
                for model in twins:
                    model.train()
            twins.train(lambda model, x: model(x) + model(2 * x))

    @control
    @parametrize("api", apis())
    def test_a_dropped_graph_leaves_nothing_gathered(self, api):
        twins = Twins(api)
        for _ in range(2):
            step = len(collectives_of(twins.backward))
            twins.step()
            x = twins.batches()[self.rank]
            self.assertEqual(*(slope(each, x) for each in twins))
            self.assertFalse(any(gathered_units(twins.model)))
            self.assertEqual(len(collectives_of(twins.backward)), step)
            twins.step()
        twins.assert_same()

    @control
    def test_a_gradient_for_an_input_does_not_reduce_the_weights_again(self):
        options = {
            **low_precision(1, torch.float32),
            "sharding_strategy": ShardingStrategy.NO_SHARD,
        }
        twins = Twins(1, wide_net(1), tolerance=1e-4, **options)
        twins.backward()
        self.assertEqual(collectives_of(lambda: slope(twins.model, twins.batches()[0])), [])
        twins.assert_same()

    @needs("engine_run_backward")
    @parametrize("api", apis())
    def test_under_another_name(self, api):
        def penalty(model, x):
            x = x.clone().requires_grad_()
            return torch_grad(model(x).sum(), x, create_graph=True)[0]

        Twins(api, sharder=wrap).train(penalty)

    @parametrize("api", apis())
    def test_a_vectorised_jacobian(self, api):
        jacobian = functools.partial(
            torch.autograd.functional.jacobian, create_graph=True, vectorize=True
        )
        for options in SETTINGS[api]:
            Twins(api, **options).train(jacobian, steps=1)

    @control
    @needs("fsdp2")
    def test_backward_with_create_graph_still_reduces(self):
        twins = Twins(2)
        twins.run_backward = functools.partial(torch.Tensor.backward, create_graph=True)
        twins.train()

    @parametrize("api", apis())
    def test_after_a_second_backward_that_raised(self, api):
        def fail(_):
            raise KeyError

        twins = Twins(api)
        x = twins.batches()[0].requires_grad_()
        inner = x * 1
        (gradient,) = torch.autograd.grad(twins.model(inner).sum(), x, create_graph=True)
        inner.register_hook(fail)
        with contextlib.suppress(KeyError):
            gradient.square().sum().backward()
        with self.assertWarnsRegex(UserWarning, "did not finish"):
            twins.train()
        twins.train(slope)


if __name__ == "__main__":
    run_tests()
