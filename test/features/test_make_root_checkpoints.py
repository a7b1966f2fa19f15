"""Training resumed equals training never stopped, also at another world size or on stock torch."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.optimizer import load_sharded_optimizer_state_dict
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullOptimStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

import torch_overrides
from harness.case import RankTest, apis, fault, needs, start_rank
from harness.models import rootless, shard, wrap_blocks
from harness.twins import Twins


def build(api, sharder=rootless, **options):
    twins = Twins(api, sharder=sharder, tolerance=1e-4, **options)
    twins.optimizers[:] = [torch.optim.Adam(model.parameters(), lr=0.01) for model in twins]
    return twins


def continue_twin(source, target):
    target.twin.load_state_dict(source.twin.state_dict())
    target.optimizers[1].load_state_dict(source.optimizers[1].state_dict())


def save(twins, folder):
    weights, moments = get_state_dict(twins.model, twins.optimizers[0])
    dcp.save({"model": weights, "optimizer": moments}, storage_writer=dcp.FileSystemWriter(folder))


def load(twins, folder):
    weights, moments = get_state_dict(twins.model, twins.optimizers[0])
    state = {"model": weights, "optimizer": moments}
    dcp.load(state, storage_reader=dcp.FileSystemReader(folder))
    set_state_dict(
        twins.model,
        twins.optimizers[0],
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
    )


@instantiate_parametrized_tests
class TestCheckpoints(RankTest):
    @property
    def world_size(self):
        return 3

    @parametrize("api", apis())
    def test_sharded_at_another_world_size(self, api):
        stopped = build(api)
        stopped.train()
        save(stopped, self.folder)
        dist.barrier()
        dist.destroy_process_group()
        if self.rank < 2:
            start_rank(self.rank, 2, self.folder / "smaller")
            resumed = build(api)
            load(resumed, self.folder)
            continue_twin(stopped, resumed)
            resumed.train()
            dist.barrier()
            dist.destroy_process_group()
        start_rank(self.rank, 3, self.folder / "restored")

    def test_full_fsdp1(self):
        stopped, resumed = build(1), build(1)
        stopped.train()
        for twins in (stopped, resumed):
            FSDP.set_state_dict_type(
                twins.model,
                StateDictType.FULL_STATE_DICT,
                None,
                FullOptimStateDictConfig(offload_to_cpu=False),
            )
        resumed.model.load_state_dict(stopped.model.state_dict())
        moments = FSDP.optim_state_dict(stopped.model, stopped.optimizers[0])
        FSDP.optim_state_dict_to_load(
            resumed.model, resumed.optimizers[0], moments, load_directly=True
        )
        continue_twin(stopped, resumed)
        resumed.train()

    @needs("fsdp2")
    def test_full_fsdp2(self):
        stopped, resumed, options = build(2), build(2), StateDictOptions(full_state_dict=True)
        stopped.train()
        weights, moments = get_state_dict(stopped.model, stopped.optimizers[0], options=options)
        set_state_dict(
            resumed.model,
            resumed.optimizers[0],
            model_state_dict=weights,
            optim_state_dict=moments,
            options=options,
        )
        continue_twin(stopped, resumed)
        resumed.train()

    @fault("not supported for ShardedTensor")
    @needs("sharded_optimizer_state_on_cpu")
    def test_optimizer_state_that_arrives_sharded(self):
        """As Lightning loads it. The ranks share a batch, so that only loading is under test."""
        stopped, resumed = (build(1, wrap_blocks, use_orig_params=True) for _ in range(2))
        for twins in (stopped, resumed):
            twins.batches = lambda draw=twins.batches: draw()[:1].expand(3, -1, -1)
            FSDP.set_state_dict_type(twins.model, StateDictType.SHARDED_STATE_DICT)
        stopped.train()
        weights = stopped.model.state_dict()
        moments = FSDP.optim_state_dict(stopped.model, stopped.optimizers[0])
        dcp.save({"adam": moments}, storage_writer=dcp.FileSystemWriter(self.folder))
        loaded = load_sharded_optimizer_state_dict(
            weights, "adam", dcp.FileSystemReader(self.folder)
        )
        resumed.model.load_state_dict(weights)
        FSDP.optim_state_dict_to_load(
            resumed.model, resumed.optimizers[0], loaded["adam"], load_directly=True
        )
        continue_twin(stopped, resumed)
        resumed.train()

    @pytest.mark.slow
    @parametrize("api", apis())
    def test_between_stock_torch_and_the_patches(self, api):
        for at, (made_root, written_with) in enumerate(itertools.product((True, False), repeat=2)):
            ends = []
            for patched in (written_with, not written_with):
                if not patched:
                    torch_overrides.revert()
                twins = build(api, rootless if patched and made_root else shard)
                if ends:
                    load(twins, self.folder / str(at))
                    continue_twin(ends[0], twins)
                twins.train()
                save(twins, self.folder / f"{at}{'-again' * len(ends)}")
                ends.append(twins)
                torch_overrides.apply()


if __name__ == "__main__":
    run_tests()
