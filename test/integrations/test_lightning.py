"""Real Lightning on two ranks, with nothing but the import."""

import copy
import importlib
import os

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import wrap
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    subtest,
)

from harness.case import RankTest, control, device, fault, standalone
from harness.libraries import fsdp_strategy
from harness.models import WIDTH, Block, Leaf, Net
from harness.recording import collectives_of
from harness.twins import Twins, from_every_rank

pytestmark = pytest.mark.libraries


def launch(package="lightning.fabric", **options):
    strategy = fsdp_strategy(package, **options)
    fabric = importlib.import_module(package).Fabric(
        accelerator=device().type, strategy=strategy, devices=2
    )
    fabric.launch()
    return fabric


def wrap_by_hand(net):
    net.encoder[0], net.encoder[1], net.decoder = map(wrap, (*net.encoder, net.decoder))
    return net


def hand_wrapped(fabric):
    def set_up(net, _):
        with fabric.init_module():
            wrap_by_hand(net)
        return fabric.setup_module(net)

    twins = Twins(sharder=set_up, tolerance=1e-4)
    twins.run_backward = fabric.backward
    twins.optimizers[:] = [torch.optim.Adam(model.parameters(), lr=0.01) for model in twins]
    twins.optimizers[0] = fabric.setup_optimizers(twins.optimizers[0])
    return twins


def with_nothing_trainable_outside(fabric):
    def make():
        return nn.Sequential(Block(), Block(), Leaf().requires_grad_(False))

    def set_up(net, _):
        with fabric.init_module():
            net[0], net[1] = wrap(net[0]), wrap(net[1])
        return fabric.setup_module(net)

    twins = Twins(net=make, sharder=set_up, tolerance=1e-4)
    twins.run_backward = fabric.backward
    twins.optimizers[:] = [
        torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=0.01)
        for model in twins
    ]
    twins.optimizers[0] = fabric.setup_optimizers(twins.optimizers[0])
    return twins


