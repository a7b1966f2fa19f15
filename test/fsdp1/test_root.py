"""Touching a part first never makes it the root."""

import copy
import gc
import itertools
import weakref

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, StateDictType
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    subtest,
)

from harness.case import RankTest, common_fsdp, control, device, fault, needs
from harness.models import (
    FSDP1_CONFIGS,
    PARTS,
    Block,
    Leaf,
    Net,
    low_precision,
    part_of,
    shard,
    tied_net,
    wide_net,
    wrap,
    wrap_blocks,
)
from harness.recording import collectives_of
from harness.twins import Twins, assert_same_state, through

IS_ROOT = "a nested unit is a root"


def save(twins, name):
    twins.assert_same_state(name)


def save_sharded(twins, name):
    with FSDP.state_dict_type(twins.model, StateDictType.SHARDED_STATE_DICT):
        twins.assert_same_state(name)


def _copy_shards(state):
    for value in state.values():
        for piece in value.local_shards() if hasattr(value, "local_shards") else ():
            piece.tensor = piece.tensor.clone()
    state.update({key: each.clone() for key, each in state.items() if type(each) is torch.Tensor})


def _spoil(part):
    """Change the part's shards, so that only a load that works brings the twin's values back."""
    for unit in FSDP.fsdp_modules(part):
        unit._handle.flat_param.data.add_(1)


def round_trip_local(twins, name):
    part = part_of(twins.model, name)
    with FSDP.state_dict_type(twins.model, StateDictType.LOCAL_STATE_DICT):
        state = copy.copy(part.state_dict())
        if not twins.model._use_orig_params:  # torch cannot load a local state dict otherwise
            _copy_shards(state)
            _spoil(part)
            part.load_state_dict(state)
    twins.assert_same()


def load(twins, name):
    halved = {key: value / 2 for key, value in part_of(twins.twin, name).state_dict().items()}
    for model in twins:
        part_of(model, name).load_state_dict(copy.deepcopy(halved))


def round_trip_dcp(twins, name):
    part = part_of(twins.model, name)
    state = dcp.get_model_state_dict(part)
    assert_same_state(state, part_of(twins.twin, name).state_dict())
    _copy_shards(state)
    _spoil(part)
    dcp.set_model_state_dict(part, state)
    twins.assert_same()


def optimizer_state(twins, name):
    part = part_of(twins.model, name)
    optimizer = torch.optim.SGD(part.parameters(), lr=0.1)
    state = FSDP.optim_state_dict(part, optimizer)
    assert (
        set(state["param_groups"][0]["params"])
        == dict(part_of(twins.twin, name).named_parameters()).keys()
    )
    state["param_groups"][0]["lr"] = 0.5
    optimizer.load_state_dict(FSDP.optim_state_dict_to_load(part, optimizer, state))
    assert optimizer.param_groups[0]["lr"] == 0.5


@torch.no_grad()
def summon(twins, name):
    with FSDP.summon_full_params(part_of(twins.model, name)):
        for model in twins:
            for param in part_of(model, name).parameters():
                param.add_(0.1)


def apply(twins, name):
    def fill(module):
        if isinstance(module, Leaf):
            nn.init.eye_(module.weight)

    for model in twins:
        part_of(model, name).apply(fill)


def ask_for_roots(twins, name):
    part = part_of(twins.model, name)
    FSDP.fsdp_modules(part, root_only=True)
    is_root = [unit.check_is_root() for unit in FSDP.fsdp_modules(part)]
    assert not any(is_root), "a nested unit is a root"


TOUCHES = [
    save,
    save_sharded,
    round_trip_local,
    load,
    round_trip_dcp,
    optimizer_state,
    summon,
    apply,
    ask_for_roots,
]


def nested_units(model):
    return FSDP.fsdp_modules(model)[1:]


