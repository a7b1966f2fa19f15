"""A deep copy of a sharded model is independent of it, and sharded alike."""

import copy
import functools
import gc
import itertools
import pickle
import sys
import types
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.optim.swa_utils import AveragedModel
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

import torch_overrides
from harness.case import RankTest, apis, control, device, needs, standalone
from harness.models import (
    CONFIGS,
    DEFAULT,
    KEEP,
    WIDTH,
    Leaf,
    Net,
    hybrid_sharding,
    low_precision,
    rootless,
    shard,
    tied_net,
    wide_net,
    wrap,
    wrap_blocks,
)
from harness.offload import let_offloading_run
from harness.recording import collectives_of, meetings_of
from harness.twins import Twins, assert_same_state, gathered_units, through


def frozen_net():
    net = tied_net()
    net.encoder[0].requires_grad_(False)
    return net


@instantiate_parametrized_tests
class TestDeepcopy(RankTest):
    def assert_copies(self, twins, name=""):
        copies = []
        self.assertEqual(meetings_of(lambda: copies.append(twins.copied(name))), 0)
        self.assertEqual(collectives_of(lambda: twins.copied(name)), [])
        copies[0].assert_same()
        copies[0].train()
        twins.assert_same()
        return copies[0]

    @pytest.mark.slow
    @parametrize("api", apis())
    def test_at_any_time_between_passes(self, api):
        for options in CONFIGS[api]:
            twins = Twins(api, frozen_net, **options)
            for action in (lambda: None, twins.train, twins.infer, twins.backward):
                action()
                self.assert_copies(twins)
            losses = twins.losses()
            self.assert_copies(self.assert_copies(twins))
            for loss in losses:
                loss.backward()
            twins.train()

    @parametrize("api", apis())
    def test_it_gathers_and_casts_as_the_original_does(self, api):
        let_offloading_run()
        offload = (
            {"cpu_offload": fsdp.CPUOffload(True), "forward_prefetch": True}
            if api == 1
            else {"offload_policy": fsdp.CPUOffloadPolicy(pin_memory=False)}
        )
        for options in (low_precision(api, torch.float32), KEEP[api], offload):
            twins = Twins(api, wide_net(api), **options)
            twins.train()
            copies = self.assert_copies(twins)
            self.assertEqual(*(collectives_of(each.backward) for each in (copies, twins)))
            self.assertEqual(*(each.infer().dtype for each in (copies, twins)))
            if api == 2:  # a copy frees its weights after inference, to be averaged with shards
                torch_overrides.reshard(twins.model)
            self.assertEqual(*(gathered_units(each.model) for each in (copies, twins)))

    @needs("fsdp2")
    def test_settings_that_were_changed_after_sharding(self):
        twins = Twins(2)
        model = twins.model
        model.encoder[0].set_modules_to_forward_prefetch([model.decoder])
        model.decoder.set_modules_to_backward_prefetch([model.encoder[0]])
        model.decoder.leaf.set_reshard_after_backward(False)
        copies = twins.copied()
        self.assertEqual(*(collectives_of(each.backward) for each in (copies, twins)))
        self.assertEqual(*(gathered_units(each.model) for each in (copies, twins)))
        self.assert_copies(twins, "encoder")

    @parametrize("api", apis())
    def test_a_part_that_holds_whole_units(self, api):
        twins = Twins(api)
        twins.infer()
        for name in ("encoder", "encoder.1", "decoder.leaf"):
            self.assert_copies(twins, name)

    @standalone
    @parametrize("api", apis())
    def test_a_part_with_weights_of_an_outer_unit_is_refused(self, api):
        twins = Twins(api, **DEFAULT[api])
        with self.assertRaisesRegex(RuntimeError, r"Net.branch.1.weight is sharded by Net"):
            copy.deepcopy(twins.model.branch)
        with twins.model.head.register_forward_hook(lambda *_: copy.deepcopy(twins.model)):
            with self.assertRaisesRegex(RuntimeError, "cannot copy Net during a forward"):
                twins.infer()
        twins.train()

    def test_the_module_inside_the_wrapper(self):
        twins = Twins()
        self.assertIs(type(copy.deepcopy(twins.model.module)), Net)
        inner, x = copy.deepcopy(twins.model.module), twins.batches()[0]
        gc.collect()
        self.assertEqual(inner(x), twins.twin(x))

    @parametrize("api", apis())
    def test_wrappers_around_units_stay(self, api):
        def sharder(net, api):
            wrap_blocks(net, api)
            net.decoder = checkpoint_wrapper(net.decoder)
            return wrap(net, api)

        twins = Twins(api, sharder=sharder)
        self.assertIs(type(self.assert_copies(twins).model.decoder), type(twins.model.decoder))

    @parametrize("api", apis())
    def test_hooks_keep_their_places_and_methods_stay_registered(self, api):
        seen = []

        def note(module, *_):
            seen.append((type(module.mix.weight).__name__, module.mix.weight.shape))

        def hooked():
            net = Net()
            net.decoder.register_forward_hook(note)
            net.decoder.register_forward_hook(lambda _module, _args, output: output * 2)
            return net

        twins = Twins(api, hooked, **DEFAULT[api])
        twins.model.decoder.register_forward_hook(note)
        twins.model.decoder.register_forward_pre_hook(note, prepend=True)
        torch_overrides.register_fsdp_forward_method(twins.model, "score")
        copies, x = self.assert_copies(twins), twins.batches()[0]
        seen.clear()
        for each in (twins, copies):
            each.model(x).sum().backward()
        self.assertEqual(seen[:3], seen[3:])
        copies = twins.copied()
        copies.train(lambda model, x: model.score(x))
        copies.infer(lambda model, x: model.generate(x))
        copies.train(through("head"))

    @needs("fsdp2")
    def test_a_grouped_unit(self):
        def sharder(net, _):
            wrap([net.branch, net.head], 2)
            return wrap(net, 2)

        self.assert_copies(Twins(2, sharder=sharder))

    @parametrize("api", apis())
    def test_a_model_from_make_root(self, api):
        twins = Twins(api, sharder=rootless)
        twins.train()
        self.assert_copies(twins)
        self.assert_copies(twins, "encoder")

    @parametrize("api", apis())
    def test_with_its_optimizer(self, api):
        for order in (1, -1):
            twins = Twins(api, momentum=0.9, **DEFAULT[api])
            twins.train()
            pairs = [copy.deepcopy(pair[::order])[::order] for pair in zip(twins, twins.optimizers)]
            x = twins.batches()[0]
            for model, optimizer in pairs:
                model(x).sum().backward()
                optimizer.step()
            assert_same_state(*(model.state_dict() for model, _ in pairs))

    @parametrize("api", apis())
    def test_edits_of_kept_weights_are_copied(self, api):
        twins = Twins(api, **KEEP[api])
        twins.infer()
        with torch.no_grad():
            for param in (param for model in twins for param in model.parameters()):
                param.mul_(0.5)
        self.assert_copies(twins)

    @parametrize("api", apis())
    def test_one_rank_may_copy_alone_and_the_original_can_be_dropped(self, api):
        twins = Twins(api, **DEFAULT[api])
        if self.rank == 0:
            copy.deepcopy(Twins(api, sharder=lambda net, _: net).model)
        copies, original = twins.copied(), weakref.ref(twins.model)
        if self.rank == 0:
            copy.deepcopy(twins.model)
        Twins(api).infer(through("head"))
        del twins
        gc.collect()
        self.assertIsNone(original())
        copies.train()

    @parametrize("api", apis())
    def test_averaged_model(self, api):
        for options in CONFIGS[api]:
            twins = Twins(api, **options)
            averages = [AveragedModel(each, use_buffers=True) for each in twins]
            x = twins.batches()[0]
            for _ in range(3):
                twins.train(steps=1)
                for average, model in zip(averages, twins):
                    average.update_parameters(model)
                with torch.no_grad():
                    self.assertEqual(*(average(x) for average in averages))

    @parametrize("api", apis())
    def test_an_average_over_the_state_dict(self, api):
        edits = (
            lambda averages, values: torch._foreach_lerp_(averages, values, 0.25),
            lambda averages, values: [a.data.copy_(a / 2 + v) for a, v in zip(averages, values)],
        )
        for options in CONFIGS[api]:
            twins = Twins(api, tied_net, **options)
            averages = twins.copied()
            for edit in edits:
                twins.train()
                averages.infer()
                for average, model in zip(averages, twins):
                    states = (each.state_dict() for each in (average, model))
                    edit(*([v for k, v in state.items() if "turn" not in k] for state in states))
                averages.infer()
                averages.assert_same()

    @standalone
    def test_an_edit_that_cannot_reach_every_shard_raises(self):
        model = copy.deepcopy(Twins().model)
        self.assertNotIn(b"overrides", pickle.dumps(model.state_dict()))
        config = fsdp.FullStateDictConfig(rank0_only=True)
        with FSDP.state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, config):
            state = model.state_dict()
        if self.rank == 0:
            state["head.bias"].mul_(2)
            with self.assertRaisesRegex(RuntimeError, "editing 'head.bias' in place did not"):
                model(torch.ones(WIDTH, device=device()))

    @standalone
    @parametrize("api", apis())
    @parametrize("sharder", [shard, wrap_blocks, rootless], name_fn=lambda each: each.__name__)
    def test_a_function_that_holds_the_original_is_refused(self, api, sharder):
        twins = Twins(api, sharder=sharder, **DEFAULT[api])
        top, head, forward = twins.plain, twins.plain.head, twins.plain.forward
        for module, name, function in (
            (top, "forward", lambda x: forward(x)),
            (top, "forward", types.MethodType(lambda _, x: forward(x), top)),
            (top, "score", functools.partial(lambda x, layer=head: layer(x))),
            (top.decoder.mix, "project", lambda x: x @ twins.model.head.weight + head.bias),
        ):
            with mock.patch.object(module, name, function, create=True):
                with self.assertRaisesRegex(RuntimeError, f"attribute '.*{name}'.*MethodType"):
                    copy.deepcopy(twins.model)
        with top.register_forward_hook(lambda _module, _args, output: head(output)):
            with self.assertRaisesRegex(RuntimeError, "attribute '_forward_hooks'"):
                copy.deepcopy(twins.model)
        for model in (top, twins.twin):
            model.forward = types.MethodType(lambda self, x: Net.forward(self, x) * 2, model)
        copies = twins.copied()
        with torch.no_grad():
            for param in (param for model in copies for param in model.parameters()):
                param.mul_(0.5)
        copies.infer()
        twins.infer()

    @pytest.mark.slow
    @standalone
    @parametrize("api", apis())
    @parametrize("has_a_unit_on_top", [False, True])
    def test_the_work_is_linear_in_the_units(self, api, has_a_unit_on_top):
        def calls_to_copy(units):
            model = nn.Sequential(*(wrap(Leaf().to(device()), api) for _ in range(units)))
            model, calls = wrap(model, api) if has_a_unit_on_top else model, itertools.count()
            sys.setprofile(lambda _frame, event, _: event == "call" and next(calls))
            try:
                copy.deepcopy(model)
            finally:
                sys.setprofile(None)
            return next(calls)

        calls_to_copy(1)  # fills the caches
        self.assertLess(calls_to_copy(150), 10.5 * calls_to_copy(15))

    @control
    def test_what_stock_can_copy_is_copied_as_there(self):
        twins = Twins(use_orig_params=True)
        with FSDP.summon_full_params(twins.model):
            head = copy.deepcopy(twins.model.head)
        self.assertEqual(head.weight, twins.twin.head.weight)
        self.assertEqual(vars(copy.deepcopy(twins.twin)).keys(), vars(twins.twin).keys())
        twins.model.state_dict()["head.bias"].zero_()
        twins.train()


