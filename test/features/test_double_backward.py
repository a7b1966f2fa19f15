"""A backward through a gradient that torch.autograd.grad returned: right, or an error."""

import contextlib
import functools
import itertools

import pytest
import torch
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
from harness.case import RankTest, apis, control, needs, standalone
from harness.models import (
    SETTINGS,
    Block,
    Leaf,
    Net,
    low_precision,
    part_of,
    rootless,
    shard,
    wide_net,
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


def frozen(name):
    net = Net()
    part_of(net, name).requires_grad_(False)
    return net


def through_a_checkpoint(model, x):
    return slope(functools.partial(checkpoint, model, use_reentrant=False), x)


def jacobian(model, x):
    return torch.autograd.functional.jacobian(model, x, create_graph=True, vectorize=True)


def through_the_head(model, x):
    return slope(lambda at: model.head(model.encoder(at)), x)


@instantiate_parametrized_tests
class TestDoubleBackward(RankTest):
    def assert_right_or_refused(self, losses, *args, **options):
        for loss in losses:
            twins = Twins(*args, **options)
            if twins.train_unless_refused(loss) is None:
                twins.train(steps=1, resharded=False)

    @standalone
    @parametrize("api", apis())
    def test_a_gradient_penalty(self, api):
        for options in SETTINGS[api]:
            self.assert_right_or_refused((slope, with_its_output), api, **options)

    @pytest.mark.slow
    @standalone
    @parametrize("api", apis())
    def test_beside_other_forwards(self, api):
        for options in SETTINGS[api]:
            self.assert_right_or_refused((*LOSSES[2:], jacobian), api, **options)

    @pytest.mark.slow
    @standalone
    @parametrize("api", apis())
    def test_mixed_precision(self, api):
        for options in SETTINGS[api]:
            options = {**options, **low_precision(api, torch.float32)}
            self.assert_right_or_refused(LOSSES, api, wide_net(api), tolerance=1e-4, **options)

    @pytest.mark.slow
    @standalone
    @parametrize("api", apis())
    def test_checkpointing(self, api):
        for options in SETTINGS[api]:
            losses = (*LOSSES, through_a_checkpoint)
            self.assert_right_or_refused(losses, api, sharder=checkpointed, **options)

    @pytest.mark.slow
    @standalone
    @parametrize("api", apis())
    def test_parts_and_a_model_with_no_unit_on_top(self, api):
        losses = [
            lambda model, x, name=name: slope(part_of(model, name), x)
            for name in ("encoder", "decoder", "branch", "head", "")
        ]
        for options, sharder in itertools.product(SETTINGS[api], (shard, rootless)):
            self.assert_right_or_refused([*losses, through_the_head], api, Net, sharder, **options)

    @pytest.mark.slow
    @standalone
    @parametrize("api", apis())
    def test_frozen_units(self, api):
        for name in ("encoder", "decoder.leaf"):
            self.assert_right_or_refused(LOSSES, api, functools.partial(frozen, name))

    @standalone
    @parametrize("api", apis())
    def test_inside_the_forward(self, api):
        for options in SETTINGS[api]:
            losses = (None, lambda model, x: model(x) + model(2 * x))
            self.assert_right_or_refused(losses, api, ForceField, **options)

    @standalone
    @parametrize("api", apis())
    def test_inside_the_forward_of_a_validation(self, api):
        for options in SETTINGS[api]:
            twins = Twins(api, lambda: ForceField().eval(), **options)
            for _ in range(2):
                twins.infer()
                twins.assert_idle(resharded=False)
                twins.assert_same()
            twins.assert_same_state()

    @pytest.mark.slow
    @standalone
    @parametrize("api", apis())
    def test_after_other_gradients(self, api):
        for options, syncs in itertools.product(SETTINGS[api], (True, False)):
            for loss in (slope, with_its_output):
                twins = Twins(api, **options)
                with contextlib.nullcontext() if syncs else torch_overrides.no_sync(twins.model):
                    twins.backward()
                if twins.train_unless_refused(loss) is None:
                    twins.train(steps=1, resharded=False)

    @needs("fsdp2_reshard_setters")
    def test_the_two_setters_are_all_that_a_loop_needs(self):
        twins = Twins(2)
        twins.model.set_reshard_after_forward(False)
        twins.model.set_reshard_after_backward(False)
        for loss in (*LOSSES, None):
            twins.train(loss, resharded=False)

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

    @control
    @needs("fsdp2")
    def test_backward_with_create_graph_still_reduces(self):
        twins = Twins(2)
        twins.run_backward = functools.partial(torch.Tensor.backward, create_graph=True)
        twins.train()


if __name__ == "__main__":
    run_tests()