@instantiate_parametrized_tests
class TestTouchingAPartFirst(RankTest):
    def check(self, twins, touch, name):
        touch(twins, name)
        self.assertFalse(any(unit._is_root for unit in nested_units(twins.model)), IS_ROOT)
        twins.train()
        self.assertTrue(twins.model.check_is_root())

    @parametrize(
        "touch",
        # Stock apply() already undoes the initialisation that it causes.
        [subtest(touch, touch.__name__, [control] if touch is apply else []) for touch in TOUCHES],
    )
    def test_any_touch(self, touch):
        # Each touch meets every configuration and part; between them, the touches meet every pair.
        for at, config in enumerate(FSDP1_CONFIGS, start=TOUCHES.index(touch)):
            name = PARTS[at % len(PARTS)]
            self.check(Twins(by_hand=config["use_orig_params"], **config), touch, name)

    def test_dtensor_state_dict(self):
        mesh = init_device_mesh(device().type, (self.world_size,))
        for name in PARTS:
            self.check(Twins(device_mesh=mesh), save_sharded, name)

    def test_mixed_precision(self):
        for touch, orig in itertools.product((summon, load, apply), (False, True)):
            twins = Twins(net=wide_net(1), use_orig_params=orig, **low_precision(1, torch.float32))
            self.check(twins, touch, "encoder")

    def test_activation_checkpointing_added_after_wrapping(self):
        for wrapped in (Block, FSDP):
            twins = Twins()
            apply_activation_checkpointing(
                twins.model.encoder, check_fn=lambda m: isinstance(m, wrapped)
            )
            self.check(twins, save, "encoder")

    def test_tied_weights(self):
        for orig in (False, True):
            self.check(Twins(net=tied_net, use_orig_params=orig), load, "encoder")

    def test_meta_device_init(self):
        def materialise(module):
            module.to_empty(device=device(), recurse=False)
            for tensor in (*module.parameters(False), *module.buffers(False)):
                nn.init.zeros_(tensor)

        twins = Twins(sharder=lambda net, _: shard(net.to("meta"), param_init_fn=materialise))
        for name in ("encoder", ""):
            part_of(twins.model, name).load_state_dict(part_of(twins.twin, name).state_dict())
        twins.train()

    def test_ignored_modules(self):
        def frozen_mix():
            net = Net()
            net.decoder.mix.requires_grad_(False)
            return net

        twins = Twins(
            net=frozen_mix, sharder=lambda net, _: shard(net, ignored_modules=[net.decoder.mix])
        )
        self.check(twins, save, "decoder")

    def test_conversion_after_saving_a_part(self):
        for orig in (False, True):
            twins = Twins(use_orig_params=orig, tolerance=1e-12)
            save(twins, "encoder")
            self.assertIsNone(twins.model.decoder._is_root, "a sibling was initialised")
            for model in twins:
                model.double()
            twins.train()

    def test_root_initialises_while_a_child_is_summoned(self):
        for config in FSDP1_CONFIGS:
            twins = Twins(**config)
            with torch.no_grad(), FSDP.summon_full_params(twins.model.decoder):
                self.assertTrue(twins.model.check_is_root())
                for model in twins:
                    model.decoder.mix.bias.add_(1)
            twins.train()

    def test_first_touch_in_inference_mode(self):
        twins = Twins()
        with torch.inference_mode():
            save(twins, "encoder")
        twins.train()

    def test_children_summoned_before_parents(self):
        twins = Twins()
        for unit in reversed(FSDP.fsdp_modules(twins.model)):
            with FSDP.summon_full_params(unit, recurse=False):
                pass
        twins.train()

    @control
    def test_is_root_written_by_hand(self):
        twins = Twins()
        save(twins, "encoder")
        for unit in twins.model.encoder:
            unit._is_root = True
            unit.state_dict()
            unit._is_root = False
        twins.train()

    @fault(r"Expected 8 but got 16")
    def test_handles_are_listed_once_after_apply(self):
        twins = Twins(forward_prefetch=True)
        apply(twins, "")
        twins.train()
        self.assertEqual(len(twins.model._all_handles), len(FSDP.fsdp_modules(twins.model)))

    def test_saving_on_one_rank_of_an_unsharded_part(self):
        twins = Twins(sharding_strategy=ShardingStrategy.NO_SHARD)
        if self.rank == 0:
            self.assertEqual(collectives_of(twins.model.encoder.state_dict), [])
        twins.train()

    @needs("parity_on_cpu")
    @parametrize(
        "model_name",
        ["NestedWrappedModule", "AlwaysWrapNestedWrappedModule", "TransformerWithSharedParams"],
    )
    def test_upstream_parity(self, model_name):
        base = getattr(common_fsdp, model_name)

        class PartSavedFirst(base):
            @staticmethod
            def init(*args, **kwargs):
                model = base.init(*args, **kwargs)
                for unit in FSDP.fsdp_modules(model)[-1:]:
                    unit.state_dict()
                return model

        self._test_fsdp_parity(
            PartSavedFirst,
            common_fsdp.FSDPInitMode.RECURSIVE,
            common_fsdp.DEVICEInitMode.DEVICE_BEFORE,
            ref_init_fn=nn.parallel.DistributedDataParallel,  # some releases' default needs a GPU
            device_id=device(),
        )


