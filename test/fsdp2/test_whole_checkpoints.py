"""load_state_dict takes an ordinary checkpoint."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.common_utils import run_tests

from harness.case import RankTest, device, fault, standalone
from harness.models import CONFIGS, PARTS, WIDTH, Net, part_of, shard, tied_net
from harness.recording import collectives_of, meetings_of
from harness.twins import Twins, assert_same_state

pytestmark = pytest.mark.needs("fsdp2")


def changed(module):
    return {key: value.cpu() * 0.5 + 0.1 for key, value in module.state_dict().items()}


def sharded_on_meta(net, api):
    net.to("meta")
    net.branch[1].weight = net.head.weight  # moving has untied them
    return shard(net, api)


class TestWholeCheckpoints(RankTest):
    def test_the_model_or_any_part(self):
        for options in CONFIGS[2]:
            twins = Twins(2, tied_net, **options)
            for name in ("", *PARTS, "head", "branch"):
                model, twin = (part_of(each, name) for each in twins)
                state = changed(twin)
                twin.load_state_dict(state)
                self.assertEqual(collectives_of(lambda: model.load_state_dict(state)), [])
                self.assertEqual({type(each) for each in state.values()}, {torch.Tensor})
                twins.train(steps=1)
                twins.infer()

    @fault("_local_tensor|mixed torch")
    def test_assigning_fills_a_model_on_meta_and_keeps_its_ties(self):
        for dtype in (torch.float32, torch.float64):
            twins = Twins(2, tied_net, sharded_on_meta)
            twins.model.load_state_dict(twins.twin.to(dtype).state_dict(), assign=True)
            twins.train()
            state = {key: value.to(device()) for key, value in changed(twins.twin).items()}
            twins.twin.load_state_dict(state)
            twins.model.load_state_dict(state, assign=True)
            twins.train()

    def test_wrong_keys_and_shapes_give_torchs_errors(self):
        twins = Twins(2)
        state = twins.twin.state_dict()
        twins.model.load_state_dict(state)
        for wrong, words in (
            ({**state, "more": torch.ones(1)}, 'Unexpected key.* "more"'),
            ({**state, "head.bias": torch.ones(WIDTH + 1)}, "size mismatch for head.bias"),
            ({"head.bias": state["head.bias"]}, "Missing key"),
        ):
            with self.assertRaisesRegex(RuntimeError, words):
                twins.model.load_state_dict(wrong)
        twins.train()

    @standalone
    def test_a_load_on_one_rank_is_refused_at_the_next_forward(self):
        twins = Twins(2)
        state = changed(twins.twin)
        twins.twin.load_state_dict(state)
        if self.rank == 0:
            twins.model.load_state_dict(state)
            os.environ["TORCH_OVERRIDES_TIMEOUT"] = "0.2"
            with self.assertRaisesRegex(
                RuntimeError, "a forward of Net .* load_state_dict on every"
            ):
                twins.model(twins.batches()[0])
            del os.environ["TORCH_OVERRIDES_TIMEOUT"]
        else:
            twins.batches()
        dist.barrier()
        if self.rank == 1:
            twins.model.load_state_dict(state)
        twins.train()
        self.assertEqual(meetings_of(twins.train), 0)

    def test_the_users_hook_sees_whole_tensors(self):
        def transpose(state, prefix, *_):
            state[f"{prefix}weight"] = state.pop(f"{prefix}kernel").numpy().T.copy()
            state[f"{prefix}weight"] = torch.from_numpy(state[f"{prefix}weight"])

        twins, state = Twins(2), changed(Net().head)
        for model in twins:
            model.head._register_load_state_dict_pre_hook(transpose)
            model.head.load_state_dict({"kernel": state["weight"], "bias": state["bias"]})
        assert_same_state(*(each.state_dict() for each in twins))


if __name__ == "__main__":
    run_tests()
