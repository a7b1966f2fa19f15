"""What stock FSDP1 allows with a kept root's layers, between a forward and its backward."""

import torch
from torch import nn
from torch.autograd import grad
from torch.distributed.fsdp import ShardingStrategy
from torch.testing._internal.common_utils import run_tests
from torch.utils.checkpoint import checkpoint

from harness.case import RankTest, control, fault
from harness.models import WIDTH, Leaf, low_precision
from harness.recording import meetings_of
from harness.twins import Twins, from_every_rank, gathered_units

NOT_REDUCED = "must match the size|was not reduced"


class Adapter(nn.Linear):
    """Hands back its input: beside its result, or in its place while it is switched off."""

    is_on = True

    def forward(self, x):
        return (super().forward(x), x) if self.is_on else (x, x)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.leaf, self.head, self.adapter = Leaf(), nn.Linear(WIDTH, WIDTH), Adapter(WIDTH, WIDTH)

    def forward(self, x):
        return self.head(sum(self.adapter(self.leaf(x))))


class Shift(nn.Linear):
    def forward(self, x):
        return x.add_(self.bias + self.weight[0])


def slope(function, x, **options):
    return grad(function(x).tanh().sum(), x, **options)[0]


class TestKeptHead(RankTest):
    def compare_on_rank_0(self, probe, twins=None):
        """Rank 0 alone runs ``probe(model, x)`` within a step, which must then end as usual."""
        twins = twins or Twins(1, Adapted)
        twins.train(steps=1)
        losses, x = twins.losses(), twins.batches()[0].requires_grad_()
        if self.rank == 0:
            self.assertEqual(*(probe(each, x) for each in twins))
        self.assertEqual(*from_every_rank(gathered_units(twins.model)))
        for loss in losses:
            loss.backward()
        twins.assert_same()

    @control
    def test_a_gradient_through_a_checkpoint(self):
        self.compare_on_rank_0(
            lambda model, x: grad(checkpoint(model.head, x, use_reentrant=False).sum(), x)
        )

    @control
    def test_a_gradient_through_a_layer_that_hands_back_its_input(self):
        self.compare_on_rank_0(lambda model, x: slope(lambda x: sum(model.adapter(x)), x))

    @control
    def test_a_gradient_through_a_layer_that_is_switched_off(self):
        def probe(model, x):
            model.adapter.is_on = False
            return slope(lambda x: sum(model.adapter(x)), x)

        self.compare_on_rank_0(probe, Twins(1, Adapted, use_orig_params=True))

    @control
    def test_a_torch_func_transform(self):
        self.compare_on_rank_0(lambda model, x: torch.func.jacrev(model.head)(x.detach()))

    @control
    def test_such_a_transform_around_vmap(self):
        self.compare_on_rank_0(
            lambda model, x: torch.func.jacrev(torch.vmap(model.head))(x.detach())
        )

    @control
    def test_the_gradient_of_a_weight_that_was_read_before_the_call(self):
        def probe(model, x):
            weight = model.head.weight
            return grad(model.head(x).square().sum(), weight)

        self.compare_on_rank_0(probe)

    @control
    def test_a_loss_on_an_input_that_is_handed_back_needs_no_meeting(self):
        twins = Twins(1, Adapted)
        self.assertEqual(
            meetings_of(lambda: twins.backward(lambda model, x: sum(model.adapter(model(x))))), 0
        )
        twins.assert_same()

    @control
    def test_a_gradient_penalty_under_mixed_precision_needs_no_meeting(self):
        twins = Twins(
            1, lambda: Adapted().double(), tolerance=1e-4, **low_precision(1, torch.float32)
        )

        def penalised(model, x):
            output = model(x)
            x = x.to(output.dtype).detach().requires_grad_()
            return output + slope(model.head, x, create_graph=True)

        self.assertEqual(meetings_of(lambda: twins.backward(penalised)), 0)
        twins.assert_same()


class TestABackwardOfItsOwn(RankTest):
    def train_after_a_validation(self, head, call):
        for strategy in (ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD):
            twins = Twins(
                1, lambda: nn.Sequential(Leaf(), head(WIDTH, WIDTH)), sharding_strategy=strategy
            )
            twins.infer()
            twins.train(call)

    @fault(NOT_REDUCED)
    def test_through_a_layer_that_changes_its_input_in_place(self):
        self.train_after_a_validation(Shift, lambda model, x: model[1](x))

    @fault(NOT_REDUCED)
    def test_through_vmap(self):
        self.train_after_a_validation(nn.Linear, lambda model, x: torch.vmap(model[1])(x))


if __name__ == "__main__":
    run_tests()