class TestChangingTheTree(RankTest):
    def test_trained_model_wrapped_again(self):
        for config in FSDP1_CONFIGS:
            twins = Twins(forward_prefetch=True, **config)
            twins.train()
            inner = twins.model
            twins.extend(nn.Sequential, Leaf())
            twins.model = wrap(twins.model, forward_prefetch=True, **config)
            self.assertFalse(inner.check_is_root(), IS_ROOT)
            twins.train()

    @fault("False is not true")
    def test_child_cut_out_of_its_tree(self):
        twins = Twins()
        twins.train()
        root, twins.model, twins.twin = twins.model, twins.model.decoder, twins.twin.decoder
        root.module.decoder = nn.Identity()
        self.assertTrue(twins.model.check_is_root())
        twins.train()

    @fault("on inner FSDP instances is not supported")
    def test_child_outlives_its_root(self):
        twins = Twins()
        twins.train()
        root = weakref.ref(twins.model)
        twins.model, twins.twin = twins.model.decoder, twins.twin.decoder
        gc.collect()
        with twins.model.no_sync():  # until such a call, the modules inside keep their root alive
            twins.backward()
        self.assertIsNone(root())
        self.assertTrue(twins.model.check_is_root())
        twins.train()

    def test_two_roots_share_a_child(self):
        twins = Twins(sharder=wrap_blocks)
        roots = [wrap(nn.Sequential(twins.model.decoder, block)) for block in twins.model.encoder]
        save(twins, "decoder")
        for index in (0, 1, 0, 1):
            twins.train(
                lambda model, x: (
                    roots[index](x)
                    if model is twins.model
                    else model.encoder[index](model.decoder(x))
                )
            )

    def test_unit_attached_after_wrapping(self):
        twins = Twins(sharder=lambda net, _: net)
        decoder, twins.plain.decoder = twins.plain.decoder, nn.Identity()
        twins.model = shard(twins.plain)
        twins.plain.decoder = wrap(decoder)
        ask_for_roots(twins, "decoder")
        twins.train()
        self.assertIn(twins.plain.decoder._handle, twins.model._all_handles)

    @fault("tensors with different dtypes")
    def test_conversion_after_the_root_has_run(self):
        for orig in (False, True):
            twins = Twins(use_orig_params=orig)
            twins.train()
            for model in twins:
                model.double()
            twins.train()

    @fault("ValueError not raised")
    def test_initialisation_that_raises_is_repeated(self):
        twins = Twins()
        twins.model.decoder.limit_all_gathers = False
        for _ in range(2):
            with self.assertRaisesRegex(ValueError, "homogeneous value for limit_all_gathers"):
                twins.infer()
        twins.model.decoder.limit_all_gathers = True
        twins.train()


