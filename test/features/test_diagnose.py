"""Each mistake is one finding; its remedy is none, nor is a program that looks like it."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

import torch_overrides
from harness.case import RankTest, apis, device, needs
from harness.models import DEFAULT, WIDTH, Net, shard, tied_net, wrap, wrap_blocks
from harness.processes import run
from harness.recording import collectives_of, meetings_of
from harness.twins import Twins, gathered_units, through
from torch_overrides import MistakeWarning

pytestmark = pytest.mark.standalone


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1)


def steps(model, optimizer=None, count=2):
    optimizer = optimizer or sgd(model)
    for _ in range(count):
        optimizer.zero_grad()
        model(torch.randn(3, WIDTH, device=device()) + dist.get_rank()).square().sum().backward()
        optimizer.step()


def net():
    torch.manual_seed(0)
    return Net().to(device())


@instantiate_parametrized_tests
class TestDiagnose(RankTest):
    """The harness makes a MistakeWarning an error, so training itself must be quiet."""

    def findings(self, model, optimizer=None):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            findings = torch_overrides.diagnose(model, optimizer)
        self.assertIs(type(findings), list)
        self.assertEqual(
            [(each.category, each.filename, str(each.message)) for each in caught],
            [(MistakeWarning, __file__, f"torch_overrides: {each}") for each in findings],
        )
        return findings

    def assert_finds(self, pattern, model, optimizer=None):
        (finding,) = self.findings(model, optimizer)
        self.assertRegex(finding, pattern)

    def assert_sound(self, model, optimizer=None):
        self.assertEqual(self.findings(model, optimizer or sgd(model)), [])

    @parametrize("api", apis())
    def test_a_correct_model_before_and_after_its_passes(self, api):
        self.assert_sound(net())
        for options in ({}, DEFAULT[api]):
            twins = Twins(api, tied_net, **options)
            for action in (twins.renew_optimizers, twins.train, twins.infer, twins.losses):
                action()
                self.assert_sound(twins.model, twins.optimizers[0])
                self.assert_sound(twins.model.decoder, twins.optimizers[0])
            twins.train()
            self.assert_sound(copy.deepcopy(twins.model))

    @parametrize("api", apis())
    def test_an_optimizer_from_before_sharding(self, api):
        pattern = r"built before sharding.*encoder\.0\.leaf\.weight.*Build the optimizer after"
        for sharder, name in ((shard, ""), (wrap_blocks, "encoder")):
            plain = net()
            optimizer = sgd(plain.get_submodule(name))
            plain(torch.ones(WIDTH, device=device())).sum().backward()  # a dry run
            model = sharder(plain, api)
            model = torch_overrides.make_root(model) if name else model
            self.assert_finds(pattern, model, optimizer)
            self.assert_sound(model)
            optimizer.param_groups[0]["params"] = list(model.parameters())  # as accelerate does
            self.assert_sound(model, optimizer)

    @parametrize("api", apis())
    def test_an_optimizer_of_master_weights_or_of_another_model(self, api):
        model = net()
        masters = [param.detach().clone() for param in model.parameters()]
        model = shard(model, api)
        self.assert_sound(model, torch.optim.SGD(masters, lr=0.1))
        self.assert_sound(model, sgd(net()))

    @parametrize("api", apis())
    def test_a_layer_that_is_added_or_replaced(self, api):
        words = " came into the model after sharding.*before sharding, or shard the new module"
        plain = net()
        model = shard(plain, api, **DEFAULT[api])
        steps(model)
        plain.branch.append(nn.Linear(WIDTH, WIDTH, device=device()).requires_grad_(False))
        self.assert_sound(model)
        plain.branch[2].requires_grad_()
        self.assert_finds(f"^branch.2.weight, branch.2.bias{words}", model)
        plain.branch[2] = wrap(nn.Linear(WIDTH, WIDTH, device=device()), api, **DEFAULT[api])
        self.assert_sound(model)
        plain.head = nn.Linear(WIDTH, 2, device=device())
        self.assert_finds(f"^head.weight, head.bias{words}", model)

    @parametrize("api", apis())
    def test_no_unit_on_top(self, api):
        model = wrap_blocks(net(), api)
        steps(model)
        self.assert_finds(
            r"no FSDP unit encloses head\.weight, .*branch\.1\.bias.*make_root", model
        )
        self.assert_sound(torch_overrides.make_root(model))

    @parametrize("api", apis())
    def test_outside_weights_that_are_frozen_averaged_or_each_ranks_own(self, api):
        model = wrap_blocks(net(), api)
        nn.ModuleList([model.head, model.branch[1]]).requires_grad_(False)
        self.assert_sound(model)
        model.head = nn.parallel.DistributedDataParallel(model.head.requires_grad_())
        self.assert_sound(model)
        model = wrap_blocks(net(), api)
        self.assert_sound(torch_overrides.make_root(model, ignored_params=model.head.parameters()))

    @parametrize("api", apis(fsdp2=[needs("fsdp2_ignored_params")]))
    def test_ignored_weights(self, api):
        model = net()
        ignored = list(model.head.parameters())
        options = {"ignored_states": ignored} if api == 1 else {"ignored_params": set(ignored)}
        self.assert_sound(wrap(model, api, **options))

    @parametrize("api", apis())
    def test_a_weight_tied_across_units(self, api):
        def tied(is_frozen=False):
            model = net()
            model.decoder.mix.weight = model.encoder[0].mix.weight
            model.encoder[0].requires_grad_(not is_frozen)
            model.decoder.requires_grad_(not is_frozen)
            return model

        pattern = "^decoder.mix.weight and encoder.0.mix.weight are tied.*Leave both modules out"
        self.assert_sound(wrap(tied(), api))
        try:
            frozen = shard(tied(is_frozen=True), api)
        except ValueError as error:
            return self.assertIn("already managed by another FSDP group", str(error))
        self.assert_sound(frozen)
        for options in ({}, DEFAULT[api]):
            self.assert_finds(pattern, shard(tied(), api, **options))

    def test_the_forward_that_fails_on_such_a_tie_names_it(self):
        model = net()
        model.decoder.mix.weight = model.encoder[0].mix.weight
        pattern = r"matrix.*\ntorch_overrides: Net.decoder.mix.weight .* tied .* Net.encoder.0\. "
        with self.assertRaisesRegex(RuntimeError, pattern):
            shard(model, **DEFAULT[1])(torch.ones(2, WIDTH, device=device()))

    def test_a_second_model_that_starts_from_the_same_parameter(self):
        first, second = net(), net()
        second.head.weight = first.head.weight
        for model in (shard(first), shard(second)):
            self.assert_sound(model)

    @parametrize("api", apis())
    def test_a_gradient_hook_before_or_after_sharding(self, api):
        for options in ({}, DEFAULT[api]):
            # Torch refuses a hook on a flat parameter's view.
            for is_before in (True,) if api == 1 and not options else (True, False):
                plain, fired = net(), []
                model = plain if is_before else shard(plain, api, **options)
                plain.decoder.mix.weight.register_hook(fired.append)
                model = shard(plain, api, **options) if is_before else model
                self.assert_finds(r"on decoder\.mix\.weight never fires.*read \.grad", model)
                steps(model)
                self.assertEqual(fired, [])

    @parametrize("api", apis())
    def test_gradient_hooks_that_are_gone_or_do_fire(self, api):
        plain, fired = net(), []
        with plain.head.weight.register_hook(fired.append):
            model = shard(plain, api)
        if api == 1:
            next(model.parameters()).register_hook(fired.append)  # the flat parameter
        else:
            plain.head.weight.register_post_accumulate_grad_hook(fired.append)
        self.assert_sound(model)
        steps(model)
        self.assertEqual(len(fired), 2)

    @parametrize("api", apis())
    def test_groups_by_ndim(self, api):
        def grouped(model, decays):
            named = list(model.named_parameters())
            groups = [
                {
                    "params": [p for name, p in named if decays(name, p) == on],
                    "weight_decay": on / 9,
                }
                for on in (True, False)
            ]
            return model, torch.optim.SGD(groups, lr=0.1)

        for options in ({}, DEFAULT[api]):
            by_ndim = grouped(shard(net(), api, **options), lambda _, param: param.ndim > 1)
            if api == 1:
                self.assert_finds(r"decay is off for \S+\.weight, .*ndim.*groups by name", *by_ndim)
            else:
                self.assert_sound(*by_ndim)
        model = shard(net(), api, **DEFAULT[api])
        self.assert_sound(*grouped(model, lambda name, _: name.endswith("weight")))

    @parametrize("api", apis())
    def test_it_is_local_and_changes_nothing(self, api):
        class Unhashable(torch.optim.SGD):
            __hash__ = None

        def state():
            attributes = [set(vars(each)) for each in (optimizer, *twins.model.modules())]
            roots = [vars(each).get("_is_root") for each in twins.model.modules()]
            params = list(map(id, twins.model.parameters()))
            return attributes, roots, params, gathered_units(twins.model)

        def diagnose():
            self.assertEqual(collectives_of(lambda: self.findings(twins.model, optimizer)), [])

        for sharder, count in ((shard, 0), (wrap_blocks, 1)):
            twins = Twins(api, sharder=sharder, **DEFAULT[api])
            optimizer = Unhashable(twins.model.parameters(), lr=0.1)
            for action in (twins.infer, lambda: twins.backward(through("encoder")), twins.step):
                before = state()
                if self.rank == 0:
                    self.assertEqual(meetings_of(diagnose), 0)
                    self.assertEqual(len(self.findings(twins.model, optimizer)), count)
                assert state() == before
                action()
            twins.assert_same()

    @parametrize("api", apis())
    def test_nothing_of_ours_is_left_on_an_optimizer(self, api):
        model, plain = wrap_blocks(net(), api), net()
        optimizer, stock = sgd(model.head), sgd(plain)
        steps(model, optimizer)
        self.assert_finds("no FSDP unit encloses", model, optimizer)
        self.assertEqual(vars(optimizer).keys(), vars(stock).keys())
        self.assertNotIn(b"torch_overrides", pickle.dumps(vars(optimizer)))


def test_the_command_line_can_make_them_errors():
    code = "import warnings, torch_overrides; warnings.warn('x', torch_overrides.MistakeWarning)"
    catch = f"try: exec({code!r})\nexcept UserWarning: print('raised')"
    assert "raised" in run("-W", "error::torch_overrides.MistakeWarning", "-c", catch).stdout


if __name__ == "__main__":
    run_tests()
