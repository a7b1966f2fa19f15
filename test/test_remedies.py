"""What docs/errors.md lists as not fixed fails as it says, and each remedy works."""

import functools
import math
import types

import pytest
import torch
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

import torch_overrides
from harness.case import RankTest, apis, device, needs
from harness.docs import run_page
from harness.libraries import let_accelerate_use_fsdp
from harness.models import DEFAULT, WIDTH, Block, Net, shard, tied_net
from harness.processes import ROOT
from harness.twins import Twins, assert_same_state, from_every_rank

pytestmark = pytest.mark.standalone
PAGE = "docs/errors.md"


def remedy(section, **names):
    return run_page(PAGE, section, torch=torch, torch_overrides=torch_overrides, **names)


class Tapped(Block):
    def forward(self, x):
        self.hidden = self.mix(self.leaf(x))
        return torch.tanh(self.hidden)


class Returning(Block):
    def forward(self, x):
        hidden = self.mix(self.leaf(x))
        return torch.tanh(hidden), hidden


class Shuffling(Net):
    def __init__(self):
        super().__init__()
        self.order = nn.Parameter(torch.arange(WIDTH).flip(0), requires_grad=False)

    def forward(self, x):
        return super().forward(x)[:, self.order]


class Choosing(Net):
    def forward(self, x, uses_head):
        x = self.branch(self.decoder(self.encoder(x)))
        return self.head(x) if uses_head else x


def with_decoder(kind):
    net = Net()
    net.decoder = kind()
    return net


def sharded_as_a_block(net, api, **options):
    return shard(net, api, by_hand=True, **options)


