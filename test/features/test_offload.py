"""CPU offload, and the other options that move weights, in any order."""

import itertools

import torch
from torch.distributed import fsdp
from torch.distributed.fsdp import CPUOffload, FullStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.nn.utils.rnn import pack_sequence
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

from harness.case import RankTest, apis, standalone
from harness.models import Net, rootless, shard
from harness.offload import let_offloading_run
from harness.twins import Twins, assert_same_state, through
from torch_overrides import clip_grad_norm_, get_part_state_dict, set_part_state_dict
from torch_overrides.core.tensors import on_device


def offloaded(api):
    let_offloading_run()
    if api == 2:
        return [{"offload_policy": fsdp.CPUOffloadPolicy(pin_memory=False)}]
    return [{"cpu_offload": CPUOffload(True), "use_orig_params": orig} for orig in (False, True)]


class Either(Net):
    def forward(self, x, name="encoder"):
        return self.head(getattr(self, name)(x))


@instantiate_parametrized_tests
class TestOffload(RankTest):
    @parametrize("api", apis())
    def test_any_order(self, api):
        for config, sharder in itertools.product(offloaded(api), (shard, rootless)):
            twins = Twins(api, sharder=sharder, **config)
            twins.renew_optimizers()
            for name in ("encoder", "", "decoder.leaf", "head", ""):
                twins.train(through(name), steps=1)
                twins.infer(through(name))
            twins.backward()
            self.assertEqual(*(clip_grad_norm_(model, 0.01).cpu() for model in twins))
            twins.step()
            twins.twin.head.bias.data.add_(1)
            set_part_state_dict(twins.model, "head", twins.twin.head.state_dict())
            twins.train(steps=1)

    def test_a_unit_that_does_not_run_gets_no_gradient_and_keeps_its_edits(self):
        for config, sharder in itertools.product(offloaded(1), (shard, rootless)):
            twins = Twins(1, Either, sharder, **config)
            twins.infer()
            with torch.no_grad():
                for param in itertools.chain(*(model.decoder.parameters() for model in twins)):
                    param.mul_(0.5)
            twins.train()
            twins.train(lambda model, x: model(x, "decoder"), steps=1)
            twins.train()

    def test_saving_a_part_on_the_first_ranks_cpu(self):
        let_offloading_run()
        config = FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
        for orig, name in itertools.product((False, True), ("encoder", "branch", "head", "")):
            twins = Twins(use_orig_params=orig)
            twins.infer(through(name))
            with FSDP.state_dict_type(twins.model, StateDictType.FULL_STATE_DICT, config):
                state = get_part_state_dict(twins.model, name)
            wanted = {
                key: each.to("cpu", copy=True)
                for key, each in twins.twin.get_submodule(name).state_dict().items()
            }
            twins.train(steps=1)
            assert_same_state(state, wanted if self.rank == 0 else {})

    def test_sync_module_states(self):
        def sharder(net, _):
            for param in net.parameters():
                param.data.add_(self.rank)
            return shard(net, sync_module_states=True)

        let_offloading_run()
        twins = Twins(sharder=sharder)
        twins.assert_same_state("encoder")
        twins.train(through("head"))
        twins.train()


@standalone
def test_inputs_move_as_a_stock_root_moves_them():
    packed = pack_sequence([torch.ones(2, 1)])
    (moved,), _ = on_device((packed,), {}, torch.device("meta"))
    assert moved.data.is_meta and moved.batch_sizes.device.type == "cpu"


if __name__ == "__main__":
    run_tests()