@instantiate_parametrized_tests
class TestFabric(RankTest):
    @parametrize(
        "package", ["lightning.fabric", subtest("lightning_fabric", name="standalone_package")]
    )
    def test_hand_wrapped(self, package):
        fabric = launch(package)
        with (
            self.assertLogs("torch_overrides")
            if self.rank == 0
            else self.assertNoLogs("torch_overrides") as said
        ):
            twins = hand_wrapped(fabric)
            twins.train()
        self.assertEqual(len(said.output) if said else 1, 1)
        self.assertNotIsInstance(twins.model._forward_module, FSDP)
        with fabric.no_backward_sync(twins.model):
            self.assertEqual({kind for kind, _ in collectives_of(twins.backward)}, {"allgather"})
        twins.backward()
        norm = fabric.clip_gradients(twins.model, twins.optimizers[0], max_norm=0.01)
        self.assertEqual(norm, nn.utils.clip_grad_norm_(twins.twin.parameters(), 0.01))
        twins.assert_same()

    @parametrize("kind", ["sharded", "full"])
    @parametrize(
        "build",
        [
            subtest(hand_wrapped, name="hand_wrapped"),
            subtest(with_nothing_trainable_outside, name="only_units", decorators=[control]),
        ],
    )
    def test_resume(self, kind, build):
        # Stock torch's full optimizer state is wrong on the CPU with original parameters.
        fabric = launch(state_dict_type=kind, use_orig_params=kind == "sharded")
        stopped, resumed = build(fabric), build(fabric)
        stopped.train()
        for act, twins in ((fabric.save, stopped), (fabric.load, resumed)):
            act(self.folder / "all", {"model": twins.model, "optimizer": twins.optimizers[0]})
        resumed.twin.load_state_dict(stopped.twin.state_dict())
        resumed.optimizers[1].load_state_dict(stopped.optimizers[1].state_dict())
        resumed.train()

    @parametrize("kind", ["sharded", "full"])
    def test_save_a_submodule_first(self, kind):
        fabric = launch(auto_wrap_policy={Block}, state_dict_type=kind)
        twins = Twins(sharder=lambda net, _: fabric.setup_module(net))
        twins.run_backward = fabric.backward
        fabric.save(self.folder / "part", {"pretrained": twins.model.encoder})
        twins.train()
        fabric.load(self.folder / "part", {"pretrained": twins.model.encoder})
        twins.twin.encoder.load_state_dict(Twins().twin.encoder.state_dict())
        twins.train()

    @control
    def test_opt_out(self):
        os.environ["TORCH_OVERRIDES_LIGHTNING"] = "off"
        twins = hand_wrapped(launch())
        self.assertNotIn("allreduce", [kind for kind, _ in collectives_of(twins.backward)])
        self.assertTrue(twins.model.decoder.check_is_root())

    def one_sharded_child(self, fabric, outside):
        def set_up(task, _):
            task[0] = FSDP(task[0], device_id=device())
            return fabric.setup_module(task)

        twins = Twins(net=lambda: nn.Sequential(Block(), outside), sharder=set_up)
        twins.run_backward = fabric.backward
        return twins

    @control
    @parametrize("trains_outside", [False, True])
    def test_a_sole_top_unit_stays_gathered_for_uneven_validation(self, trains_outside):
        twins = self.one_sharded_child(launch(), Leaf().requires_grad_(trains_outside))
        twins.model(twins.batches()[0]) if trains_outside else twins.infer()
        for _ in range(1 + self.rank):
            with torch.no_grad():
                self.assertEqual(collectives_of(lambda: twins.model(twins.batches()[0])), [])

    @control
    def test_each_rank_keeps_its_own_frozen_teacher(self):
        teacher = Leaf().requires_grad_(False)
        teacher.bias.fill_(self.rank)
        twins = self.one_sharded_child(launch(), teacher)
        self.assertEqual(set(twins.plain[1].bias.tolist()), {self.rank})

    @fault("no_backward_sync|Blocking backward sync")
    def test_fabric_accumulates_and_clips_beside_one_sharded_child(self):
        fabric = launch()
        twins = self.one_sharded_child(fabric, nn.Tanh())
        with fabric.no_backward_sync(twins.model):
            twins.backward()
        twins.backward()
        norm = fabric.clip_gradients(twins.model, twins.optimizers[0], max_norm=0.01)
        self.assertEqual(norm, nn.utils.clip_grad_norm_(twins.twin.parameters(), 0.01))
        twins.assert_same()

    def test_what_is_unfrozen_later_is_synchronised(self):
        twins = self.one_sharded_child(launch(), Leaf().requires_grad_(False))
        twins.train()
        with torch.no_grad():
            twins.plain[1].bias.add_(self.rank)
        for model in (twins.plain, twins.twin):
            model[1].requires_grad_(True)
        twins.train()

    @standalone
    def test_buffers_and_frozen_parameters_beside_trainable_ones_stay_each_ranks_own(self):
        fabric, net = launch(), Net()
        net.register_buffer("seen", torch.tensor(self.rank))
        net.head.requires_grad_(False)
        with torch.no_grad():
            for bias in (net.head.bias, net.branch[1].bias):
                bias.fill_(self.rank)
        with fabric.init_module():
            wrap_by_hand(net)
        fabric.backward(fabric.setup_module(net)(torch.randn(3, WIDTH) + self.rank).sum())
        self.assertEqual({net.seen.item(), *net.head.bias.tolist()}, {self.rank})
        self.assertEqual(set(net.branch[1].bias.tolist()), {0})
        self.assertEqual(*from_every_rank(net.branch[1].bias.grad.cpu()))

    @control
    @parametrize("build", [hand_wrapped, with_nothing_trainable_outside], lambda f: f.__name__)
    def test_top_units_stay_gathered_for_a_rank_that_scores_alone(self, build):
        twins = build(launch())
        twins.infer()
        if self.rank == 0:
            self.assertEqual(collectives_of(twins.infer), [])

    @fault("no_backward_sync|Blocking backward sync")
    def test_with_nothing_trainable_outside_we_are_silent_and_everything_works(self):
        fabric = launch()
        with self.our_notices() as said:
            twins = with_nothing_trainable_outside(fabric)
            self.assertNotIn("allreduce", dict(collectives_of(twins.backward)))
            twins.step()
            with fabric.no_backward_sync(twins.model):
                self.assertEqual(set(dict(collectives_of(twins.backward))), {"allgather"})
            twins.backward()
            norm = fabric.clip_gradients(twins.model, twins.optimizers[0], max_norm=0.01)
            self.assertEqual(norm, nn.utils.clip_grad_norm_(twins.twin.parameters(), 0.01))
            twins.assert_same()
            twins.step()
            saved = copy.deepcopy(twins.twin[1].state_dict())
            fabric.save(self.folder / "part", {"part": twins.plain[1]})
            twins.train()
            fabric.load(self.folder / "part", {"part": twins.plain[1]})
            twins.twin[1].load_state_dict(saved)
            twins.train()
        self.assertEqual(said, [])

    @standalone
    def test_a_probe_that_one_rank_trains_gets_an_error(self):
        twins = self.one_sharded_child(launch(), Leaf())
        twins.train()
        os.environ["TORCH_OVERRIDES_TIMEOUT"] = "0.5"
        if self.rank == 0:
            with self.assertRaisesRegex(RuntimeError, "rank 1 did not.*OVERRIDES_LIGHTNING=0"):
                twins.plain[1](twins.batches()[0]).sum().backward()

    @standalone
    def test_a_model_that_make_root_refuses_runs_as_before(self):
        fabric = launch()
        with fabric.init_module():
            model = nn.Sequential(wrap(Block()), wrap(Block()), nn.LazyLinear(WIDTH))
        with self.our_warnings() as warned:
            fabric.backward(fabric.setup_module(model)(torch.ones(5, device=device())).sum())
        self.assertIn("NOT synchronised", warned[0])

    @control
    def test_units_may_differ_in_their_settings(self):
        fabric = launch()

        def set_up(net, _):
            with fabric.init_module():
                net[0], net[1] = wrap(net[0]), wrap(net[1], use_orig_params=False)
            return fabric.setup_module(net)

        with self.our_notices() as said:
            twins = Twins(net=lambda: nn.Sequential(Block(), Block()), sharder=set_up)
            twins.run_backward = fabric.backward
            twins.train()
        self.assertEqual(said, [])


@instantiate_parametrized_tests
class TestTrainer(RankTest):
    @parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
    def test_hand_wrapped(self, package):
        lightning, twins = importlib.import_module(package), Twins(sharder=lambda net, _: net)

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = twins.model

            def configure_model(self):
                if not isinstance(self.net.decoder, FSDP):
                    wrap_by_hand(self.net)

            def training_step(self, *_):
                mine, twins_loss = twins.losses()
                twins_loss.backward()
                return mine

            def on_before_optimizer_step(self, _):
                twins.assert_same()
                twins.optimizers[1].step()
                twins.optimizers[1].zero_grad()

            def configure_optimizers(self):
                return twins.optimizers[0]

        quiet = dict.fromkeys(
            ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
        )
        strategy = fsdp_strategy(package)
        trainer = lightning.Trainer(
            accelerator=device().type, devices=2, strategy=strategy, max_epochs=1, **quiet
        )
        trainer.fit(Module(), iter([torch.zeros(1)] * 3))
        self.assertEqual(trainer.global_step, 3)
        twins.assert_same(gradients=False)


if __name__ == "__main__":
    run_tests()
