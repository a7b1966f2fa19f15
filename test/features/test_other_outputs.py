"""A backward through hooked activations, views that were changed in place, and custom outputs."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import gc
import itertools
import weakref

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils.checkpoint import checkpoint

import torch_overrides
from harness.case import RankTest, apis, control, fault, needs, standalone
from harness.models import (
    SETTINGS,
    WIDTH,
    Block,
    Net,
    low_precision,
    part_of,
    rootless,
    shard,
    wrap,
)
from harness.recording import collectives_of
from harness.twins import Twins


class Gated(Block):
    """Uses a weight as a tensor, just before a layer that has none.

    Through a matrix product, which raises if the weight has been freed. An elementwise product
    would end the process with a segmentation fault, as it does on stock torch.
    """

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(WIDTH, WIDTH))
        self.point, self.turn = nn.Identity(), None

    def forward(self, x):
        return super().forward(self.point(x @ self.gain))


class Stemmed(nn.Module):
    """The root's weights come first, so that any gradient goes on to them."""

    def __init__(self):
        super().__init__()
        self.stem, self.first, self.second = nn.Linear(WIDTH, WIDTH), Gated(), Gated()

    def forward(self, x):
        return self.second(self.first(self.stem(x)))


def shard_gated(model, api, top=wrap, **options):
    for name in ("first", "second"):
        block = getattr(model, name)
        block.leaf = wrap(block.leaf, api, **options)
        setattr(model, name, wrap(block, api, **options))
    return top(model, api, **options)


def captured(name, model, x, with_output=False, before=False, run=lambda model, x: model(x)):
    seen, layer = [], part_of(model, name)
    if before:
        hook = layer.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    else:
        hook = layer.register_forward_hook(lambda _, args, output: seen.append(output))
    with hook:
        output = run(model, x)
    return seen[0] + output if with_output else seen[0]


LAYERS = ("stem", "first", "first.point", "second.point", "second.leaf", "second.mix")


