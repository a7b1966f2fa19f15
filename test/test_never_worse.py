"""Programs that are right on stock torch stay right, and gain no collective."""

import contextlib
import copy
import functools
import pickle
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils.checkpoint import checkpoint

from harness.case import RankTest, apis, control, device, needs
from harness.models import (
    WIDTH,
    Block,
    Leaf,
    Net,
    low_precision,
    shard,
    wide_net,
    wrap,
    wrap_blocks,
)
from harness.recording import collectives_of
from harness.twins import Twins, through

KEEP = {
    1: {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP},
    2: {"reshard_after_forward": False},
}


class Delegating(Net):
    @torch.no_grad()
    def generate(self, x, out=None):
        return torch.add(x, self(self(x)), out=out)


def generate(model, x):
    return model.generate(x)


def step_a_new_optimizer():
    param = nn.Parameter(torch.zeros(1))
    param.grad = torch.ones(1)
    torch.optim.SGD([param], lr=1).step()


@contextlib.contextmanager
def repeated_on_a_thread(action):
    """Switch threads often, and raise at the end what ``action`` raised."""
    done, interval = threading.Event(), sys.getswitchinterval()

    def repeat():
        while not done.is_set():
            action()

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(repeat)
        try:
            yield running
        finally:
            done.set()
            sys.setswitchinterval(interval)
    running.result()


@control
@instantiate_parametrized_tests
class TestKeptWeights(RankTest):
    def assert_local_after_the_first(self, twins, call):
        twins.infer(call)
        for _ in range(1 + self.rank):
            self.assertEqual(collectives_of(lambda: twins.infer(call)), [])

    @parametrize("api", apis())
    def test_a_part_that_was_told_to_keep_them(self, api):
        twins = Twins(api, **KEEP[api])
        twins.train()
        self.assert_local_after_the_first(twins, through("decoder"))

    @parametrize("api", apis())
    def test_a_part_that_runs_before_its_root(self, api):
        self.assert_local_after_the_first(Twins(api), through("decoder.leaf"))

    @needs("fsdp2")
    def test_generate(self):
        self.assert_local_after_the_first(Twins(2, Delegating, **KEEP[2]), generate)

    @needs("fsdp2_open_groups")
    def test_a_grouped_head_in_chunks(self):
        class Headless(Net):
            def forward(self, x):
                return self.branch(self.encoder(x))

        def sharder(net, api):
            wrap_blocks(net, api)
            wrap([net.branch[1], net.head], api, reshard_after_forward=True)
            return wrap(net, api)

        twins = Twins(2, Headless, sharder)
        twins.infer()
        self.assert_local_after_the_first(twins, through("head"))


@control
@instantiate_parametrized_tests
class TestGenerateMeansTheSame(RankTest):
    @needs("fsdp2")
    def test_arguments_are_not_cast(self):
        def make():
            net = wide_net(2)()
            net.__class__ = Delegating
            return net

        twins = Twins(2, make, **low_precision(2, torch.float32))
        x = twins.batches()[0]
        out = torch.zeros_like(x)
        self.assertIs(twins.model.generate(x, out=out), out)
        self.assertEqual(out, twins.twin.generate(x), atol=1e-5, rtol=0)

    @needs("fsdp2")
    def test_tensors_kept_on_self_train(self):
        class Policy(Net):
            def generate(self, x):
                self.kept = self(x)
                return self.kept.argmax(-1)

        for config in ({}, {"reshard_after_forward": True}):
            Twins(2, Policy, **config).train(lambda model, x: (model.generate(x), model.kept)[1])

    @pytest.mark.slow
    @parametrize("api", apis())
    def test_a_compiled_block_calls_it(self, api):
        class Noise(nn.Module):
            def generate(self, x):
                return x / 2

        class Scale(nn.Linear):
            def generate(self, x):
                return x * self.bias

        class Calling(nn.Module):
            def __init__(self):
                super().__init__()
                self.noise, self.scale = Noise(), Scale(WIDTH, WIDTH)

            def forward(self, x):
                return self.scale.generate(self.noise.generate(self.scale(x)))

        options = {"use_orig_params": True} if api == 1 else {}
        twins = Twins(api, lambda: nn.Sequential(Calling()), wrap, **options)
        self.assertNotIn("generate", vars(twins.plain[0].noise))
        twins.plain[0].compile(backend="eager", fullgraph=True)
        twins.train()

    def test_a_deep_copy_runs_itself(self):
        for bind in (types.MethodType, functools.partial):
            net = Net().to(device())
            net.generate, twin = bind(Net.score, net), copy.deepcopy(net)
            model = wrap(net, use_orig_params=True)
            with FSDP.summon_full_params(model):
                frozen = copy.deepcopy(net)
                net.head.bias.data.add_(1)
            x = torch.ones(WIDTH, device=device())
            self.assertEqual(frozen.generate(x), twin.score(x))
            self.assertNotIn(b"overrides", pickle.dumps(frozen))

    @needs("fsdp2_recomputes_with_casts")
    @parametrize("reentrant", [False, True])
    def test_a_checkpointed_registered_method_casts_its_inputs(self, reentrant):
        class Encoding(Leaf):
            def encode(self, x):
                return Leaf.forward(self, x).tanh()

        def call(model, x):
            return checkpoint(model.encode, x.requires_grad_(), use_reentrant=reentrant)

        twins = Twins(2, lambda: Encoding().double(), wrap, **low_precision(2, torch.float32))
        fsdp.register_fsdp_forward_method(twins.model, "encode")
        twins.train(call)


