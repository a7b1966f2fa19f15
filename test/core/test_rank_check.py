"""TORCH_OVERRIDES_CHECK_RANKS names what ranks disagree about, and is quiet when they agree."""

import contextlib
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

import torch_overrides
from harness.case import RankTest, apis, device, needs, standalone
from harness.models import CONFIGS, Net, rootless, shard, wrap, wrap_blocks
from harness.recording import meetings_of
from harness.twins import Twins, through


def switch_on():
    torch_overrides.revert()
    os.environ["TORCH_OVERRIDES_CHECK_RANKS"] = " On"
    torch_overrides.apply(strict=True)


@contextlib.contextmanager
def impatient():
    os.environ["TORCH_OVERRIDES_TIMEOUT"] = "0.5"
    try:
        yield
    finally:
        del os.environ["TORCH_OVERRIDES_TIMEOUT"]


@standalone
@instantiate_parametrized_tests
class TestDisagreement(RankTest):
    def alone(self, twins, action, doing):
        if self.rank == 0:
            pattern = rf"(?s)rank 0: {doing}.*, from \S*/test/\S*.py:\d+.*rank 1: reached no"
            with impatient(), self.assertRaisesRegex(RuntimeError, pattern):
                action()
        dist.barrier()
        twins.assert_idle(resharded=False)
        twins._seeds = iter(range(100, 200))
        twins.train()

    @parametrize("api", apis())
    def test_evaluating_on_one_rank_or_one_batch_too_many(self, api):
        switch_on()
        twins = Twins(api)
        twins.renew_optimizers()
        self.alone(twins, twins.infer, "gathering Net for a forward")
        twins.infer()
        self.alone(twins, twins.infer, r"(gathering Net.encoder.0 for|starting) a forward")

    def test_saving_on_one_rank(self):
        switch_on()
        twins = Twins()
        self.alone(twins, lambda: twins.model.state_dict(), "gathering Net for state_dict")
        self.alone(
            twins,
            lambda: FSDP.summon_full_params(twins.model).__enter__(),
            "gathering Net for summon_full_params",
        )

    @parametrize("api", apis())
    def test_different_blocks_of_equal_size(self, api):
        switch_on()
        for sharder, names in (
            (shard, "Net.encoder.0 .*rank 1: gathering Net.encoder.1 "),
            (wrap_blocks, r"Block .*unit number \d.*rank 1: gathering Block .*unit number \d"),
        ):
            twins = Twins(api, sharder=sharder)
            with self.assertRaisesRegex(RuntimeError, f"(?s)rank 0: gathering {names}"):
                twins.infer(through(f"encoder.{self.rank}"))
            twins.train(through("encoder"))

    @parametrize("api", apis())
    def test_different_layers(self, api):
        switch_on()
        twins = Twins(api)
        pattern = "(?s)rank 0: calling Net.encoder.0.mix.*rank 1: calling Net.encoder.1.mix"
        with self.assertRaisesRegex(RuntimeError, pattern):
            twins.infer(through(f"encoder.{self.rank}.mix"))
        twins.train(through("head"))

    @parametrize("api", apis())
    def test_a_skipped_unit(self, api):
        class Skipping(Net):
            def forward(self, x):
                return self.decoder(self.encoder(x) if dist.get_rank() else x)

        switch_on()
        with self.assertRaisesRegex(RuntimeError, "(?s)Skipping.decoder .*Skipping.encoder.0 "):
            Twins(api, Skipping).infer()

    @parametrize("api", apis())
    def test_a_skipped_backward(self, api):
        switch_on()
        twins = Twins(api)
        loss, _ = twins.losses()
        with self.assertRaisesRegex(
            RuntimeError, "(?s)rank 0: .* a backward.*rank 1: .* a forward"
        ):
            twins.losses() if self.rank else loss.backward()

    def test_reducing_on_one_rank(self):
        switch_on()
        twins = Twins(sharding_strategy=ShardingStrategy.NO_SHARD)
        loss, _ = twins.losses()
        if self.rank == 0:
            with impatient(), self.assertRaisesRegex(RuntimeError, "reducing the gradients of Net"):
                loss.backward()

    @pytest.mark.slow
    @parametrize("api", apis())
    def test_no_false_alarm_and_no_cost_when_off(self, api):
        self.assertEqual(meetings_of(Twins(api).train), 0)
        switch_on()
        for config in (*CONFIGS[api], {"forward_prefetch": True} if api == 1 else {}):
            for sharder in (shard, rootless):
                twins = Twins(api, sharder=sharder, **config)
                self.assertGreater(meetings_of(twins.train), 0)
                twins.infer(through("branch"))
                twins.assert_same_state()


@standalone
@instantiate_parametrized_tests
class TestFourRanks(RankTest):
    @property
    def world_size(self):
        return 4

    def mesh(self, *names):
        return init_device_mesh(device().type, (2, 2), mesh_dim_names=names)

    @parametrize("api", apis())
    def test_hybrid_sharding(self, api):
        switch_on()
        mesh = self.mesh("replicate", "shard")
        hybrid = {"device_mesh": mesh, "sharding_strategy": ShardingStrategy.HYBRID_SHARD}
        Twins(api, **(hybrid if api == 1 else {"mesh": mesh})).train()

    @needs("fsdp2")
    def test_tensor_parallelism(self):
        from torch.distributed.tensor.parallel import (
            ColwiseParallel,
            RowwiseParallel,
            parallelize_module,
        )

        switch_on()
        torch.manual_seed(0)
        mesh = self.mesh("dp", "tp")
        model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4)).to(device())
        x = torch.ones(2, 4, device=device())
        wanted, weight = model(x), model[0].weight.detach().clone()
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        wrap(model, 2, mesh=mesh["dp"])
        self.assertEqual(torch_overrides.get_full_parameter(model, "0.weight"), weight)
        for call in (model, lambda x: model[1](model[0](x))):
            output = call(x)
            output.sum().backward()
            self.assertEqual(output, wanted)

    @needs("fsdp2_pipelining")
    def test_pipelining(self):
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        switch_on()
        mesh = self.mesh("pp", "dp")
        at = mesh["pp"].get_local_rank()
        layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(1 + at))).to(device())
        for module in (*layers, layers):
            wrap(module, 2, mesh=mesh["dp"])
        stage = PipelineStage(layers, at, 2, device(), group=mesh["pp"].get_group())
        schedule, x = (
            ScheduleGPipe(stage, 2, nn.functional.mse_loss),
            torch.ones(4, 4, device=device()),
        )
        for _ in range(2):
            schedule.step(target=x) if at else schedule.step(x)
        self.assertGreater(layers[0].bias.grad.full_tensor().abs().sum(), 0)


if __name__ == "__main__":
    run_tests()
