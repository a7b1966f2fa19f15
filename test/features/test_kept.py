"""What programs do after a validation has left units gathered, and reshard(), which frees them."""

import gc
import itertools
import os
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

import torch_overrides
from harness.case import RankTest, apis, control, device, fault, needs, standalone
from harness.models import DEFAULT, KEEP, WIDTH, Net, rootless, shard, wrap, wrap_blocks
from harness.recording import collectives_of, meetings_of
from harness.twins import Twins, assert_same_state, gathered_units, through, whole
from torch_overrides import reshard
from torch_overrides.patching.catalog import OVERRIDES


@instantiate_parametrized_tests
class TestReshard(RankTest):
    @standalone
    @parametrize("api", apis())
    def test_it_frees_every_unit_without_communicating(self, api):
        for sharder, forward in itertools.product((shard, rootless), ("infer", "losses")):
            twins = Twins(api, sharder=sharder, **KEEP[api])
            shards = list(twins.model.parameters())
            getattr(twins, forward)()
            self.assertTrue(all(gathered_units(twins.model)))
            self.assertEqual(collectives_of(lambda: reshard(twins.model)), [])
            self.assertFalse(any(gathered_units(twins.model)))
            self.assertEqual(list(map(id, twins.model.parameters())), list(map(id, shards)))
            self.assertEqual(meetings_of(twins.infer), 0)
            twins.train()

    @standalone
    @parametrize("api", apis())
    def test_on_a_part_it_frees_the_units_in_and_around_that(self, api):
        twins = Twins(api, **KEEP[api])
        twins.infer()
        reshard(twins.model.encoder)
        self.assertEqual(gathered_units(twins.model), [False] * 5 + [True] * 3)
        reshard(twins.model.decoder.mix)
        self.assertEqual(gathered_units(twins.model), [False] * 6 + [True] * 2)
        twins.train()

    @standalone
    @parametrize("api", apis())
    def test_between_a_forward_and_its_backward(self, api):
        for config in ({}, DEFAULT[api], KEEP[api]):
            twins = Twins(api, **config)
            losses = twins.losses()
            reshard(twins.model)
            for loss in losses:
                loss.backward()
            twins.assert_same()

    @standalone
    @parametrize("api", apis())
    def test_on_a_plain_model_it_does_nothing(self, api):
        twins = Twins(api, **KEEP[api])
        twins.infer()
        reshard(twins.twin)
        self.assertTrue(all(gathered_units(twins.model)))
        twins.infer()


@instantiate_parametrized_tests
class TestAfterAValidation(RankTest):
    @control
    @needs("fsdp2")
    def test_a_gathered_parameter_has_torchs_own_class(self):
        twins = Twins(2, **KEEP[2])
        for forward in (twins.infer, twins.losses):
            forward()
            for param in twins.model.parameters():
                self.assertIs(type(param), nn.Parameter)
                for derived in (param.data, param.detach(), param.clone()):
                    self.assertIs(type(derived), torch.Tensor)

    @fault("KeyError")
    @needs("fsdp2")
    def test_saving_and_loading_the_optimizers_state(self):
        twins = Twins(2, momentum=0.9)
        twins.train()
        for save in (dcp.get_optimizer_state_dict, lambda *pair: dcp.get_state_dict(*pair)[1]):
            twins.infer()
            ours, wanted = map(save, twins, twins.optimizers)
            self.assertEqual(ours["param_groups"], wanted["param_groups"])
            for name, state in wanted["state"].items():
                assert_same_state(ours["state"][name], state)
            twins.infer()
            dcp.set_optimizer_state_dict(twins.model, twins.optimizers[0], optim_state_dict=ours)
            twins.train(steps=1)

    @parametrize("api", apis(fsdp1=[control]))
    @parametrize("set_to_none", [False, True])
    def test_zero_grad_on_a_unit_and_on_a_layer(self, api, set_to_none):
        for config in (DEFAULT[api], KEEP[api]):
            twins = Twins(api, **config)
            for name in ("head", "decoder.mix", "branch", "decoder", ""):
                twins.backward()
                twins.infer()
                for model in twins:
                    model.get_submodule(name).zero_grad(set_to_none)
                twins.assert_same()

    @control
    def test_fsdp1s_error_for_weights_that_are_replaced_before_the_backward(self):
        # Torch notices only a shard that is not empty, so every rank must have one of each part.
        for name in ("", "decoder", "decoder.leaf"):
            twins = Twins(1, **KEEP[1])
            loss, _ = twins.losses()
            for weight in twins.model.get_submodule(name).parameters():
                weight.data = weight.data * 3
            with self.assertRaisesRegex(AssertionError, "changing the parameters between forward"):
                loss.backward()

    @standalone
    @parametrize("api", apis())
    def test_a_model_that_is_dropped_is_freed(self, api):
        for sharder in (shard, rootless, wrap_blocks):
            twins = Twins(api, sharder=sharder, **KEEP[api])
            twins.renew_optimizers()
            twins.backward()
            for call in (through("decoder.mix"), lambda model, x: model.generate(x), None):
                twins.infer(call)
            twins.model.head.weight.data.mul_(1)
            if api == 1:  # as on stock torch, only a backward drops the views that hide a cycle
                twins.backward()
            references = list(map(weakref.ref, (*twins.model.modules(), *twins.model.parameters())))
            del twins
            gc.collect(), gc.collect()
            self.assertEqual([type(each()) for each in references if each() is not None], [])


