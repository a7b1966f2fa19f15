"""The manual's code runs and its tables are current. See also test_recipes and test_remedies."""

import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

import torch_overrides
from harness.case import RankTest, apis, control, device, fault, needs, standalone
from harness.docs import PAGES, python_blocks, run_page
from harness.models import WIDTH, Net, low_precision, wrap
from harness.processes import ROOT
from harness.twins import Twins, through


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return self.head(x)


class Skipping(Net):
    def forward(self, x, skip=None):
        for name in ("encoder", "decoder", "branch", "head"):
            x = x if name == skip else getattr(self, name)(x)
        return x


@instantiate_parametrized_tests
class TestListedAsFixed(RankTest):
    """The rows of docs/errors.md that no feature's own tests cover."""

    @fault("mat2 must be a matrix|is a view and its base")
    @parametrize("use_orig_params", [False, True])
    def test_a_module_list_as_an_fsdp1_unit(self, use_orig_params):
        def with_the_list_as_a_unit(stack, api, **options):
            stack.layers = wrap(stack.layers, api, **options)
            return wrap(stack, api, **options)

        twins = Twins(1, Stack, with_the_list_as_a_unit, use_orig_params=use_orig_params)
        twins.train()
        twins.infer()

    def accumulate(self, twins, *skips):
        for is_last, skip in zip((False, True), skips):
            twins.model.set_requires_gradient_sync(is_last)
            twins.backward(lambda model, x, skip=skip: model(x, skip))
        twins.assert_same()
        twins.step()
        twins.train()

    @standalone
    @needs("fsdp2")
    def test_accumulating_while_the_last_batch_skips_a_unit(self):
        """Stock torch 2.6 fails this, and 2.13 does not."""
        self.accumulate(Twins(2, Skipping), None, "decoder")

    @standalone
    @needs("fsdp2")
    def test_accumulating_in_low_precision_while_the_first_batch_skips_a_layer(self):
        """Stock torch 2.13 fails this, and 2.16 does not."""

        def wide():
            net = Skipping().double()
            for module in net.modules():
                module.turn = None  # FSDP2 casts no buffers
            return net

        self.accumulate(Twins(2, wide, **low_precision(2, torch.float32)), "head", None)


@instantiate_parametrized_tests
class TestDocsCode(RankTest):
    @standalone
    def test_api(self):
        torch.manual_seed(self.rank)
        names = run_page("docs/api.md", device=device())
        mine = torch.cat([names["plain"].head.weight.detach().flatten(), names["norm"].view(1)])
        first = mine.clone()
        dist.broadcast(first, 0)
        self.assertEqual(mine, first)

    @parametrize("api", apis())
    def test_the_ema_recipe(self, api):
        twins = Twins(api)
        batches = torch.stack([twins.batches() for _ in range(3)])
        teachers = [
            run_page("docs/recipes.md", "An EMA teacher", student=each, batches=inputs)["teacher"]
            for each, inputs in zip(twins, (batches[:, self.rank], batches))
        ]
        twins.assert_same()
        self.assertEqual(*(each(batches[0]) for each in teachers))

    @parametrize("api", apis())
    def test_the_reference_model_recipe(self, api):
        def penalty(model, x):
            return run_page("docs/recipes.md", "A reference model", policy=model, x=x)["penalty"]

        Twins(api).train(penalty)

    @fault("`_is_root` should not have been set")
    def test_the_readmes_program(self):
        names = run_page("README.md", "The error", device=device())
        self.assertEqual(names["saved"]["weight"].shape, (8, 8))
        self.assertTrue(names["model"].check_is_root())

    @control
    @needs("root_fault")
    def test_the_readmes_program_fails_as_it_says(self):
        torch_overrides.revert()
        error = re.search("^AssertionError: (.*)", (ROOT / "README.md").read_text(), re.MULTILINE)
        with self.assertRaisesRegex(AssertionError, error[1]):
            run_page("README.md", "The error", device=device())

    @control
    def test_the_readmes_remedy(self):
        torch_overrides.revert()
        twins = Twins()
        run_page("README.md", "Without installing anything", model=twins.model)
        twins.assert_same_state("encoder")
        twins.train()

    @control
    def test_the_readmes_remedy_leaves_training_through_a_part_wrong(self):
        torch_overrides.revert()
        twins = Twins()
        run_page("README.md", "Without installing anything", model=twins.model)
        with self.assertRaisesRegex(AssertionError, "differs from the twin's|was not reduced"):
            twins.train(through("decoder"))


@pytest.mark.standalone
def test_no_other_page_has_code():
    with_code = {page.name for page in PAGES if python_blocks(page.read_text())}
    assert with_code == {
        "README.md",
        "api.md",
        "errors.md",
        "recipes.md",
        "ISSUE.md",
        "PULL_REQUEST.md",
    }


@pytest.mark.standalone
def test_every_public_name_is_documented():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in torch_overrides.__all__ if f"`{name}" not in text] == []


@pytest.mark.standalone
def test_our_messages_are_quoted_as_they_are():
    table = (ROOT / "docs/errors.md").read_text().split("## Raised by")[1].split("\n## ")[0]
    source = "".join(path.read_text() for path in (ROOT / "torch_overrides").rglob("*.py"))
    quoted = re.findall(r'^\| "(.*?)"', table, re.MULTILINE)
    assert quoted and [words for words in quoted if words not in source] == []


@pytest.mark.standalone
def test_links_lead_somewhere():
    for page in PAGES:
        # In code, `layers[0](x)` is no link.
        prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", prose):
            headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text(), re.MULTILINE)
            assert not anchor or anchor in [each.lower().replace(" ", "-") for each in headings]


if __name__ == "__main__":
    run_tests()