@control
class TestWhatWorksOnStock(RankTest):
    def test_only_a_part_is_ever_trained(self):
        for config, name in itertools.product(FSDP1_CONFIGS, PARTS):
            Twins(**config).train(through(name))

    def test_a_part_gathers_its_own_weights_once_a_step(self):
        twins = Twins()
        log = collectives_of(lambda: twins.backward(through("decoder.leaf")))
        self.assertEqual([kind for kind, _ in log], ["allgather", "reduce_scatter"])

    def test_a_part_makes_the_root_only_calls(self):
        twins = Twins()
        part, calls = twins.model.decoder, []

        def average(_, gradient, output):
            calls.append(None)
            dist.reduce_scatter_tensor(output, gradient / self.world_size)

        part.register_comm_hook(None, average)
        with part.no_sync():
            twins.backward(through("decoder"))
        self.assertEqual(calls, [])
        twins.backward(through("decoder"))
        self.assertEqual(len(calls), 2)
        self.assertEqual(
            part.clip_grad_norm_(0.01), nn.utils.clip_grad_norm_(twins.twin.parameters(), 0.01)
        )
        twins.assert_same()

    def test_root_only_calls_are_refused_once_the_root_has_run(self):
        twins = Twins()
        twins.train()
        part = twins.model.decoder
        self.assertExpectedRaisesInline(
            RuntimeError,
            lambda: part.clip_grad_norm_(1),
            """`clip_grad_norm_()` should only be called on the root FSDP instance""",
        )
        with (
            self.assertRaisesRegex(RuntimeError, "on inner FSDP instances is not supported"),
            part.no_sync(),
        ):
            pass
        with self.assertRaisesRegex(AssertionError, "root instance"):
            part.register_comm_hook(None, print)

    def test_check_is_root_top_down(self):
        model = Twins().model
        self.assertEqual(
            [unit.check_is_root() for unit in FSDP.fsdp_modules(model)], [True] + [False] * 7
        )
        with self.assertRaisesRegex(AssertionError, "root instance"):
            model.decoder.register_comm_hook(None, print)

    def test_siblings_under_a_plain_module_are_roots(self):
        model = nn.Sequential(wrap(Leaf()), wrap(Leaf()))
        with FSDP.summon_full_params(model):
            pass
        self.assertEqual([unit._is_root for unit in model], [True, True])

    def test_conversion_after_wrapping(self):
        twins = Twins(tolerance=1e-12)
        self.assertFalse(hasattr(twins.model._handle.flat_param, "_local_shard"))
        for model in twins:
            model.double()
        twins.train()

    def test_calling_lazy_init_directly(self):
        from torch.distributed.fsdp._runtime_utils import _lazy_init

        model = Twins().model
        _lazy_init(model, model)
        stream = model._unshard_stream
        _lazy_init(model, model)
        self.assertIs(model._is_root, True)
        self.assertIs(model._unshard_stream, stream)
        self.assertEqual(len(model._all_handles), 8)
        for handle in model._all_handles:
            self.assertEqual(
                handle.flat_param._local_shard.data_ptr(), handle.flat_param.data_ptr()
            )

    def test_device_and_training_state_errors(self):
        model = Twins().model
        model.decoder.leaf._handle.flat_param.data = torch.empty(0, device=device())
        model.compute_device = torch.device("meta")
        with self.assertRaisesRegex(RuntimeError, "unexpectedly has parameters on"):
            model.check_is_root()
        model = Twins().model
        model.training_state = type(model.training_state).FORWARD_BACKWARD
        with self.assertRaisesRegex(ValueError, "expected to be in states"):
            model.check_is_root()


if __name__ == "__main__":
    run_tests()
