"""The whole Lightning Trainer, and ModelParallelStrategy, with nothing but the import."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import wrap
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

from harness.case import RankTest, control, device, fault
from harness.libraries import fsdp_strategy, pose_as_torchrun
from harness.models import WIDTH, Block, Net
from harness.recording import collectives_of
from harness.twins import Twins

pytestmark = pytest.mark.libraries
BATCHES = torch.randn(3, 2, 3, WIDTH, generator=torch.Generator().manual_seed(0))


def trainer_for(wrapping, **options):
    import lightning.pytorch as lightning

    if wrapping == "parallel":
        pose_as_torchrun()
        strategy = lightning.strategies.ModelParallelStrategy(2, 1)
    else:
        policy = {"auto_wrap_policy": {Block}} if wrapping == "auto" else {}
        strategy = fsdp_strategy("lightning.pytorch", **policy)
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return lightning.Trainer(
        accelerator=device().type,
        devices=2,
        strategy=strategy,
        max_epochs=1,
        use_distributed_sampler=False,
        **dict.fromkeys(quiet, False),
        **options,
    )


def loader(batches):
    return torch.utils.data.DataLoader(batches[:, dist.get_rank()], batch_size=None)


def module_of(wrapping, **nets):
    import lightning.pytorch as lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.nets, self.is_wrapped = nn.ModuleDict(copy.deepcopy(nets)), wrapping == "auto"

        def configure_model(self):
            for net in () if self.is_wrapped else self.nets.values():
                net.decoder = (wrap if wrapping == "hand" else fsdp.fully_shard)(net.decoder)
            self.is_wrapped = True

        def forward(self, x):
            return self.nets["net"](x)

        def training_step(self, x, _):
            return self(x).square().mean()

        def validation_step(self, x, _):
            self.output = self(x).clone()

        test_step = validation_step

        def configure_optimizers(self):
            return [torch.optim.SGD(net.parameters(), lr=0.1) for net in self.nets.values()]

    return Module()


def adversarial_step(net, critic, optimizers, x, backward):
    made = net(x)
    for optimizer, loss in zip(
        optimizers,
        (lambda: critic(made).square().mean(), lambda: (critic(made.detach()) - critic(x)).mean()),
    ):
        optimizer.zero_grad()
        backward(loss())
        optimizer.step()


@fault(
    "Tensor-likes are not close|'norm'` is currently not supported|expected to be in|BACKWARD_PRE"
)
@instantiate_parametrized_tests
class TestTrainer(RankTest):
    @parametrize("wrapping", ["auto", "hand", "parallel"])
    def test_any_sequence_of_stages_with_clipping(self, wrapping):
        torch.manual_seed(0)
        twin = Net().to(device())
        module, trainer = (
            module_of(wrapping, net=twin),
            trainer_for(wrapping, gradient_clip_val=0.05),
        )
        optimizer, x = (
            torch.optim.SGD(twin.parameters(), lr=0.1),
            BATCHES[-1, self.rank].to(device()),
        )
        for epochs in (1, 2):
            trainer.validate(module, loader(BATCHES), verbose=False)
            self.assertEqual(module.output, twin(x))
            trainer.fit_loop.max_epochs = epochs
            trainer.fit(module, loader(BATCHES), loader(BATCHES))
            for batch in BATCHES.to(device()):
                optimizer.zero_grad()
                twin(batch).square().mean().backward()
                nn.utils.clip_grad_norm_(twin.parameters(), 0.05)
                optimizer.step()
            trainer.test(module, loader(BATCHES), verbose=False)
            self.assertEqual(module.output, twin(x))
            self.assertEqual(trainer.predict(module, loader(BATCHES))[-1], twin(x).cpu())

    @parametrize("wrapping", ["auto", "hand", "parallel"])
    def test_a_gan_with_manual_optimisation(self, wrapping):
        torch.manual_seed(0)
        twins = [Net().to(device()) for _ in range(2)]
        module = module_of(wrapping, net=twins[0], critic=twins[1])
        module.automatic_optimization = False
        type(module).training_step = lambda self, x, _: adversarial_step(
            *self.nets.values(), self.optimizers(), x, self.manual_backward
        )
        type(module).forward = lambda self, x: self.nets["critic"](self.nets["net"](x))
        trainer_for(wrapping).fit(module, loader(BATCHES), loader(BATCHES))
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in twins]
        for batch in BATCHES.to(device()):
            adversarial_step(*twins, optimizers, batch, torch.Tensor.backward)
        self.assertEqual(module.output, twins[1](twins[0](BATCHES[-1, self.rank].to(device()))))


def parallel_fabric(parallelize, **sizes):
    from lightning.fabric import Fabric
    from lightning.fabric.strategies import ModelParallelStrategy

    pose_as_torchrun()
    strategy = ModelParallelStrategy(parallelize, **sizes)
    fabric = Fabric(accelerator=device().type, devices=dist.get_world_size(), strategy=strategy)
    fabric.launch()
    return fabric


def shard_the_decoder(net, mesh):
    fsdp.fully_shard(net.decoder, mesh=mesh["data_parallel"])
    return net


@instantiate_parametrized_tests
class TestParallelFabric(RankTest):
    def twins(self):
        fabric = parallel_fabric(shard_the_decoder, data_parallel_size=2, tensor_parallel_size=1)
        twins = Twins(2, sharder=lambda net, _: fabric.setup_module(net))
        twins.run_backward = fabric.backward
        return fabric, twins

    def test_with_no_unit_on_top(self):
        fabric, twins = self.twins()
        with fabric.no_backward_sync(twins.model):
            self.assertEqual({kind for kind, _ in collectives_of(twins.backward)}, {"allgather"})
        twins.train()

    @parametrize("path", ["foreach", "fused"])
    def test_the_optimizers_paths_on_a_gpu(self, path):
        fabric, twins = self.twins()
        twins.optimizers[:] = [
            torch.optim.AdamW(model.parameters(), lr=0.1, eps=1.0, **{path: True})
            for model in twins
        ]
        twins.optimizers[0] = fabric.setup_optimizers(twins.optimizers[0])
        twins.backward()
        for model in twins:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True)
        twins.train()
        self.assertEqual(*(each.state_dict()["param_groups"] for each in twins.optimizers))

    @control
    def test_opt_out(self):
        os.environ["TORCH_OVERRIDES_LIGHTNING"] = "0"
        self.assertNotIn(
            "allreduce", [kind for kind, _ in collectives_of(self.twins()[1].backward)]
        )


class TestTensorParallelism(RankTest):
    @property
    def world_size(self):
        return 4

    def test_parameters_outside_the_units_may_be_tensor_parallel(self):
        from torch.distributed.tensor.parallel import (
            ColwiseParallel,
            RowwiseParallel,
            parallelize_module,
        )

        def parallelize(model, mesh):
            for pair in model[:2]:
                plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
                parallelize_module(pair, mesh["tensor_parallel"], plan)
            fsdp.fully_shard(model[0], mesh=mesh["data_parallel"])
            return model

        torch.manual_seed(0)
        pairs = (nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH)) for _ in range(2))
        twin = nn.Sequential(*pairs, nn.Linear(WIDTH, WIDTH)).to(device())
        fabric = parallel_fabric(parallelize, data_parallel_size=2, tensor_parallel_size=2)
        model = fabric.setup_module(copy.deepcopy(twin))
        for each, pick in ((model, self.rank // 2), (twin, slice(None))):
            optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
            for batch in BATCHES.to(device()):
                optimizer.zero_grad()
                loss = each(batch[pick]).square().mean()
                fabric.backward(loss) if each is model else loss.backward()
                nn.utils.clip_grad_norm_(each.parameters(), 0.05)
                optimizer.step()
        x = BATCHES[0, 0].to(device())
        self.assertEqual(model(x), twin(x))


if __name__ == "__main__":
    run_tests()