@instantiate_parametrized_tests
class TestHookedActivations(RankTest):
    """A loss on what a hook has kept is right or refused, unless it has the output in it too."""

    def assert_right_or_refused(self, call, api, net=Stemmed, sharder=shard_gated, **options):
        twins = Twins(api, net, sharder, **options)
        if twins.train_unless_refused(call) is None:
            twins.train(steps=1, resharded=False)

    @standalone
    @parametrize("api", apis())
    def test_a_layer_of_the_root_or_of_an_inner_unit(self, api):
        for options, name in itertools.product(SETTINGS[api], ("stem", "second.mix")):
            self.assert_right_or_refused(functools.partial(captured, name), api, **options)

    @pytest.mark.slow
    @standalone
    @parametrize("api", apis())
    def test_any_layer_or_unit(self, api):
        for options, name in itertools.product(SETTINGS[api], LAYERS):
            for before in {False, name != "stem"}:
                call = functools.partial(captured, name, before=before)
                self.assert_right_or_refused(call, api, **options)

    @control
    @parametrize("api", apis())
    def test_beside_the_output(self, api):
        for options in SETTINGS[api]:
            twins = Twins(api, Stemmed, shard_gated, **options)
            for name in LAYERS:
                call = functools.partial(captured, name, with_output=True)
                twins.train(call, steps=1, resharded=not options)

    @fault("AssertionError: gradient of .* differs from the twin's")
    @needs("fsdp2")
    def test_a_loss_on_only_the_first_units_layer_is_refused_at_the_step(self):
        twins = Twins(2, Stemmed, shard_gated)
        error = twins.train_unless_refused(functools.partial(captured, "stem"))
        self.assertRegex(error, "would miss a gradient of Stemmed.*return an activation")

    @control
    @parametrize("api", apis())
    def test_the_remedy_is_to_return_it_from_forward(self, api):
        class Returning(Stemmed):
            def forward(self, x):
                activation = self.stem(x)
                return self.second(self.first(activation)), activation

        for options in SETTINGS[api]:
            twins = Twins(api, Returning, shard_gated, **options)
            twins.train(lambda model, x: model(x)[1], resharded=False)

    @pytest.mark.slow
    @standalone
    @parametrize("api", apis())
    def test_two_forwards_mixed_precision_and_checkpointing(self, api):
        def checkpointed(model, x):
            return checkpoint(model, x, use_reentrant=False)

        for options, name in itertools.product(SETTINGS[api], LAYERS):
            options = {**options, **low_precision(api, torch.float32), "tolerance": 1e-4}
            call = functools.partial(captured, name)
            for loss in (
                lambda model, x: call(model, x) + call(model, 2 * x),
                functools.partial(call, run=checkpointed),
            ):
                self.assert_right_or_refused(loss, api, lambda: Stemmed().double(), **options)

    @standalone
    @parametrize("api", apis())
    def test_a_hook_from_before_sharding_that_replaces_the_output(self, api):
        losses = []

        def hook(_module, _args, output):
            losses.append(output.square())
            return output.detach()

        def make():
            net = Stemmed()
            net.second.point.register_forward_hook(hook)
            return net

        def no_top(model, *_, **__):
            return torch_overrides.make_root(model)

        def call(model, x):
            model(x)
            return losses.pop()

        for options, top in itertools.product(SETTINGS[api], (wrap, no_top)):
            twins = Twins(api, make, functools.partial(shard_gated, top=top), **options)
            for each in (twins.copied(), twins):
                each.train_unless_refused(call)

    @standalone
    @parametrize("api", apis())
    def test_a_global_hook(self, api):
        def call(model, x):
            seen = []
            with register_module_forward_hook(lambda *shown: seen.append(shown)):
                model(x)
            return [output for layer, _, output in seen if type(layer) is nn.Linear][1]

        self.assert_right_or_refused(call, api)

    @control
    @parametrize("api", apis())
    def test_hooks_that_only_look_add_no_collective(self, api):
        for options in SETTINGS[api]:
            twins = Twins(api, Stemmed, shard_gated, **options)
            twice = functools.partial(twins.backward, lambda model, x: model(model(x)))
            twins.train()
            without = collectives_of(twice)
            twins.step()
            with contextlib.ExitStack() as stack:
                for module in twins.model.modules():
                    stack.enter_context(module.register_forward_hook(lambda *_: None))
                    stack.enter_context(module.register_forward_pre_hook(lambda *_: None))
                self.assertEqual(collectives_of(twice), without)
            twins.assert_same()

    @control
    @parametrize("api", apis())
    def test_a_hook_on_one_rank_with_an_input_that_is_cast_or_from_another_thread(self, api):
        options = low_precision(api, torch.float32)
        twins = Twins(api, lambda: Stemmed().double(), shard_gated, tolerance=1e-4, **options)
        if self.rank == 0:
            twins.plain.stem.register_forward_hook(lambda *_: None)
        twins.train(lambda model, x: model(x.requires_grad_() * 2))
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            twins.train(lambda model, x: pool.submit(model, x.requires_grad_() * 2).result())

    @control
    @parametrize("api", apis())
    def test_one_rank_takes_a_gradient_between_two_activations(self, api):
        def call(model, x):
            seen = []
            with model.branch[1].register_forward_hook(lambda *shown: seen.extend(shown[1:])):
                output = model(x)
            if self.rank == 0:  # the root has kept this layer's weights
                (given,), result = seen
                torch.autograd.grad(result.sum(), given, retain_graph=True)
            return output

        def unit_and_root(model, api):
            model.decoder = wrap(model.decoder, api)
            return wrap(model, api)

        Twins(api, sharder=unit_and_root).train(call)

    @control
    @needs("fsdp2")  # on FSDP1 stock torch leaks that layer, which holds its unit alive here
    def test_a_model_that_keeps_an_activation_is_freed(self):
        twins = Twins(2, Stemmed, shard_gated)
        twins.plain.stem.register_forward_hook(lambda *shown: setattr(shown[0], "last", shown[2]))
        twins.train()
        layer = weakref.ref(twins.plain.first.mix)
        del twins
        gc.collect()
        self.assertIsNone(layer())

    @control
    @parametrize("api", apis())
    def test_arguments_that_cannot_be_inspected_are_left_alone(self, api):
        class Careless(nn.Linear):
            def forward(self, x, *_unused):
                return super().forward(x)

        class Model(Net):
            def forward(self, x):
                y, cyclic = super().forward(x), {}
                stale, cyclic["self"] = y.unbind(), cyclic
                return self.last(y.mul_(2), stale, cyclic)

        def make():
            model = Model()
            model.last = Careless(WIDTH, WIDTH)
            model.last.register_forward_hook(lambda *_: None)
            return model

        Twins(api, make).train()

    @standalone
    @needs("fsdp2")
    def test_the_first_module_of_a_grouped_unit(self):
        def grouped(model, api):
            wrap([model.first, model.second], api)
            return wrap(model, api)

        self.assert_right_or_refused(functools.partial(captured, "first"), 2, sharder=grouped)

    @control
    @needs("compile")
    @parametrize("api", apis())
    def test_a_compiled_layer_with_a_hook_is_compiled_once(self, api):
        graphs = []
        twins = Twins(api, Stemmed, shard_gated, **({"use_orig_params": True} if api == 1 else {}))
        twins.plain.stem.register_forward_hook(lambda _, args, output: output.sin())
        twins.twin.stem.register_forward_hook(lambda _, args, output: output.sin())
        twins.plain.stem.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
        twins.train(steps=1)
        compiled = len(graphs)
        twins.train()
        self.assertEqual(len(graphs), compiled)