@control
@instantiate_parametrized_tests
class TestOtherModels(RankTest):
    @needs("fsdp2")
    def test_a_group_of_what_the_optimizer_lacks_is_added_after_validation(self):
        twins = Twins(2)
        twins.optimizers[:] = [
            torch.optim.SGD([*each.head.parameters(), *each.branch.parameters()], lr=0.1)
            for each in twins
        ]
        twins.infer()
        for model, optimizer in zip(twins, twins.optimizers):
            held = set(map(id, optimizer.param_groups[0]["params"]))
            optimizer.add_param_group(
                {"params": [p for p in model.parameters() if id(p) not in held]}
            )
        twins.train()

    def test_a_second_model_is_stored_on_one_that_has_trained(self):
        for options in ({}, {"use_orig_params": True}, low_precision(1, torch.bfloat16)):
            first, second = Twins(), Twins(tolerance=0.02, **options)
            first.train()
            first.plain.critic = second.model
            first.model(first.batches()[0]).sum().backward()
            self.assertNotIn(second.model._handle, first.model._all_handles)
            second.train()
            second.backward()
            wanted = nn.utils.clip_grad_norm_(second.twin.parameters(), 1)
            self.assertEqual(second.model.clip_grad_norm_(1), wanted, atol=0.02, rtol=0)

    @needs("replicate")
    def test_blocks_under_a_replicate_root_are_roots(self):
        from torch.distributed._composable.replicate_with_fsdp import replicate
        from torch.distributed.device_mesh import init_device_mesh

        def sharder(net, api):
            for block in net:
                wrap(block, api)
            return replicate(net, mesh=init_device_mesh(device().type, (self.world_size,)))

        twins = Twins(2, lambda: nn.Sequential(Block(), Block()), sharder)
        twins.infer(through("1"))
        twins.infer()
        self.assertEqual(collectives_of(twins.infer), [])
        twins.train()

    def test_a_plain_module_with_attributes_named_like_methods(self):
        sharded = shard(Net())
        plain = nn.Sequential(Leaf())
        plain.modules = [plain[0]]
        plain.load_state_dict({key: value * 0 for key, value in plain.state_dict().items()})
        self.assertEqual(plain.apply(lambda _: None)[0].bias.count_nonzero(), 0)
        del sharded

    @pytest.mark.slowest
    def test_an_optimizer_steps_while_another_thread_wraps(self):
        """A step looks its parameters up among the weights of all the units."""
        units, steps = [wrap(Leaf())], []

        def step():
            step_a_new_optimizer()
            steps.append(len(units))

        with repeated_on_a_thread(step) as stepping:
            for _ in range(10):
                for _ in range(20):
                    units.append(wrap(nn.Sequential(Leaf(), Leaf())))
                # A step takes longer with each unit, so wrapping without a pause can outrun it.
                while not stepping.done() and len(units) not in steps[-1:]:
                    time.sleep(0.001)
        self.assertEqual(steps[-1], len(units))


if __name__ == "__main__":
    run_tests()