@instantiate_parametrized_tests
class TestFourRanks(RankTest):
    @property
    def world_size(self):
        return 4

    @parametrize("api", apis())
    def test_hybrid_sharding(self, api):
        twins = Twins(api, sharder=shard, **hybrid_sharding(api))
        copies = twins.copied()
        copies.train()
        with torch_overrides.summon_full_params(copies.model), torch.no_grad():
            for model in copies if self.rank == 3 else (copies.twin,):
                model.head.weight.mul_(2)
        copies.train()

    @needs("fsdp2")
    def test_tensor_parallelism(self):
        from torch.distributed.tensor import parallel

        torch.manual_seed(0)
        mesh = init_device_mesh(device().type, (2, 2), mesh_dim_names=("dp", "tp"))
        twin, other = (
            nn.Sequential(nn.Linear(WIDTH, 8), nn.Linear(8, 4)).to(device()) for _ in range(2)
        )
        plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        model = parallel.parallelize_module(copy.deepcopy(twin), mesh["tp"], plan)
        groups = len(dist.distributed_c10d._world.pg_map)
        model, x = copy.deepcopy(wrap(model, 2, mesh=mesh["dp"])), torch.ones(2, WIDTH).to(device())
        self.assertEqual(len(dist.distributed_c10d._world.pg_map), groups)
        for each in (model, twin):
            each(x).sum().backward()
            torch.optim.SGD(each.parameters(), lr=0.1).step()
        self.assertEqual(model(x), twin(x))
        model.load_state_dict(other.state_dict())
        self.assertEqual(model(x), other(x))
        with torch_overrides.summon_full_params(model):
            self.assertEqual(model.state_dict(), other.state_dict())
            model.load_state_dict(twin.state_dict())
        self.assertEqual(model(x), twin(x))


class TestOwnMethod(RankTest):
    @control
    def test_an_fsdp1_wrapper_finds_it(self):
        class Shared(Net):
            def __deepcopy__(self, memo):
                return self

        twins = Twins(1, lambda: Net())
        twins.plain.__class__ = Shared
        self.assertIs(copy.deepcopy(twins.model), twins.plain)


if __name__ == "__main__":
    run_tests()