class Box:
    def __init__(self, value):
        self.value, self.itself = value, self


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Nested(collections.UserDict):
    def __init__(self, value):
        super().__init__(deep=[Box(value)], noise=list(range(50_000)))

    value = property(lambda self: self["deep"][0].value)


@dataclasses.dataclass
class Record:
    value: torch.Tensor


class Normal(torch.distributions.Normal):
    def __init__(self, value):
        super().__init__(value, 1.0)

    value = property(lambda self: self.loc)


def returning(wrap_output, unwrap):
    """Return a model whose units wrap their outputs, and a function that calls it."""

    class WrappingBlock(Block):
        def forward(self, x):
            return wrap_output(self.mix(self.leaf(x)) * 2)

    class WrappingNet(Net):
        def __init__(self):
            super().__init__()
            self.decoder = WrappingBlock()

        def forward(self, x):
            return wrap_output(self.head(unwrap(self.decoder(self.encoder(x)))))

    return WrappingNet, lambda model, x: unwrap(model(x))


@instantiate_parametrized_tests
class TestHiddenOutputs(RankTest):
    @parametrize("api", apis())
    def test_a_view_that_is_changed_in_place(self, api):
        ways = [
            (lambda y: y[None][0], lambda view: view.mul_(2)),
            (lambda y: (y.view(-1), None), lambda pair: pair[0].add_(1).view(-1, WIDTH)),
            (lambda y: {"y": y.T}, lambda result: result["y"].relu_().T),
            (lambda y: Box(y[:]), lambda box: box.value.mul_(2)),
        ]
        for options in SETTINGS[api]:
            for way in ways:
                net, call = returning(*way)
                Twins(api, net, **options).train(call)

    @parametrize("api", apis())
    def test_objects_of_the_users_own(self, api):
        for kind in (Box, Slotted, Nested, Record, Normal):
            net, call = returning(kind, lambda output: output.value)
            for sharder in (wrap, shard, rootless):
                twins = Twins(api, net, sharder)
                twins.train(call)
                twins.train(lambda model, x: call(model, call(model, x)), steps=1)
                twins.train(lambda model, x: model.decoder(x).value, steps=1)

    @control
    @parametrize("api", apis())
    def test_a_view_is_not_cloned_and_adds_no_collective(self, api):
        counts = []
        for wrap_output in (torch.clone, lambda y: y[:]):
            net, call = returning(wrap_output, lambda output: output)
            twins = Twins(api, net)
            twins.train(call)
            counts.append(collectives_of(lambda: twins.backward(call)))
        self.assertEqual(*counts)
        self.assertIsNotNone(twins.model(twins.batches()[0])._base)


if __name__ == "__main__":
    run_tests()
