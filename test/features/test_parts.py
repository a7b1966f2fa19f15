"""get_part_state_dict and set_part_state_dict."""

import itertools

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.fsdp import FullStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

from harness.case import RankTest, apis, control, fault
from harness.models import CONFIGS, Block, part_of, tied_net
from harness.recording import collectives_of
from harness.stock import FAULTS
from harness.twins import Twins, assert_same_state
from torch_overrides import get_part_state_dict, set_part_state_dict

NAMES = ("head", "branch", "encoder.1", "decoder.mix", "")


@instantiate_parametrized_tests
class TestNamedParts(RankTest):
    @pytest.mark.slow
    @parametrize("api", apis())
    def test_get_then_set_full_tensors(self, api):
        for config, name in itertools.product(CONFIGS[api], NAMES):
            twins = Twins(api, **config)
            apply_activation_checkpointing(
                twins.model, check_fn=lambda m: api == 1 and isinstance(m, Block)
            )
            wanted = part_of(twins.twin, name).state_dict()
            assert_same_state(get_part_state_dict(twins.model, name), wanted)
            for value in wanted.values():
                value.mul_(0.5)
            set_part_state_dict(twins.model, name, wanted)
            twins.assert_same()
            twins.train(steps=1)

    @parametrize("api", apis(fsdp2=[control]))
    def test_sharded_round_trip(self, api):
        kinds = (
            (StateDictType.SHARDED_STATE_DICT, StateDictType.LOCAL_STATE_DICT)
            if api == 1
            else (None,)
        )
        for kind, name in itertools.product(kinds, ("head", "branch")):
            source, twins = Twins(api), Twins(api)
            source.train()
            for model in (source.model, twins.model) if kind else ():
                FSDP.set_state_dict_type(model, kind)
            state = get_part_state_dict(source.model, name)
            self.assertFalse(any(type(value) is torch.Tensor for value in state.values()))
            set_part_state_dict(twins.model, name, state)
            part_of(twins.twin, name).load_state_dict(part_of(source.twin, name).state_dict())
            twins.train(steps=1)

    def test_rank0_only(self):
        twins = Twins()
        FSDP.set_state_dict_type(
            twins.model, StateDictType.FULL_STATE_DICT, FullStateDictConfig(rank0_only=True)
        )
        wanted = twins.twin.head.state_dict()
        for value in wanted.values():
            value.add_(1)
        set_part_state_dict(twins.model, "head", wanted)
        assert_same_state(
            get_part_state_dict(twins.model, "head"), wanted if self.rank == 0 else {}
        )

    def test_tied_weights(self):
        for orig in (False, True):
            twins = Twins(net=tied_net, use_orig_params=orig)
            twins.twin.branch[1].weight.data.add_(1)
            set_part_state_dict(twins.model, "branch.1", twins.twin.branch[1].state_dict())
            assert_same_state(
                get_part_state_dict(twins.model, "head"), twins.twin.head.state_dict()
            )

    @fault(r"(?s)allgather.*Expected 1 but got 0")
    def test_gathers_only_the_owner(self):
        twins = Twins()
        log = collectives_of(lambda: get_part_state_dict(twins.model, "decoder.mix"))
        self.assertEqual([kind for kind, _ in log].count("allgather"), 1)

    # On stock the mistaken rank raises alone, unless the other one meets a fault first.
    @fault(f"no attribute 'brunch'|{FAULTS.pattern}")
    @parametrize("api", apis())
    def test_a_mistake_on_one_rank_raises_on_all_and_changes_nothing(self, api):
        twins = Twins(api)
        good = {key: value + 1 for key, value in twins.twin.branch.state_dict().items()}
        mistakes = [
            ("brunch", good),
            ("branch", {key: value for key, value in good.items() if key != "1.bias"}),
            ("branch", {**good, "2.bias": torch.ones(5)}),
            ("branch", {**good, "1.bias": torch.ones(4)}),
            ("branch", {**good, "1.bias": None}),
        ]
        messages = []
        for mistake in mistakes:
            with self.assertRaises(ValueError) as raised:
                set_part_state_dict(twins.model, *(mistake if self.rank == 1 else ("branch", good)))
            messages.append(str(raised.exception).replace("FSDPNet", "Net"))
        self.assertExpectedInline(
            "\n".join(messages),
            """\
Net has no submodule 'brunch' (seen on rank 1)
Cannot load 'branch' of Net: missing keys ['1.bias']; every rank must pass the whole state dict (seen on rank 1)
Cannot load 'branch' of Net: unexpected keys ['2.bias'] (seen on rank 1)
Cannot load 'branch' of Net: '1.bias' has shape (4,), expected (5,) (seen on rank 1)
Cannot load 'branch' of Net: '1.bias' is not a tensor with data (seen on rank 1)""",  # noqa: E501
        )
        with self.assertRaisesRegex(ValueError, "no submodule 'head.weight'"):
            get_part_state_dict(twins.model, "head.weight")
        twins.train()


if __name__ == "__main__":
    run_tests()
