"""The rows of docs/limits.md's "Programs that must change" that no feature's own tests cover."""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

import torch_overrides
from harness.case import RankTest, apis, needs, standalone
from harness.models import DEFAULT, WIDTH, low_precision, wrap
from harness.twins import Twins, through


@standalone
@instantiate_parametrized_tests
class TestProgramsThatMustChange(RankTest):
    def test_the_gradient_of_an_unsharded_layers_weight(self):
        twins = Twins(sharding_strategy=ShardingStrategy.NO_SHARD, use_orig_params=True)
        x, head = twins.batches()[0], twins.model.head
        weight = head.weight
        with self.assertRaisesRegex(RuntimeError, "appears to not have been used in the graph"):
            torch.autograd.grad(head(x).sum(), weight)
        gradients = []
        for model in twins:
            weight = torch_overrides.get_full_parameter(model, "head.weight")
            gradients += torch.autograd.grad((x @ weight.T).sum(), weight)
        self.assertEqual(*gradients)

    @needs("fsdp2")
    def test_all_ranks_run_a_backward_through_a_kept_head(self):
        twins = Twins(2)
        twins.renew_optimizers()
        twins.infer()
        with self.our_notices() as said:
            twins.backward(through("head"))
        self.assertRegex(" ".join(said), "averages the gradients .* use torch.autograd.grad")
        twins.assert_same()

    @parametrize("api", apis())
    def test_generate_reads_a_sharded_weights_dtype(self, api):
        class Reading(nn.Linear):
            def generate(self):
                return self.weight.dtype

        options = {**DEFAULT[api], **low_precision(api, torch.float32)}
        model = wrap(Reading(WIDTH, WIDTH).double(), api, **options)
        with self.our_notices() as said, torch.no_grad():
            self.assertEqual(model.generate(), torch.float32)
        self.assertRegex(" ".join(said), "dtype of mixed precision")

    def test_reading_weights_after_a_forward_has_raised(self):
        twins = Twins(**DEFAULT[1])
        with self.assertRaisesRegex(RuntimeError, "shapes cannot be multiplied"):
            twins.model(twins.batches()[0, :, 1:])
        self.assertEqual(twins.model.encoder[0].leaf.weight.dim(), 1)
        with torch_overrides.summon_full_params(twins.model):
            self.assertEqual(twins.model.encoder[0].leaf.weight, twins.twin.encoder[0].leaf.weight)

    def test_one_rank_summons_a_plain_layer(self):
        twins = Twins(**DEFAULT[1])
        if self.rank == 0:
            os.environ["TORCH_OVERRIDES_TIMEOUT"] = "0.5"
            with self.assertRaisesRegex(RuntimeError, "needs weights that FSDP has sharded"):
                FSDP.summon_full_params(twins.model.head).__enter__()
            del os.environ["TORCH_OVERRIDES_TIMEOUT"]
        dist.barrier()
        with FSDP.summon_full_params(twins.model.head):
            self.assertEqual(twins.model.head.weight.shape, (WIDTH, WIDTH))

    @parametrize("api", apis())
    def test_one_rank_runs_a_copy_or_fits_its_head(self, api):
        """Only the remedy, since running a sharded copy alone hangs."""
        twins = Twins(api)
        x = twins.batches()[self.rank]
        with torch_overrides.summon_full_params(twins.model, writeback=False):
            copies = [copy.deepcopy(model) for model in twins]
        if self.rank == 0:
            for model in copies:
                model(x).sum().backward()
                torch.optim.SGD(model.head.parameters(), lr=0.1).step()
            self.assertEqual(*(model(x) for model in copies))
        twins.train()


if __name__ == "__main__":
    run_tests()
