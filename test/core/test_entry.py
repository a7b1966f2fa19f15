"""Forward and backward may enter through any unit, on both APIs."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    apply_activation_checkpointing,
    checkpoint_wrapper,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import BackwardPrefetch, ShardingStrategy
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils.checkpoint import checkpoint

from harness.case import RankTest, apis, control, device, fault
from harness.models import CONFIGS, PARTS, Block, Leaf, Net, low_precision, part_of, wide_net
from harness.recording import collectives_of
from harness.twins import Twins, gathered_units, through

BOTH = apis()
PREFETCHING = [
    {"forward_prefetch": True, "backward_prefetch": mode, "use_orig_params": mode is not None}
    for mode in (BackwardPrefetch.BACKWARD_PRE, BackwardPrefetch.BACKWARD_POST, None)
]


def configs(api):
    return CONFIGS[api] + (PREFETCHING if api == 1 else [])


@contextlib.contextmanager
def accumulating(twins):
    if twins.api == 1:
        with twins.model.no_sync():
            yield
    else:
        twins.model.set_requires_gradient_sync(False)
        yield
        twins.model.set_requires_gradient_sync(True)


def part_then_whole(model, x):
    return model.encoder(2 * x) + model(x)


def whole_then_part(model, x):
    return model(x) + model.decoder.leaf(2 * x)


def part_twice(model, x):
    return model.decoder(model.decoder(x))


SEVERAL_ENTRIES = (part_then_whole, whole_then_part, part_twice)


@instantiate_parametrized_tests
class TestEntry(RankTest):
    @parametrize("api", BOTH)
    def test_part_and_whole_alternate(self, api):
        for config, name in itertools.product(configs(api), PARTS):
            twins = Twins(api, **config)
            for entry in (name, "", name, ""):
                twins.train(through(entry), steps=1)
                twins.infer(through(name))
                twins.assert_freed_as_set()

    @pytest.mark.slow
    @parametrize("api", apis())
    def test_several_entries_in_one_loss(self, api):
        for config, call in itertools.product(configs(api), SEVERAL_ENTRIES):
            twins = Twins(api, **config)
            twins.train(call)
            twins.train(steps=1)
            twins.train(call, steps=1)

    @pytest.mark.slow
    @parametrize("api", apis())
    def test_separate_backwards_in_either_order(self, api):
        for config, other, order in itertools.product(CONFIGS[api], ("decoder", ""), (1, -1)):
            twins = Twins(api, **config)
            for _ in range(2):
                losses = [twins.losses(through(name)) for name in ("encoder", other)]
                for loss in itertools.chain(*losses[::order]):
                    loss.backward()
                twins.train(steps=1)

    @parametrize("api", BOTH)
    def test_a_forward_that_never_gets_its_backward(self, api):
        for options in ({}, low_precision(api, torch.float32)):
            twins = Twins(api, net=wide_net(api), **options)
            for _ in range(2):
                twins.losses(through("encoder"))
                twins.train()
            twins.losses(through("encoder"))
            twins.backward(through("decoder"))
            twins.assert_idle()
            twins.train()

    @parametrize("api", apis())
    def test_accumulation(self, api):
        orders = [("encoder", ""), ("", "encoder"), ("encoder", "decoder")]
        for config, (first, last) in itertools.product(CONFIGS[api], orders):
            twins = Twins(api, **config)
            for _ in range(2):
                with accumulating(twins):
                    log = collectives_of(lambda: twins.backward(through(first)))
                self.assertLessEqual({kind for kind, _ in log}, {"allgather"})
                twins.train(through(last), steps=1)

    @pytest.mark.slow
    @parametrize("api", apis())
    def test_frozen_units(self, api):
        def frozen(name):
            net = Net()
            part_of(net, name).requires_grad_(False)
            return net

        for config, name in itertools.product(
            CONFIGS[api], ("encoder.0", "encoder.1", "decoder.leaf")
        ):
            twins = Twins(api, net=lambda: frozen(name), **config)
            for call in (through("encoder"), through(), part_then_whole, whole_then_part):
                twins.train(call, steps=1)

    @pytest.mark.slow
    @parametrize("api", BOTH)
    @parametrize("reentrant", [False, True])
    def test_checkpointed_part(self, api, reentrant):
        def checkpointed(model, x):
            return checkpoint(model.encoder, x.requires_grad_(), use_reentrant=reentrant)

        for options in (*CONFIGS[api], low_precision(api, torch.float32)):
            twins = Twins(api, net=wide_net(api), **options)
            for call in (
                checkpointed,
                through(),
                checkpointed,
                lambda m, x: checkpointed(m, x) + m(x),
                lambda m, x: checkpointed(m, x) + checkpointed(m, 2 * x.detach()),
            ):
                twins.train(call, steps=1)

    @pytest.mark.standalone
    @parametrize("api", BOTH)
    def test_a_recomputed_part_is_not_taken_for_edited(self, api):
        def checkpointed(model, x):
            return checkpoint(model.encoder, x.requires_grad_(), use_reentrant=True)

        for options in CONFIGS[api]:
            with self.our_notices() as notices:
                Twins(api, net=wide_net(api), **options).train(checkpointed)
            self.assertEqual(notices, [])

    @parametrize("api", BOTH)
    @parametrize("reentrant", [False, True])
    def test_checkpointing_inside_units(self, api, reentrant):
        kind = CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
        for config in CONFIGS[api]:
            twins = Twins(api, **config)
            apply_activation_checkpointing(
                twins.model,
                lambda module: checkpoint_wrapper(module, kind),
                lambda module: isinstance(module, Block if api == 1 else Leaf),
            )
            for call in (through("encoder"), through(), part_then_whole, through("encoder.1")):
                twins.train(lambda model, x: call(model, x.requires_grad_()), steps=1)

    @parametrize("api", BOTH)
    def test_mixed_precision(self, api):
        for config in CONFIGS[api]:
            twins = Twins(api, net=wide_net(api), **config, **low_precision(api, torch.float32))
            for call in (through("encoder"), through(), through("encoder"), *SEVERAL_ENTRIES):
                twins.train(call, steps=1)
                twins.infer(through("decoder"))
            with accumulating(twins):
                twins.backward(through("encoder"))
            twins.train(through("decoder"), steps=1)

    @pytest.mark.slow
    @parametrize("api", apis())
    def test_the_next_root_step_issues_the_collectives_of_a_clean_run(self, api):
        for config in configs(api):
            clean, touched = Twins(api, **config), Twins(api, **config)
            for touch in (touched.train, touched.infer, touched.train):  # the first before the root
                touch(through("decoder"))
                touch(through("encoder"))
                for step in range(2):
                    kept = sum(gathered_units(touched.model))  # each saves one gather
                    ours, wanted = collectives_of(touched.backward), collectives_of(clean.backward)
                    if api == 2 and touch == touched.infer and step == 0:
                        # As on stock torch, the backward's last prefetch is of that part, in vain.
                        del ours[max(at for at, each in enumerate(ours) if each[0] == "allgather")]
                    self.assertEqual(len(ours) + kept, len(wanted))
                    remaining = iter(wanted)
                    self.assertTrue(all(each in remaining for each in ours), "the order differs")

    @pytest.mark.slow
    @fault("TrainingState.FORWARD")
    @parametrize("api", apis())
    def test_an_exception_in_forward(self, api):
        def fail(*_):
            raise KeyError("out of luck")

        for config, name in itertools.product(configs(api), ("encoder", "")):
            twins = Twins(api, **config)
            for _ in range(2):
                hook = twins.model.encoder[1].mix.register_forward_hook(fail)
                with self.assertRaises(KeyError):
                    twins.losses(through(name))
                hook.remove()
                twins.assert_idle(resharded=False)
                twins.assert_same_state("encoder")
                twins.train(steps=1)

    @parametrize("api", apis())
    def test_inference_between_backward_and_step(self, api):
        for config, name in itertools.product(CONFIGS[api], ("", "encoder")):
            twins = Twins(api, **config)
            twins.train(steps=1)
            twins.backward()
            twins.infer(through(name))
            twins.step()
            twins.infer()
            twins.train(steps=1)

    def test_accumulated_gradients_that_were_zeroed(self):
        twins = Twins()
        with accumulating(twins):
            twins.backward(through("encoder"))
        for model in twins:
            model.zero_grad()
        twins.train(through("decoder"))

    def test_an_output_that_hides_its_tensors(self):
        twins = Twins(sharding_strategy=ShardingStrategy.NO_SHARD)
        for leaf in (twins.model.decoder.leaf.module, twins.twin.decoder.leaf):
            leaf.register_forward_hook(lambda _, __, out: SimpleNamespace(out=out))
        twins.train(lambda model, x: model.decoder.leaf(x).out)

    @fault("Expects `BACKWARD_PRE`|expected to be in states")
    @parametrize("api", apis(fsdp2=[control]))
    def test_backward_and_step_inside_the_roots_forward(self, api):
        class Stepping(Net):
            def forward(self, x, optimizer=None):
                for _ in range(2 if optimizer and api == 1 else 1):
                    output = super().forward(x)
                    if optimizer is None:
                        return output
                    optimizer.zero_grad()
                    output.square().mean().backward()
                    optimizer.step()

        for config in CONFIGS[api]:
            twins = Twins(api, Stepping, **config)
            for _ in range(2):
                batches = twins.batches()
                twins.model(batches[self.rank], twins.optimizers[0])
                twins.twin(batches, twins.optimizers[1])
                twins.assert_same()
            twins.infer()

    @control
    def test_derivatives_taken_inside_forward(self):
        class Forces(Net):
            def forward(self, x):
                energy = self.encoder(x.requires_grad_()).sum()
                return self.head(torch.autograd.grad(energy, x, create_graph=True)[0] + energy)

        Twins(net=Forces).train()

    @control
    def test_one_rank_runs_a_part_whose_weights_are_gathered(self):
        twins = Twins(sharding_strategy=ShardingStrategy.SHARD_GRAD_OP)
        twins.infer()
        if self.rank == 0:
            self.assertEqual(
                collectives_of(lambda: [twins.infer(through("encoder")) for _ in range(2)]), []
            )


@instantiate_parametrized_tests
class TestHybridSharding(RankTest):
    @property
    def world_size(self):
        return 4

    @parametrize("api", BOTH)
    def test_any_order(self, api):
        mesh = init_device_mesh(device().type, (2, 2), mesh_dim_names=("replicate", "shard"))
        hybrid = (ShardingStrategy.HYBRID_SHARD, ShardingStrategy._HYBRID_SHARD_ZERO2)
        options = [{"device_mesh": mesh, "sharding_strategy": each} for each in hybrid]
        for config in options if api == 1 else [{"mesh": mesh}]:
            twins = Twins(api, **config)
            twins.assert_same_state("encoder")
            for call in (through("encoder"), through(), through("decoder"), part_then_whole):
                twins.train(call, steps=1)
            with accumulating(twins):
                twins.backward(through("encoder"))
            twins.train(through("decoder"))


if __name__ == "__main__":
    run_tests()
