"""Any module may be called, whichever unit owns its weights."""

import copy
import gc
import itertools
import os
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy
from torch.nn.utils import parametrizations, prune
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils.checkpoint import checkpoint

import torch_overrides
from harness.case import RankTest, apis, control, device, fault, needs, standalone
from harness.models import (
    CONFIGS,
    FSDP1_CONFIGS,
    WIDTH,
    Leaf,
    Net,
    low_precision,
    shard,
    wide_net,
    wrap,
)
from harness.recording import collectives_of, meetings_of
from harness.twins import Twins, through


def inner(model):
    return model.module if isinstance(model, FSDP) else model


CALLS = [
    through("head"),
    through("branch"),
    through("decoder.mix"),
    lambda model, x: model.score(x),
    lambda model, x: inner(model)(x),
    lambda model, x: inner(model).forward(x),
    lambda model, x: inner(model.decoder).forward(x),
    lambda model, x: model(model.head(x)),
    lambda model, x: torch.cat([model.head(chunk) for chunk in model(x).chunk(2)]),
]


def kinds(action):
    return [kind for kind, _ in collectives_of(action)]


@instantiate_parametrized_tests
class TestCalls(RankTest):
    @pytest.mark.slow
    @parametrize("api", apis())
    def test_at_any_time(self, api):
        more = [{"forward_prefetch": True} if api == 1 else {"reshard_after_forward": True}]
        for at, config in enumerate([*CONFIGS[api], *more, low_precision(api, torch.float32)]):
            twins = Twins(api, wide_net(api), **config)
            twins.renew_optimizers()
            for call in CALLS[at:] + CALLS[:at]:  # so that each comes first in some configuration
                twins.infer(call)
                twins.train(call, steps=1, resharded=False)
                twins.infer()
                twins.infer(call)
                twins.assert_freed_as_set()
                twins.train(steps=1)

    @standalone
    @parametrize("accumulates", [False, True])
    def test_a_kept_low_precision_layer_feeds_the_next_forward(self, accumulates):
        def call(model, x):
            return model(model.head(x))

        for strategy in (ShardingStrategy.FULL_SHARD, ShardingStrategy.SHARD_GRAD_OP):
            options = {"sharding_strategy": strategy, **low_precision(1, torch.float32)}
            twins = Twins(1, wide_net(1), **options)
            twins.infer()
            if accumulates:
                with twins.model.no_sync():
                    twins.backward(call)
            twins.train(call, resharded=False)

    @parametrize("api", apis())
    def test_a_container_gathers_its_owner_once(self, api):
        def make():
            net = Net()
            net.decoder.mix = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
            return net

        twins = Twins(api, make)
        twins.train()
        self.assertEqual(kinds(lambda: twins.infer(through("decoder.mix"))), ["allgather"])

    @parametrize("api", apis(fsdp1=[fault("must match the size of tensor b")]))
    def test_hooks_and_parametrizations_see_whole_weights(self, api):
        def make():
            net = Net()
            parametrizations.weight_norm(net.branch[1])
            prune.l1_unstructured(net.head, "weight", 0.4)
            net.head.weight = net.head.weight.detach()  # so that the model can be copied
            return net

        twins = Twins(api, make, **({"use_orig_params": True} if api == 1 else {}))
        for name in ("head", "branch.1"):
            x = twins.batches()[self.rank]
            self.assertEqual(*(through(name)(model, x) for model in twins))

    @parametrize("api", apis())
    @parametrize("reentrant", [False, True])
    def test_checkpointed(self, api, reentrant):
        for config, name in itertools.product(
            ({}, low_precision(api, torch.float32)), ("head", "decoder.mix", "branch")
        ):

            def call(model, x):
                module = model.get_submodule(name)
                return checkpoint(module, x.requires_grad_(), use_reentrant=reentrant)

            twins = Twins(api, wide_net(api), **config)
            twins.train(call)
            twins.train(lambda model, x: call(model, model(x).double()), steps=1)

    @needs("compile")
    @parametrize("api", apis(fsdp1=[fault("b must be 2D")]))
    def test_compiled(self, api):
        twins = Twins(api, **({"use_orig_params": True} if api == 1 else {}))
        graphs = []

        def backend(graph, _):
            graphs.append(graph)
            return graph.forward

        compiled = {id(model): torch.compile(model.head, backend=backend) for model in twins}
        twins.train(lambda model, x: compiled[id(model)](x))
        self.assertGreater(len(graphs), 0)
        twins.model.decoder.mix.compile(backend="eager")
        twins.train(through("decoder.mix"))
        twins.train()

    @parametrize("api", apis(fsdp2=[control]))
    def test_a_backward_for_each_chunk(self, api):
        twins = Twins(api)
        batches = twins.batches()
        for model, inputs in zip(twins, ([batches[self.rank]], batches)):
            for x in inputs:
                hidden = model(x)
                leaf = hidden.detach().requires_grad_()
                for chunk in leaf.chunk(3):
                    (model.head(chunk).square().sum() / len(inputs)).backward()
                hidden.backward(leaf.grad)
        twins.assert_same()

    @parametrize("api", apis())
    def test_a_head_is_trained_on_features_whose_graph_was_dropped(self, api):
        def call(model, x):
            features = model(x).detach().requires_grad_()
            if api == 2:
                torch_overrides.reshard(model)
            return model.head(features)

        twins = Twins(api)
        for clips in (False, True, False):
            twins.backward(call)
            if clips:
                self.assertEqual(*(torch_overrides.clip_grad_norm_(each, 0.01) for each in twins))
            twins.step()
            twins.assert_same()

    @standalone
    @needs("fsdp2")
    def test_without_that_reshard_fsdp2_refuses_the_step(self):
        """Until the step, this looks like a chunked loss, whose last backward reduces."""
        twins = Twins(2)
        twins.renew_optimizers()
        twins.backward(lambda model, x: model.head(model(x).detach().requires_grad_()))
        with self.assertRaisesRegex(RuntimeError, "miss a gradient of Net.*overrides.reshard"):
            twins.step()
        with self.assertRaisesRegex(RuntimeError, "no backward hook of FSDP"):
            torch_overrides.clip_grad_norm_(twins.model, 0.01)
        twins.assert_same(gradients=False)

    @standalone
    @needs("fsdp2")
    def test_ranks_that_train_different_heads_get_an_error(self):
        """FSDP2 would average the one head's gradient with the other's, which has its size."""
        heads = ("head", "branch.1")
        for features in (through("encoder"), lambda _, x: x):
            twins = Twins(2)
            twins.renew_optimizers()
            x = features(twins.model, twins.batches()[self.rank])
            with self.assertRaisesRegex(
                RuntimeError, r"only some ranks have a gradient for Net\.branch\.1"
            ):
                through(heads[self.rank])(twins.model, x).sum().backward()
            twins.assert_same(gradients=False)
            twins.train(lambda model, x: sum(through(name)(model, x) for name in heads))

    @needs("unused_params")
    def test_ranks_train_different_heads_if_fsdp2_sends_zeros(self):
        twins, heads = Twins(2), [through("head"), through("branch.1")]
        twins.model.set_reduce_scatter_unused_params(True)
        twins.renew_optimizers()
        batches = twins.batches()
        heads[self.rank](twins.model, batches[self.rank]).sum().backward()
        (sum(head(twins.twin, x).sum() for head, x in zip(heads, batches)) / 2).backward()
        twins.step()
        twins.assert_same()

    @standalone
    def test_a_penalty_on_a_raw_shard_beside_an_inner_call_gets_an_error(self):
        def remedied(model, x):
            return model.score(x) + torch_overrides.get_full_parameter(model, "head.weight").norm()

        for name in ("head", "decoder.mix"):
            twins = Twins(use_orig_params=True)
            output = twins.model.score(twins.batches()[self.rank])
            loss = output.sum() + twins.model.get_submodule(name).weight.norm()
            with self.assertRaisesRegex(RuntimeError, f"uses Net.{name}.weight .*get_full_param"):
                loss.backward()
            twins.model.zero_grad()
            twins.train(remedied)

    def test_the_inner_module_keeps_its_wrapper_alive_and_no_longer(self):
        twins = Twins(use_orig_params=True)
        twins.train()
        wrapper, twins.model = weakref.ref(twins.model), twins.plain
        gc.collect()
        twins.infer()
        twins.model = wrapper()
        twins.train()
        del twins
        gc.collect()
        self.assertIsNone(wrapper())

    @standalone
    @parametrize("api", apis())
    def test_one_rank_alone_gets_an_error(self, api):
        twins = Twins(api)
        os.environ["TORCH_OVERRIDES_TIMEOUT"] = "0.5"
        name = f"encoder.{self.rank}.mix"  # of equal size, so a gather would mix them
        with self.assertRaisesRegex(
            RuntimeError, f"Calling Net.{name} .* rank {1 - self.rank} .*=calls"
        ):
            twins.infer(through(name))
        del os.environ["TORCH_OVERRIDES_TIMEOUT"]
        dist.barrier()
        twins.train(through("head"))

    @fault("differs from the twin's|is a view and its base|expected to be in states")
    def test_an_unsharded_owner_still_averages_gradients(self):
        for orig in (False, True):
            twins = Twins(sharding_strategy=ShardingStrategy.NO_SHARD, use_orig_params=orig)
            counts = [meetings_of(lambda: twins.train(through("head"))) for _ in range(2)]
            self.assertEqual(counts[1], 0)

    @fault(r"exit code 0 but got -11|setStorage: .* out of bounds")
    def test_summoning_a_layer(self):
        for config in (*FSDP1_CONFIGS, low_precision(1, torch.float32)):
            twins = Twins(net=wide_net(1), **config)
            for name in ("head", "decoder.mix", "branch"):
                with torch.no_grad(), FSDP.summon_full_params(twins.model.get_submodule(name)):
                    for mine, theirs in zip(
                        *(each.get_submodule(name).modules() for each in (twins.plain, twins.twin))
                    ):
                        if type(mine) is type(theirs) is nn.Linear:
                            self.assertEqual(mine.weight, theirs.weight, atol=1e-5, rtol=0)
                    for model in twins:
                        [*model.get_submodule(name).modules()][-1].weight.mul_(0.5)
                    twins.infer(through(name))
                    twins.infer()
                twins.train(steps=1)


