"""The overrides change nothing for torch.compile, and keep no model alive."""

import gc
import weakref

import pytest
import torch
import torch._dynamo
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    subtest,
)

import torch_overrides
from harness.case import RankTest, apis, device
from harness.features import FEATURES
from harness.models import DEFAULT, WIDTH, Leaf, rootless, shard
from harness.twins import Twins, through
from torch_overrides.fsdp1 import forward


class Small(nn.Sequential):
    def generate(self, x):
        return self(x)


@instantiate_parametrized_tests
class TestSideEffects(RankTest):
    def graphs_compiled(self, api, whole):
        sizes = []

        def backend(graph, _):
            sizes.append(len(graph.graph.nodes))
            return graph.forward

        torch._dynamo.reset()
        twins = Twins(api, **({"use_orig_params": True} if api == 1 else {}))
        twins.renew_optimizers()
        for module in [twins.model] if whole else [*twins.model.encoder, twins.model.decoder]:
            module.compile(backend=backend)
        twins.train(steps=3)
        return sizes

    def graphs_of_a_compiled_wrapper(self, api):
        graphs = []
        torch._dynamo.reset()
        model = Twins(api, **DEFAULT[api]).model
        compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
        for _ in range(3):
            compiled(torch.ones(2, WIDTH, device=device())).sum().backward()
        return [len(each.graph.nodes) for each in graphs]

    @pytest.mark.standalone
    @parametrize("api", apis())
    def test_torch_compile_gives_stocks_graphs(self, api):
        ours = self.graphs_of_a_compiled_wrapper(api)
        torch_overrides.revert()
        self.assertEqual(ours, self.graphs_of_a_compiled_wrapper(api))

    @pytest.mark.slow
    @pytest.mark.standalone
    @parametrize("api", apis())
    @parametrize("whole", [True, False])
    def test_compile_gives_stocks_graphs(self, api, whole):
        ours = self.graphs_compiled(api, whole)
        torch_overrides.revert()
        self.assertEqual(ours, self.graphs_compiled(api, whole))

    @pytest.mark.slow
    @parametrize("api", apis())
    def test_compiled_model_entered_through_a_part(self, api):
        for sharder in (shard, rootless):
            twins = Twins(api, sharder=sharder, **({"use_orig_params": True} if api == 1 else {}))
            twins.model.compile(backend="eager")
            for name in ("encoder", "", "encoder"):
                twins.train(through(name))

    @pytest.mark.standalone
    def test_revert_restores_dynamos_skip_list(self):
        rules = getattr(torch._dynamo, "skipfiles", None) or torch._dynamo.trace_rules
        torch_overrides.revert()
        stock = list(rules.SKIP_DIRS), rules.SKIP_DIRS_RE.pattern
        self.assertEqual([path for path in stock[0] if path.endswith("fsdp1/forward.py")], [])
        torch_overrides.apply(strict=True)
        Twins()
        self.assertTrue(rules.SKIP_DIRS_RE.match(forward.__file__))
        torch_overrides.revert()
        self.assertEqual((rules.SKIP_DIRS, rules.SKIP_DIRS_RE.pattern), stock)

    @pytest.mark.standalone
    @parametrize("count", [20, subtest(1000, decorators=[pytest.mark.slowest])])
    def test_models_are_freed(self, count):
        alive, x = weakref.WeakSet(), torch.ones(WIDTH, device=device())
        for index in range(count):
            api = 2 if index >= count // 2 and FEATURES["fsdp2"] else 1
            # Stock FSDP1 leaks without this option, and after a forward that gets no backward.
            options = {"use_orig_params": True} if api == 1 else {}
            plain = Small(Leaf(), nn.Linear(WIDTH, 1)).to(device())
            model = (rootless if index % 2 else shard)(plain, api, **options)
            alive.update(model.modules())
            if index % 10 < 2:
                model(x).sum().backward()
                model[0](x).sum().backward()
        del plain, model
        for _ in range(3):  # a callback of one collection can free more
            gc.collect()
        self.assertEqual(len(alive), 0)


if __name__ == "__main__":
    run_tests()
