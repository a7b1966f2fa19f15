"""Each mistake gets one warning, its remedy gets none, nor does a program that looks like it."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

import torch_overrides
from harness.case import RankTest, apis, device, needs
from harness.models import DEFAULT, WIDTH, Block, Net, shard, tied_net, wrap, wrap_blocks
from harness.processes import ROOT, run
from harness.recording import collectives_of, meetings_of
from harness.twins import Twins
from torch_overrides import MistakeWarning

pytestmark = pytest.mark.standalone


def copying(api):
    """Settings under which every release copies a unit's arguments."""
    if api == 2:
        return {"mp_policy": fsdp.MixedPrecisionPolicy(torch.float32)}
    return {"mixed_precision": fsdp.MixedPrecision(torch.float32, cast_forward_inputs=True)}


def steps(model, optimizer=None, count=3, between=lambda: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(count):
        optimizer.zero_grad()
        model(torch.randn(3, WIDTH, device=device()) + dist.get_rank()).square().sum().backward()
        between()
        optimizer.step()


def net():
    torch.manual_seed(0)
    return Net().to(device())


def writing(write, make_container):
    """A model whose decoder is given a container, and calls ``write`` with it."""

    class Writing(Block):
        def forward(self, x, container):
            y = super().forward(x)
            return y, write(container, y)

    class Model(Net):
        def __init__(self):
            super().__init__()
            self.decoder = Writing()

        def forward(self, x):
            container = make_container(x)
            y, _ = self.decoder(self.encoder(x), container=container)
            return self.head(self.branch(y)) + sum(getattr(container, "losses", ()))

    return Model


class SideLosses:
    def __init__(self, _x):
        self.losses = []


@instantiate_parametrized_tests
class TestMistakes(RankTest):
    """The harness makes these warnings errors, so all that is outside ``warns`` must be quiet."""

    @contextlib.contextmanager
    def warns(self, words, *more):
        self.assertIn(f'"{words}"', (ROOT / "docs/errors.md").read_text())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
        (message,) = [str(each.message) for each in caught if each.category is MistakeWarning]
        self.assertTrue(message.startswith("torch_overrides"))
        for each in (words, *more):
            self.assertIn(each, message)

    @parametrize("api", apis())
    def test_an_optimizer_from_before_sharding(self, api):
        model = net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model = shard(model, api)
        with self.warns("this optimizer was built before sharding", "Net.encoder.0.leaf.weight"):
            steps(model, optimizer, count=1)
        steps(model, optimizer)
        steps(model)

    @parametrize("api", apis())
    def test_an_early_optimizer_that_is_remapped_or_holds_master_weights(self, api):
        for is_remapped in (True, False):
            model = net()
            masters = list(model.parameters())
            optimizer = torch.optim.SGD(masters, lr=0.1)
            model = shard(model, api)
            if is_remapped:
                optimizer.param_groups[0]["params"] = list(model.parameters())

            def set_gradients():
                for master in () if is_remapped else masters:
                    master.grad = torch.ones_like(master)

            steps(model, optimizer, between=set_gradients)

    @parametrize("api", apis())
    def test_a_layer_that_is_added_or_replaced_also_later(self, api):
        words = "came into the model after sharding"
        plain = net()
        model = shard(plain, api, **DEFAULT[api])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        steps(model, optimizer)
        plain.branch.append(nn.Linear(WIDTH, WIDTH, device=device()).requires_grad_(False))
        optimizer.add_param_group({"params": plain.branch[2].parameters()})
        steps(model, optimizer)
        plain.branch[2].requires_grad_()
        with self.warns(words, "Net.branch.2.weight (and 1 more)"):
            steps(model, optimizer, count=1)
        plain.branch[2] = wrap(nn.Linear(WIDTH, WIDTH, device=device()), api, **DEFAULT[api])
        steps(model)
        plain.head = nn.Linear(WIDTH, 2, device=device())
        with self.warns(words, "Net.head.weight"):
            steps(model)

    @parametrize("api", apis())
    def test_no_unit_on_top(self, api):
        model = wrap_blocks(net(), api)
        with self.warns("no FSDP unit encloses", "Net.head.weight (and 3 more)", "make_root"):
            steps(model)
        steps(torch_overrides.make_root(model))

    @parametrize("api", apis())
    def test_outside_weights_that_are_frozen_averaged_or_unrelated(self, api):
        def average():
            for param in outside.parameters():
                dist.all_reduce(param.grad)

        model = wrap_blocks(net(), api)
        outside = nn.ModuleList([model.head, model.branch[1]])
        steps(model, between=average)
        steps(model, torch.optim.SGD(model.encoder.parameters(), lr=0.1))
        outside.requires_grad_(False).zero_grad()
        steps(model)
        model.head = nn.parallel.DistributedDataParallel(model.head.requires_grad_())
        steps(model)
        if self.rank == 0:
            self.assertEqual(meetings_of(lambda: steps(net())), 0)

    @parametrize("api", apis(fsdp2=[needs("fsdp2_ignored_params")]))
    def test_ignored_weights(self, api):
        model = net()
        ignored = list(model.head.parameters())
        options = {"ignored_states": ignored} if api == 1 else {"ignored_params": set(ignored)}
        steps(wrap(model, api, **options))

    @parametrize("api", apis())
    def test_a_weight_tied_across_units(self, api):
        def tied(is_frozen=False):
            model = net()
            model.decoder.mix.weight = model.encoder[0].mix.weight
            model.encoder[0].requires_grad_(not is_frozen)
            model.decoder.requires_grad_(not is_frozen)
            return model

        words = "are tied, but are in different FSDP units"
        names = "Net.decoder.mix.weight and Net.encoder.0.mix.weight"
        Twins(api, tied_net).train()
        try:
            frozen = shard(tied(is_frozen=True), api)
            steps(frozen)
        except ValueError as error:
            return self.assertIn("already managed by another FSDP group", str(error))
        with self.warns(words, names):
            steps(shard(tied(), api))
        if api == 1:
            with (
                self.warns(words, names),
                self.assertRaisesRegex(RuntimeError, f"matrix.*\n.*{names}"),
            ):
                steps(shard(tied(), use_orig_params=True))

    @parametrize("api", apis())
    def test_a_write_to_a_copied_argument(self, api):
        for kind, write, make in (
            ("list", lambda losses, y: losses.append(y.sum()), lambda x: []),
            ("dict", lambda cache, y: cache.update(key=y), lambda x: {}),
            ("list", lambda both, y: both["losses"].append(y), lambda x: {"x": x, "losses": []}),
            ("dict", lambda sums, y: sums.update(a=sums["a"] + y.sum()), lambda x: {"a": x.sum()}),
            ("dict", lambda sums, y: sums.update(a=sums["a"] + y.sum()), lambda x: {"a": 0.0}),
        ):
            model = shard(writing(write, make)().to(device()), api, **copying(api))
            with self.warns("but FSDP had given it a copy", f"Model.decoder wrote to a {kind}"):
                steps(model)

    @needs("fsdp2")
    def test_a_cache_that_is_copied_only_once_it_holds_a_tensor(self):
        class Caching(Block):
            def forward(self, x, cache):
                cache[len(cache)] = super().forward(x)
                return cache[len(cache) - 1]

        class Model(nn.ModuleList):
            def forward(self, x):
                cache = {}
                return self[1](self[0](x, cache), cache)

        model = Model([Caching(), Caching()]).to(device())
        for block in model:
            wrap(block, 2)
        with self.warns("but FSDP had given it a copy", "wrote to a dict"):
            steps(model)

    @parametrize("api", apis())
    def test_writes_that_are_not_lost_or_not_missed(self, api):
        for write, make in (
            (lambda side, y: side.losses.append(y.mean()), SideLosses),
            (lambda losses, y: (losses.append(y.sum()), losses)[1], lambda x: []),
            (lambda batch, y: batch.update(x=y, more=y), lambda x: {"x": x}),
            (lambda batch, y: batch.update(more=y), lambda x: {"images": [x]}),
            (lambda kept, y: (kept.append(y), tuple(kept))[1], lambda x: []),
            (lambda options, y: options.pop("scale"), lambda x: {"scale": 2}),
            (lambda given, y: None, lambda x: [x, {"n": 1.5, "sum": x.sum()}]),
        ):
            Twins(api, writing(write, make), **copying(api)).train()

    @parametrize("api", apis())
    def test_a_gradient_hook_before_or_after_sharding(self, api):
        for options in ({}, DEFAULT[api]):
            # Torch refuses a hook on a flat parameter's view.
            for is_before in (True,) if api == 1 and not options else (True, False):
                plain, fired = net(), []
                model = plain if is_before else shard(plain, api, **options)
                plain.decoder.mix.weight.register_hook(fired.append)
                model = shard(plain, api, **options) if is_before else model
                with self.warns("never fires", "Net.decoder.mix.weight"):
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
        steps(model)
        self.assertEqual(len(fired), 3)

    @parametrize("api", apis())
    def test_groups_by_ndim(self, api):
        def train(model, decays):
            named = list(model.named_parameters())
            groups = [
                {
                    "params": [p for name, p in named if decays(name, p) == on],
                    "weight_decay": on / 9,
                }
                for on in (True, False)
            ]
            steps(model, torch.optim.SGD(groups, lr=0.1))

        for options in ({}, DEFAULT[api]):
            told = self.warns("weight decay is off", "ndim", ".weight (and ")
            with told if api == 1 else contextlib.nullcontext():
                train(shard(net(), api, **options), lambda _, param: param.ndim > 1)
        train(shard(net(), api, **DEFAULT[api]), lambda name, _: name.endswith("weight"))

    @parametrize("api", apis())
    def test_an_optimizer_from_before_a_dry_run_and_before_sharding_the_blocks(self, api):
        model = net()
        optimizer = torch.optim.SGD(model.encoder.parameters(), lr=0.1)
        model(torch.ones(WIDTH, device=device())).sum().backward()
        wrap_blocks(model, api)
        with self.warns("this optimizer was built before sharding", "Net.encoder.0.leaf.weight"):
            optimizer.step()

    @parametrize("api", apis())
    def test_one_optimizer_for_each_parameter_gets_one_warning(self, api):
        model = wrap_blocks(net(), api)
        with self.warns("no FSDP unit encloses"):
            for param in model.head.parameters():
                steps(model, torch.optim.SGD([param], lr=0.1))

    @parametrize("api", apis())
    def test_one_rank_trains_a_probe_with_an_optimizer_that_has_no_hash(self, api):
        class Unhashable(torch.optim.SGD):
            __hash__ = None

        model = wrap_blocks(net(), api)
        if self.rank == 0:
            steps(model.head, Unhashable(model.head.parameters(), lr=0.1), count=1)
        dist.barrier()

    def test_a_second_model_that_starts_from_the_same_parameter(self):
        first, second = net(), net()
        second.head.weight = first.head.weight
        first, second = shard(first), shard(second)
        steps(first)

    @parametrize("api", apis())
    def test_the_checks_do_not_communicate_and_leave_copies_quiet(self, api):
        model = shard(net(), api)
        first, later = (collectives_of(lambda: steps(each, count=1)) for each in (model, model))
        self.assertEqual(*([each for each in log if each[1] > 8] for log in (first, later)))
        self.assertEqual(meetings_of(lambda: steps(copy.deepcopy(model))), 0)


def test_the_command_line_can_make_them_errors():
    code = "import warnings, torch_overrides; warnings.warn('x', torch_overrides.MistakeWarning)"
    catch = f"try: exec({code!r})\nexcept UserWarning: print('raised')"
    assert "raised" in run("-W", "error::torch_overrides.MistakeWarning", "-c", catch).stdout


if __name__ == "__main__":
    run_tests()