@instantiate_parametrized_tests
class TestRemedies(RankTest):
    def fails_with(self, words):
        self.assertIn(words, " ".join((ROOT / PAGE).read_text().split()))
        return self.assertRaisesRegex(Exception, words)

    def is_silently_wrong(self):
        return self.assertRaisesRegex(AssertionError, "differs from the twin's")

    @parametrize("api", apis())
    def test_a_weight_used_as_a_tensor(self, api):
        twins = Twins(api, **({"use_orig_params": True} if api == 1 else {}))
        with self.fails_with("size mismatch" if api == 1 else "mixed torch.Tensor and DTensor"):
            twins.batches()[0] @ twins.model.head.weight.T
        section = "A weight used as a tensor"
        twins.train(lambda model, x: remedy(section, model=model, x=x)["logits"])

    @needs("fsdp2")
    def test_full_tensor_in_a_loss(self):
        twins = Twins(2)
        twins.backward(
            lambda model, x: (
                x @ (model.head.weight if model is twins.twin else model.head.weight.full_tensor())
            )
        )
        with self.is_silently_wrong():
            twins.assert_same()

    @parametrize("api", apis())
    def test_reading_or_saving_on_one_rank(self, api):
        twins, path = Twins(api), self.folder / "model.pt"
        self.assertNotEqual(*from_every_rank(next(twins.model.parameters()).norm().item()))
        if api == 2 and self.rank == 0:
            torch.save(twins.model.state_dict(), path)
            self.assertLess(
                len(torch.load(path, weights_only=False)["head.bias"].to_local()), WIDTH
            )
        names = remedy("Reading or saving weights on one rank", model=twins.model, path=path)
        self.assertEqual(names["norm"], twins.twin.head.weight.norm().item())
        if self.rank == 0:
            assert_same_state(torch.load(path, map_location=device()), twins.twin.state_dict())

    @parametrize("api", apis())
    def test_adding_a_plain_tensor_to_a_shard(self, api):
        twins, delta = Twins(api, **DEFAULT[api]), torch.eye(WIDTH, device=device())
        words = "must match the size" if api == 1 else "mixed torch.Tensor and DTensor"
        with self.fails_with(words), torch.no_grad():
            twins.model.head.weight.add_(delta)
        for model in twins:
            remedy("Adding a plain tensor to a shard", model=model, delta=delta)
        twins.train()

    def test_an_initialiser_after_wrapping(self):
        twins = Twins(1, use_orig_params=False)
        # Writing to that weight may crash the process, so this only shows that it has no memory.
        self.assertEqual(twins.model.head.weight.untyped_storage().size(), 0)
        for model in twins:
            torch.manual_seed(self.rank if model is twins.model else 0)
            remedy("Your own initialiser after wrapping", model=model)
        twins.train()

    def test_clipping_master_copies(self):
        twins = Twins(1, use_orig_params=False)
        twins.backward()
        norms = []
        for model in twins:
            masters = [param.detach().clone() for param in model.parameters()]
            remedy("Clipping master copies", model=model, masters=masters)
            norms.append(nn.utils.clip_grad_norm_(masters, 1e9).item())
        own_norms = from_every_rank(norms[0])
        self.assertNotEqual(*own_norms)  # so clipping them would scale each rank differently
        self.assertEqual((math.hypot(*own_norms), norms[1]), (0.01, 0.01), atol=1e-6, rtol=0)
        twins.assert_same()

    def test_editing_a_state_dict(self):
        twins = Twins()
        twins.model.state_dict()["head.bias"].zero_()
        for model in twins:
            remedy("Editing the values of an FSDP1 state dict", model=model)
        twins.train()

    @parametrize("api", apis())
    def test_tied_weights(self, api):
        def tied_across_units():
            net = Net()
            net.decoder.mix.weight = net.head.weight
            return net

        with self.assertRaisesRegex(
            Exception, "differs from the twin's|already managed by another"
        ):
            Twins(api, tied_across_units).train()
        Twins(api, tied_net).train()

    @parametrize("api", apis())
    def test_grad_with_respect_to_a_weight(self, api):
        twins, section = Twins(api), "autograd.grad with respect to a sharded weight"
        twins.train(lambda model, x: remedy(section, model=model, x=x)["gradient"])
        model = Twins(api, **DEFAULT[api]).model
        params = list(model.parameters())
        with self.fails_with("appears to not have been used in the graph"):
            torch.autograd.grad(model(twins.batches()[0]).sum(), params)

    @parametrize("api", apis())
    def test_a_gradient_penalty_raises(self, api):
        twins = Twins(api)
        x = twins.batches()[0].requires_grad_()
        with self.fails_with("out of bounds for storage of size 0"):
            (slope,) = torch.autograd.grad(twins.model(x).sum(), x, create_graph=True)
            slope.square().sum().backward()

    @needs("fsdp2_reshard_setters")
    def test_a_gradient_penalty(self):
        twins = Twins(2)
        twins.renew_optimizers()
        for _ in range(2):
            batches = twins.batches()
            remedy("A gradient penalty", model=twins.model, x=batches[self.rank].requires_grad_())
            x = batches.flatten(0, 1).requires_grad_()
            output = twins.twin(x)
            (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
            (output.square().mean() + slope.square().mean()).backward()
            twins.assert_same()
            twins.step()

    @needs("fsdp2")
    def test_unsharded_parameters_mixed_with_shards(self):
        teachers, students = Twins(2), Twins(2)
        students.train()
        teachers.infer()
        with self.fails_with("got mixed torch.Tensor and DTensor"), torch.no_grad():
            teachers.model.head.weight.lerp_(students.model.head.weight, 0.1)
        for teacher, model in zip(teachers, students):
            remedy("Unsharded parameters mixed with shards", teacher=teacher, model=model)
        teachers.infer()

    @needs("fsdp2")
    def test_a_unit_that_writes_to_a_list(self):
        class Collecting(Block):
            def forward(self, x, losses):
                getattr(losses, "values", losses).append(x.sum())
                return super().forward(x)

        unit = shard(Collecting().to(device()), 2)
        x = torch.ones(2, WIDTH, device=device(), requires_grad=True)
        in_a_list, in_an_object = [x], types.SimpleNamespace(values=[x])
        unit(x, in_a_list), unit(x, in_an_object)
        self.assertEqual((len(in_a_list), len(in_an_object.values)), (1, 2))

    @parametrize("api", apis())
    def test_a_loss_on_an_inner_tensor(self, api):
        def tapped(model, x):
            model(x)
            return model.decoder.hidden

        twins = Twins(api, lambda: with_decoder(Returning), sharded_as_a_block)
        twins.train(lambda model, x: model.decoder(model.encoder(x))[1])
        with self.fails_with("out of bounds for storage of size 0"):
            Twins(api, lambda: with_decoder(Tapped), sharded_as_a_block).backward(tapped)

    @parametrize("api", apis())
    def test_several_dtypes(self, api):
        def mixed():
            net = Net()
            net.head.bfloat16()
            return net

        x = torch.zeros(3, WIDTH, device=device())
        words = "tensors with uniform dtype" if api == 1 else "uniform original parameter dtype"
        with self.fails_with(words):
            shard(mixed(), api)(x)
        Twins(api, lambda: remedy("Several dtypes in one unit", net=mixed())["net"]).train()

    def test_integer_weights(self):
        with self.fails_with("Cannot flatten integer dtype tensors"):
            Twins(1, Shuffling)
        twins = Twins(1, lambda: remedy("Integer weights", net=Shuffling())["net"])
        twins.train()
        self.assertEqual(set(twins.model.state_dict()), set(Shuffling().state_dict()))

    def test_a_partly_frozen_unit(self):
        def partly_frozen():
            net = Net()
            net.head.weight.requires_grad_(False)
            return net

        def as_on_the_page(net, _api):
            return remedy("A partly frozen FSDP1 unit", net=net, device=device())["model"]

        with self.fails_with("Must flatten tensors with uniform `requires_grad`"):
            Twins(1, partly_frozen)
        Twins(1, partly_frozen, as_on_the_page).train()

    @needs("unused_params")
    def test_a_weight_that_one_rank_does_not_use(self):
        """Only the remedy, since the failure is a hang or an abort."""
        twins = Twins(2, Choosing)
        remedy("A weight that one rank does not use", model=twins.model)
        for _ in range(2):
            batches = twins.batches()
            twins.model(batches[self.rank], self.rank == 0).sum().backward()
            for rank, x in enumerate(batches):
                (twins.twin(x, rank == 0).sum() / len(batches)).backward()
            twins.assert_same()
            twins.step()

    @needs("sharded_optimizer_state_on_cpu")
    @parametrize("api", apis())
    def test_optimizer_state_before_the_first_step(self, api):
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        def with_adam():
            twins = Twins(api, **DEFAULT[api])
            twins.make_optimizer = functools.partial(torch.optim.Adam, lr=0.1, eps=1e-3)
            return twins

        twins = with_adam()
        get_optimizer_state_dict(twins.model, twins.optimizers[0])
        twins.backward()
        twins.step()
        with self.is_silently_wrong():
            twins.assert_same()
        twins, section = with_adam(), "Optimizer state saved before the first step"
        for keys in ({"model"}, {"model", "optimizer"}):
            names = remedy(section, model=twins.model, optimizer=twins.optimizers[0])
            self.assertEqual(set(names["checkpoint"]), keys)
            twins.train()

    def test_the_norm_of_fsdp1_gradients(self):
        twins = Twins(1, **DEFAULT[1])
        twins.backward()
        if hasattr(nn.utils, "get_total_norm"):
            gradients = [each.grad for each in twins.model.parameters() if each.grad is not None]
            self.assertNotEqual(*from_every_rank(nn.utils.get_total_norm(gradients).item()))
        norms = [remedy("The norm of FSDP1 gradients", model=each)["norm"] for each in twins]
        self.assertEqual(*norms)
        self.assertGreater(norms[0], 0.01)
        twins.assert_same()

    @pytest.mark.libraries
    @pytest.mark.slow
    def test_accelerate_clips_a_subset(self):
        from accelerate import Accelerator, FullyShardedDataParallelPlugin

        let_accelerate_use_fsdp()
        accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=1))
        twins = Twins(1, **DEFAULT[1])
        twins.model = accelerator.prepare(twins.model)
        twins.backward()
        norm = accelerator.clip_grad_norm_(twins.model.decoder.parameters(), 0.01)
        self.assertNotEqual(*from_every_rank(norm.item()))


if __name__ == "__main__":
    run_tests()