class Clamping(nn.Linear):
    def forward(self, x):
        self.bias.data.clamp_(-9, 9)
        return super().forward(x) * self.bias.data


class LookingUp(nn.Embedding):
    def forward(self, x):
        return super().forward(x) if x.dtype is torch.long else x @ self.weight


def with_head(make_head):
    def make():
        net = Net()
        net.head = make_head()
        return net

    return make


@instantiate_parametrized_tests
class TestWhatIsNoEdit(RankTest):
    @control
    @needs("fsdp2")
    def test_a_list_is_frozen_and_unfrozen_around_a_backward(self):
        twins = Twins(2)
        twins.train(steps=1)
        twins.infer()
        for model in twins:
            params = list(model.parameters())
            for param in params:
                param.requires_grad_(False)
            model(twins.batches()[0].requires_grad_()).sum().backward()
            for param in params:
                param.requires_grad_(True)
        twins.train()

    @control
    def test_an_ablation_that_is_undone_through_a_views_data(self):
        twins = Twins(1, use_orig_params=False)
        twins.infer()
        saved = twins.twin.head.weight.detach().clone()
        for model in twins:
            model.head.weight.detach()[:, :2] = 0
        twins.infer()
        for model in twins:
            model.head.weight.data.copy_(saved)
        twins.train()

    @control
    @parametrize("api", apis())
    def test_a_look_up_that_renormalises_its_rows(self, api):
        twins = Twins(api, with_head(lambda: LookingUp(WIDTH, WIDTH, max_norm=0.1)))
        twins.renew_optimizers()
        twins.infer()
        with torch.no_grad():
            twins.model.head(torch.arange(WIDTH, device=device()))
        torch_overrides.reshard(twins.model)
        twins.assert_same()

    @control
    @needs("fsdp2")
    def test_a_forward_that_clamps_through_data_runs_twice(self):
        twins = Twins(2, with_head(lambda: Clamping(WIDTH, WIDTH)))
        twins.renew_optimizers()
        twins.infer()
        twins.train(lambda model, x: model(x) + model(-x))

    @control
    @parametrize("api", apis())
    def test_reading_data_in_inference_mode(self, api):
        params = list(Twins(api, **DEFAULT[api]).model.parameters())
        with torch.inference_mode():
            values = [each.data for each in params]
        self.assertEqual(list(map(whole, values)), list(map(whole, params)))

    @control
    def test_reading_data_of_a_model_that_was_sharded_on_meta(self):
        def materialise(module):
            module.to_empty(device=device(), recurse=False).reset_parameters()

        with torch.device("meta"):
            model = wrap(nn.Linear(WIDTH, WIDTH), param_init_fn=materialise)
        (flat_param,) = model.parameters()
        self.assertEqual(flat_param.data, flat_param.detach())


def features_first(twins):
    twins.infer(through("encoder"))
    twins.train(resharded=False)


def a_layer_first(twins):
    twins.infer(through("head"))
    twins.train(resharded=False)


def generation_first(twins):
    twins.infer(lambda model, x: model.generate(x))
    twins.train(resharded=False)


def a_layer_between_backward_and_step(twins):
    twins.renew_optimizers()
    twins.backward()
    twins.infer(through("head"))
    twins.step()
    twins.infer()


def a_part_saved_first(twins):
    twins.model.decoder.state_dict()
    twins.train(through("decoder"), steps=1, resharded=False)
    twins.train(steps=1, resharded=False)


def an_edited_copy(twins):
    copies = twins.copied()
    copies.infer()
    with torch.no_grad():
        for param in itertools.chain(*(model.parameters() for model in copies)):
            param.mul_(0.5)
    copies.infer()
    copies.train(steps=1, resharded=False)


RAISE_ON_STOCK = [
    features_first,
    a_layer_first,
    generation_first,
    a_layer_between_backward_and_step,
    a_part_saved_first,
    an_edited_copy,
]


@standalone
@instantiate_parametrized_tests
class TestOneOverrideDisabled(RankTest):
    def assert_right_or_an_error(self, api, name):
        torch_overrides.revert()
        os.environ["TORCH_OVERRIDES_DISABLE"] = name
        torch_overrides.apply(strict=True)
        for program in RAISE_ON_STOCK:
            try:
                program(Twins(api, Net, **DEFAULT[api]))
            except Exception as error:
                self.assertNotIn("the twin's", str(error), f"{program.__name__} without {name}")

    @parametrize("api", apis())
    def test_stale_weights(self, api):
        self.assert_right_or_an_error(api, "stale_weights")

    @pytest.mark.slow
    @parametrize("api", apis())
    def test_each(self, api):
        for override in OVERRIDES:
            if not override.name.startswith(f"fsdp{3 - api}"):
                self.assert_right_or_an_error(api, override.name)


if __name__ == "__main__":
    run_tests()
