"""A part's state dict is whole, or says that it is not."""

import itertools
import pickle

import torch
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullStateDictConfig, ShardingStrategy, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.testing._internal.common_utils import run_tests

from harness.case import RankTest, control, device, fault, standalone
from harness.models import FSDP1_CONFIGS, Net, low_precision, part_of
from harness.recording import collectives_of
from harness.twins import Twins, assert_same_state


class TestPartThatHoldsAUnit(RankTest):
    def test_save_and_load(self):
        kinds = (StateDictType.FULL_STATE_DICT, StateDictType.SHARDED_STATE_DICT)
        for config, kind, name in itertools.product(FSDP1_CONFIGS, kinds, ("branch", "")):
            twins = Twins(**config)
            part, saved = part_of(twins.plain, name), Twins().twin
            with FSDP.state_dict_type(twins.model, kind), self.our_warnings() as warned:
                state = part.state_dict()
                twins.train()
                assert_same_state(state, part_of(saved, name).state_dict())
                part.load_state_dict(state)
            part_of(twins.twin, name).load_state_dict(part_of(saved, name).state_dict())
            twins.assert_same()
            self.assertEqual(warned, [])

    def test_dcp_sets_the_type_on_the_part_alone(self):
        for options in ({}, {"device_mesh": init_device_mesh(device().type, (self.world_size,))}):
            twins = Twins(**options)
            state = dcp.get_model_state_dict(twins.model.branch)
            self.assertEqual(len({type(value) for value in state.values()}), 1)
            assert_same_state(state, twins.twin.branch.state_dict())
            twins.train()
            dcp.set_model_state_dict(twins.model.branch, state)
            twins.twin.branch.load_state_dict(Twins().twin.branch.state_dict())
            twins.train()

    def test_rank0_only(self):
        twins = Twins(use_orig_params=True)
        with FSDP.state_dict_type(
            twins.model, StateDictType.FULL_STATE_DICT, FullStateDictConfig(rank0_only=True)
        ):
            state = twins.plain.state_dict()
        assert_same_state(state, twins.twin.state_dict() if self.rank == 0 else {})

    def test_mixed_precision_saves_the_original_dtypes(self):
        def with_buffer():
            net = Net()
            net.branch.register_buffer("offset", torch.ones(2))
            return net

        twins = Twins(net=with_buffer, **low_precision(1, torch.bfloat16))
        twins.model.check_is_root()
        twins.assert_same_state("branch")

    def test_prefix_and_destination(self):
        twins = Twins()
        assert_same_state(*(each.branch.state_dict(destination={}, prefix="a.") for each in twins))

    def test_a_failed_load_leaves_the_model_usable(self):
        for name in ("branch", ""):
            twins = Twins()
            part = part_of(twins.model, name)
            with FSDP.state_dict_type(twins.model, StateDictType.SHARDED_STATE_DICT):
                state = part.state_dict()
                leaf_key = next(key for key in state if key.endswith(("0.weight", "leaf.weight")))
                with self.assertRaises((AssertionError, AttributeError)):
                    part.load_state_dict({**state, leaf_key: torch.ones(5, 5)})
            with self.assertRaisesRegex(RuntimeError, "size mismatch"):
                part.load_state_dict({**part.state_dict(), leaf_key: torch.ones(1)})
            twins.train()

    @fault("sequences mismatch: 1 != 2")
    def test_a_hook_renames_a_key(self):
        twins = Twins(use_orig_params=True)
        for model in twins:
            model.branch._register_state_dict_hook(
                lambda _, state, *__: state.update(moved=state.pop("1.weight"))
            )
        state = twins.model.branch.state_dict()
        self.assertEqual(state["moved"].shape, (5, 5))
        self.assertGreater(state["moved"].untyped_storage().size(), 0)
        self.assertEqual(state["moved"], twins.twin.branch[1].weight)

    def test_dcp_loads_a_full_state_dict(self):
        twins, options = Twins(), dcp.StateDictOptions(full_state_dict=True)
        twins.twin.head.bias.data.add_(1)
        dcp.set_model_state_dict(twins.plain, twins.twin.state_dict(), options=options)
        twins.train()

    @fault("Only tensors with 2 dim")
    def test_apply_reaches_every_weight(self):
        twins = Twins(use_orig_params=True)
        for model in twins:
            model.branch.apply(
                lambda module: (
                    isinstance(module, torch.nn.Linear) and torch.nn.init.eye_(module.weight)
                )
            )
        twins.train()

    def test_assign_is_refused(self):
        twins = Twins()
        with self.assertRaisesRegex(
            ValueError, "assign=True cannot replace '1.weight' of Sequential"
        ):
            twins.model.branch.load_state_dict(twins.twin.branch.state_dict(), assign=True)
        twins.train()


class TestPartThatHoldsNoUnit(RankTest):
    @standalone
    def test_warns_once_and_stays_local(self):
        for orig in (False, True):
            twins = Twins(use_orig_params=orig)
            if self.rank == 0:
                with self.our_warnings() as warned:
                    for _ in range(2):
                        self.assertEqual(collectives_of(twins.model.head.state_dict), [])
                self.assertExpectedInline(
                    "\n".join(warned),
                    """The state dict of this Linear does not hold the values of head.weight, head.bias: an enclosing FSDP unit has sharded them. On every rank, call torch_overrides.get_part_state_dict(model, 'head') or set_part_state_dict(model, 'head', state) instead.""",  # noqa: E501
                )
            twins.train()

    @fault(r"(?s)len\(warned\).*Expected 1 but got 0")
    def test_loading_warns_too(self):
        twins = Twins()
        with self.our_warnings() as warned:
            twins.model.head.load_state_dict(twins.twin.head.state_dict(), strict=False)
        self.assertEqual(len(warned), 1)

    @fault(r"(?s)len\(warned\).*Expected 1 but got 0")
    def test_a_summoned_unit_does_not_make_the_call_collective(self):
        twins = Twins()
        with FSDP.summon_full_params(twins.model.branch[0]), self.our_warnings() as warned:
            self.assertEqual(collectives_of(twins.model.branch.state_dict), [])
        self.assertEqual(len(warned), 1)

    def test_unsharded_owner_gives_the_values(self):
        twins = Twins(sharding_strategy=ShardingStrategy.NO_SHARD)
        with self.our_warnings() as warned:
            self.assertEqual(collectives_of(lambda: twins.assert_same_state("head")), [])
        self.assertEqual(warned, [])

    @control
    def test_no_warning_where_the_values_are_right(self):
        twins = Twins(use_orig_params=True)
        with self.our_warnings() as warned:
            twins.assert_same_state()
            twins.model.load_state_dict(twins.twin.state_dict())
            with FSDP.summon_full_params(twins.model):
                twins.assert_same_state("head")
            with FSDP.state_dict_type(twins.model, StateDictType.LOCAL_STATE_DICT):
                twins.model.state_dict()
        self.assertEqual(warned, [])

    @control
    def test_pickles_do_not_mention_the_package(self):
        twins = Twins(use_orig_params=True)
        self.assertNotIn(b"overrides", pickle.dumps(twins.model.state_dict()))
        self.assertNotIn(b"overrides", pickle.dumps(twins.model.head))


if __name__ == "__main__":
    run_tests()
