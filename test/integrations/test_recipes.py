"""The code of docs/recipes.md."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.common_utils import run_tests

from harness.case import RankTest, device
from harness.docs import run_page
from harness.libraries import fsdp_strategy, let_accelerate_use_fsdp, one_step_arguments, tiny
from harness.twins import assert_same_state

pytestmark = pytest.mark.libraries


class TestRecipes(RankTest):
    def run_recipe(self, section, **names):
        return run_page("docs/recipes.md", section, device=device(), folder=self.folder, **names)

    def pretrained(self):
        torch.manual_seed(0)
        twin = tiny("llama").to(device())
        twin.save_pretrained(self.folder / "pretrained")  # only rank 0 writes
        dist.barrier()
        return twin, twin.generate(torch.tensor([[3, 4, 5]], device=device()), max_new_tokens=4)

    def test_lightning(self):
        torch.manual_seed(self.rank)
        strategy = fsdp_strategy("lightning.fabric")
        with mock.patch("lightning.fabric.strategies.FSDPStrategy", lambda: strategy):
            names = self.run_recipe("Lightning")
        self.assertEqual(*names["fabric"].all_gather(names["layers"][2].weight))

    def test_accelerate(self):
        twin, sample = self.pretrained()
        let_accelerate_use_fsdp()
        names = self.run_recipe("accelerate")
        self.assertEqual(names["features"], twin.model(names["prompt"]).last_hidden_state)
        self.assertEqual(names["rollout"], sample)
        self.assertEqual(list(names["state"]), list(twin.state_dict()))
        self.assertTrue(hasattr(names["model"], "unshard"))

    def test_transformers(self):
        twin, sample = self.pretrained()
        rows = [{"input_ids": row, "labels": row} for row in torch.arange(3, 9).view(2, 3)]
        arguments = one_step_arguments(self.folder)
        self.run_recipe("transformers and PEFT", arguments=arguments, rows=rows)
        saved = torch.load(self.folder / "before.pt", map_location=device())
        self.assertEqual(saved["sample"], sample)
        assert_same_state(saved["layer"], twin.model.layers[0].state_dict())


if __name__ == "__main__":
    run_tests()
