"""Inside torch_overrides.summon_full_params, a sharded model is a plain one."""

import contextlib
import copy
import io
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils._pytree import tree_map_only

from harness.case import RankTest, apis, needs, standalone
from harness.models import (
    CONFIGS,
    DEFAULT,
    KEEP,
    PARTS,
    WIDTH,
    Net,
    low_precision,
    part_of,
    rootless,
    shard,
    tied_net,
    wide_net,
)
from harness.recording import collectives_of
from harness.twins import Twins, through
from torch_overrides import summon_full_params

pytestmark = pytest.mark.standalone


class Packed(torch.Tensor):
    """Like a quantised weight, it can be gathered only through FSDP2's extension methods."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=values.device, **layout
        )
        self.values_inside = values
        return self

    def __tensor_flatten__(self):
        return ["values_inside"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return Packed(tensors["values_inside"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if "c10d" in func.namespace:
            raise NotImplementedError(f"Packed does not support {func}")
        args, kwargs = tree_map_only(cls, lambda each: each.values_inside, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))

    def fsdp_pre_all_gather(self, mesh):
        return (self.values_inside,), None

    def fsdp_post_all_gather(self, outputs, metadata, param_dtype, *, out=None):
        return None if out is not None else (outputs[0], outputs)


@torch.no_grad()
def edit(model):
    for param in model.parameters():
        param[-1] = param[:-1].mean(0)


@instantiate_parametrized_tests
class TestSummon(RankTest):
    def assert_plain(self, model, twin):
        self.assertEqual(dict(model.named_parameters()), dict(twin.named_parameters()))
        self.assertEqual(model.state_dict(), twin.state_dict())
        self.assertEqual({type(each) for each in model.parameters()}, {nn.Parameter})
        for param in model.parameters():
            self.assertEqual(param.untyped_storage().size(), param.nbytes)

    @parametrize("api", apis())
    def test_one_rank_reads_saves_and_runs_any_part(self, api):
        def use(twins, name):
            model, twin = (part_of(each, name) for each in twins)
            self.assert_plain(model, twin)
            torch.save(model.state_dict(), io.BytesIO())
            with torch.no_grad():
                self.assertEqual(model(x), twin(x))
                self.assertEqual(copy.deepcopy(model)(x), twin(x))
            if not name:
                self.assertEqual(model.generate(x), twin.generate(x))

        for options in CONFIGS[api]:
            for sharder in (shard, rootless) if options is CONFIGS[api][0] else (shard,):
                twins = Twins(api, Net if sharder is rootless else tied_net, sharder, **options)
                x = twins.batches()[0]
                for name in ("", *PARTS, "branch", "decoder.mix"):
                    with summon_full_params(part_of(twins.model, name)):
                        if self.rank == 0:
                            self.assertEqual(collectives_of(lambda: use(twins, name)), [])
                    twins.infer()
                twins.train()

    @parametrize("api", apis())
    def test_full_precision(self, api):
        twins = Twins(api, wide_net(api), **low_precision(api, torch.float32))
        twins.infer()
        x = twins.batches()[0]
        with summon_full_params(twins.model), torch.no_grad():
            for got, wanted in zip(*(each.parameters() for each in twins)):
                self.assertTrue(torch.equal(got, wanted))
            self.assertEqual(twins.model(x), twins.twin(x))
        self.assertEqual(twins.infer().dtype, torch.float32)
        twins.train()

    @parametrize("api", apis())
    def test_edits_count_whichever_ranks_make_them(self, api):
        for options in CONFIGS[api]:
            twins = Twins(api, tied_net, momentum=0.9, **options)
            for editors in ((0, 1), (0,), (1,)):
                twins.backward()
                twins.infer()
                with summon_full_params(twins.model):
                    for model in twins if self.rank in editors else (twins.twin,):
                        edit(model)
                        model.decoder.mix.bias.data = model.decoder.mix.bias.data + 1
                        model.head.load_state_dict({"bias": torch.ones(WIDTH)}, strict=False)
                twins.infer()
                twins.train()

    @parametrize("api", apis())
    def test_without_writeback_edits_are_dropped(self, api):
        for sharder, options in [(rootless, {}), *((shard, each) for each in CONFIGS[api])]:
            twins = Twins(api, sharder=sharder, **options)
            twins.infer()
            with summon_full_params(twins.model, writeback=False):
                edit(twins.model)
                twins.model.decoder.turn.zero_()
                twins.model.encoder.bfloat16()
            twins.infer()
            twins.train()

    @parametrize("api", apis())
    def test_it_nests_and_survives_an_exception(self, api):
        twins = Twins(api, **DEFAULT[api])
        with summon_full_params(twins.model.encoder), summon_full_params(twins.model):
            with summon_full_params(twins.model.decoder, writeback=False):
                edit(twins.model.decoder)
            with FSDP.summon_full_params(twins.model), summon_full_params(twins.model.head):
                for model in twins:
                    edit(model.head)
            self.assert_plain(*twins)
        with contextlib.suppress(KeyError), summon_full_params(twins.model):
            for model in twins:
                edit(model)
            if self.rank == 1:
                raise KeyError
        with FSDP.summon_full_params(twins.model), summon_full_params(twins.model):
            for model in twins:
                edit(model)
        twins.train()

    @parametrize("api", apis())
    def test_a_backward_is_refused_by_name(self, api):
        twins = Twins(api, **KEEP[api])
        x, (before, twins_loss) = twins.batches()[0], twins.losses()
        with summon_full_params(twins.model):
            inside = twins.model(x).sum()
            with self.assertRaisesRegex(RuntimeError, r"reached Net, which summon_full_params"):
                before.backward(retain_graph=True)
        with self.assertRaisesRegex(RuntimeError, r"reached Net.head.\w+, which summon_full"):
            inside.backward()
        before.backward()
        twins_loss.backward()
        twins.train()

    @parametrize("api", apis())
    def test_what_cannot_be_kept_raises_on_every_rank(self, api):
        twins = Twins(api, **DEFAULT[api])
        with self.assertRaisesRegex(ValueError, "Net.head.bias was removed or resized"):
            with summon_full_params(twins.model):
                edit(twins.model)
                if self.rank == 1:
                    twins.model.head.bias = nn.Parameter(torch.ones(WIDTH + 1))
        with self.assertRaisesRegex(ValueError, "was tied to another weight"):
            with summon_full_params(twins.model):
                twins.model.head.weight = twins.model.decoder.mix.weight
        twins.backward()
        optimizers = twins.optimizers
        with self.assertRaisesRegex(ValueError, "was changed through its shard"):
            with summon_full_params(twins.model):
                for optimizer in optimizers:
                    optimizer.step()
        twins.train()

    @parametrize("api", apis())
    def test_a_cast_is_no_edit_and_freezing_counts(self, api):
        twins = Twins(api, **DEFAULT[api])
        with summon_full_params(twins.model):
            for model in twins:
                model.decoder.requires_grad_(False)
            for block in (*twins.model.encoder, twins.model.decoder):
                block.mix.half()
        twins.train()

    @parametrize("api", apis())
    def test_a_rank_that_is_alone_gets_an_error(self, api):
        twins = Twins(api)
        if self.rank == 0:
            os.environ["TORCH_OVERRIDES_TIMEOUT"] = "0.2"
            with self.assertRaisesRegex(RuntimeError, r"summon_full_params\(Net.head\) on rank 0"):
                summon_full_params(twins.model.head).__enter__()
            del os.environ["TORCH_OVERRIDES_TIMEOUT"]
        dist.barrier()
        twins.train(through("head"))

    @standalone
    @needs("fsdp2")
    def test_a_weight_that_cannot_be_gathered_is_named(self):
        def sharder(net, api):
            net.head.weight = nn.Parameter(Packed(net.head.weight.detach()), requires_grad=False)
            return shard(net, api)

        def make():
            net = Net()
            net.head = nn.Linear(WIDTH, 4)  # an extension pads uneven shards by itself
            net.head.weight.requires_grad_(False)
            return net

        twins = Twins(2, make, sharder)
        with self.assertRaisesRegex(NotImplementedError, "Net.head.weight, .* a Packed"):
            with summon_full_params(twins.model):
                pass
        with summon_full_params(twins.model.decoder):
            self.assertEqual(twins.model.decoder.mix.weight, twins.twin.decoder.mix.weight)
        for _ in range(2):
            twins.backward()
            twins.step()
        twins.infer()

    def test_an_unsharded_model_is_left_alone(self):
        model = Net()
        with summon_full_params(model, writeback=False), torch.no_grad():
            model.head.bias.zero_()
        self.assertFalse(model.head.bias.any())


if __name__ == "__main__":
    run_tests()