@control
@instantiate_parametrized_tests
class TestWhatStaysLocal(RankTest):
    def assert_local(self, action):
        if self.rank == 0:
            self.assertEqual(meetings_of(lambda: self.assertEqual(kinds(action), [])), 0)

    @parametrize("api", apis())
    def test_an_owner_that_its_forward_left_gathered(self, api):
        twins = Twins(api, **({"forward_prefetch": True} if api == 1 else {}))
        twins.train()
        twins.infer()
        self.assert_local(lambda: twins.infer(through("head")))

    def test_a_summoned_or_unsharded_owner(self):
        twins = Twins(net=wide_net(1), **low_precision(1, torch.float32))
        with FSDP.summon_full_params(twins.model):
            self.assert_local(
                lambda: self.assertEqual(twins.infer(through("head")).dtype, torch.float64)
            )
        twins = Twins(sharding_strategy=ShardingStrategy.NO_SHARD, use_orig_params=True)
        self.assert_local(lambda: twins.infer(through("head")))

    @parametrize("api", apis(fsdp2=[needs("fsdp2_ignored_params")]))
    def test_modules_with_no_owner(self, api):
        net = nn.Sequential(Leaf(), nn.Tanh(), Leaf()).to(device())
        wrap(
            net,
            api,
            **{"ignored_states" if api == 1 else "ignored_params": set(net[2].parameters())},
        )
        self.assert_local(lambda: net[2](net[1](torch.ones(WIDTH, device=device()))))

    @parametrize("api", apis())
    def test_functional_call_after_a_forward(self, api):
        twins = Twins(api, **({"use_orig_params": True} if api == 1 else {}))
        twins.renew_optimizers()
        twins.infer()
        given = {name: param + 1 for name, param in twins.twin.head.named_parameters()}
        self.assert_local(
            lambda: twins.infer(lambda model, x: torch.func.functional_call(model.head, given, x))
        )
        twins.batches = Twins(api).batches
        twins.train()

    @needs("fsdp2")
    def test_a_gathered_layer_is_copied_or_differentiated_by_its_input(self):
        twins = Twins(2)
        twins.infer()
        duplicate = copy.deepcopy(twins.model.head)
        self.assertEqual(list(duplicate.parameters()), list(twins.twin.head.parameters()))
        self.assertIs(duplicate.weight, next(duplicate.parameters()))
        x = torch.ones(WIDTH, device=device(), requires_grad=True)
        self.assert_local(
            lambda: self.assertEqual(
                *(torch.autograd.grad(each.head(x).sum(), x) for each in twins)
            )
        )
        twins.infer()

    def test_copies(self):
        model = wrap(nn.Sequential(Leaf(), nn.GRU(WIDTH, WIDTH)), use_orig_params=True)
        with FSDP.summon_full_params(model):
            duplicate = copy.deepcopy(model.module)
        self.assertNotIn(b"overrides", pickle.dumps(duplicate))
        self.assert_local(lambda: duplicate(torch.ones(1, WIDTH, device=device())))

    @needs("fsdp2")
    def test_a_layer_whose_weights_were_made_whole_by_hand(self):
        twins = Twins(2)
        for name, param in list(twins.model.head.named_parameters()):
            setattr(twins.model.head, name, nn.Parameter(param.full_tensor()))
        self.assert_local(lambda: twins.infer(through("head")))

    @needs("fsdp2")
    def test_uneven_chunks_with_a_backward_each(self):
        model = shard(Net().to(device()), 2)
        hidden = model(torch.ones(4, WIDTH, device=device()))
        leaf = hidden.detach().requires_grad_()
        for chunk in leaf.chunk(1 + self.rank):
            self.assertEqual(kinds(lambda: model.head(chunk).sum().backward()), [])
        hidden.backward(leaf.grad)

    @needs("fsdp2")
    def test_a_layer_that_takes_full_precision_inputs_still_gets_them(self):
        class Scale(nn.Module):
            def forward(self, x):
                return x * self.gain

        scale = Scale()
        scale.gain = nn.Parameter(torch.ones(WIDTH))
        model = wrap(nn.Sequential(scale).to(device()), 2, **low_precision(2, torch.bfloat16))
        x = torch.ones(WIDTH, device=device())
        with torch.no_grad():
            self.assertEqual((model(x).dtype, scale(x).dtype), (torch.bfloat16, torch.float32))


if __name__ == "__main__":
    run_tests()
