"""Libraries that copy or save a whole model."""

import importlib.metadata
import os
import runpy

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

import torch_overrides
from harness.case import RankTest, apis, control, device, fault, needs, standalone
from harness.libraries import logits, shard_layers, tiny
from harness.models import tied_net, wrap
from harness.recording import collectives_of
from harness.twins import Twins, assert_same_state

pytestmark = pytest.mark.libraries


def one_unit(model, api):
    return wrap(model, api)


@instantiate_parametrized_tests
class TestCopies(RankTest):
    def assert_loads(self, twin, folder):
        dist.barrier()
        loaded = type(twin).from_pretrained(folder).to(device())
        assert_same_state(loaded.state_dict(), twin.state_dict())

    @fault("invalid python storage|size mismatch|ignore_mismatched_sizes|are not close")
    @parametrize("api", apis())
    def test_save_pretrained_on_every_rank(self, api):
        for kind, sharder in (("llama", one_unit), ("gpt2", shard_layers)):
            twins = Twins(api, lambda: tiny(kind), sharder)
            twins.train(logits)
            twins.infer(logits)
            twins.plain.save_pretrained(self.folder / kind, is_main_process=self.rank == 0)
            self.assertEqual(twins.plain.config.architectures, [type(twins.twin).__name__])
            self.assert_loads(twins.twin, self.folder / kind)
            twins.train(logits)

    @standalone
    @parametrize("api", apis())
    def test_save_pretrained_on_one_rank(self, api):
        twins = Twins(api, lambda: tiny("gpt2"), shard_layers)
        if self.rank == 0:
            os.environ["TORCH_OVERRIDES_TIMEOUT"] = "0.2"
            words = r"save_pretrained\(\) on rank 0 .* torch_overrides.summon_full_params"
            with self.assertRaisesRegex(RuntimeError, words):
                twins.plain.save_pretrained(self.folder)
            del os.environ["TORCH_OVERRIDES_TIMEOUT"]
        dist.barrier()
        with torch_overrides.summon_full_params(twins.model):
            if self.rank == 0:
                twins.model.save_pretrained(self.folder)
        self.assert_loads(twins.twin, self.folder)

    @control
    @parametrize("api", apis())
    def test_a_given_state_dict_goes_straight_through(self, api):
        twins = Twins(api, lambda: tiny("llama"), shard_layers)
        state = twins.twin.state_dict()
        if self.rank == 0:
            log = collectives_of(lambda: twins.plain.save_pretrained(self.folder, True, state))
            self.assertEqual(log, [])
        self.assert_loads(twins.twin, self.folder)

    @control
    @needs("fsdp2")
    def test_only_the_writer_is_given_a_state_dict(self):
        twins, is_main = Twins(2, lambda: tiny("llama"), shard_layers), self.rank == 0
        for _ in range(2):
            state = twins.twin.state_dict() if is_main else None
            twins.model.save_pretrained(self.folder, is_main_process=is_main, state_dict=state)
            self.assert_loads(twins.twin, self.folder)
            twins.train(logits)

    @control
    @needs("fsdp2")
    def test_a_hook_that_gathers_the_state_dict(self):
        def gather(_module, state, *_):
            state.update({key: value.full_tensor() for key, value in state.items()})

        twins = Twins(2, lambda: tiny("llama"), shard_layers)
        twins.model._register_state_dict_hook(gather)
        twins.model.save_pretrained(self.folder)
        self.assert_loads(twins.twin, self.folder)

    @control
    @needs("fsdp2")
    def test_one_rank_saves_an_adapter_that_is_not_sharded(self):
        import peft

        model = shard_layers(tiny("llama").to(device()).requires_grad_(False), 2)
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
        if self.rank == 0:
            model.save_pretrained(self.folder)
            self.assertTrue((self.folder / "adapter_model.safetensors").exists())
        dist.barrier()

    @control
    def test_every_rank_runs_the_hooks_where_only_the_layers_are_fsdp1_units(self):
        model, calls = tiny("llama").to(device()), []
        for at, layer in enumerate(model.model.layers):
            model.model.layers[at] = wrap(layer)
        model._register_state_dict_hook(lambda *_: calls.append(None))
        model.save_pretrained(self.folder / str(self.rank))
        self.assertEqual(len(calls), 1)
        self.assertTrue((self.folder / str(self.rank)).is_dir())

    @standalone
    @parametrize("api", apis())
    def test_merging_and_generating_with_peft_in_a_summon(self, api):
        twins = Twins(api, lambda: tiny("lora"), shard_layers)
        prompt = torch.tensor([[3, 4, 5]], device=device())
        with torch_overrides.summon_full_params(twins.model):
            for model in twins if self.rank == 0 else (twins.twin,):
                model.merge_adapter()
            if self.rank == 0:
                self.assertEqual(*(each.generate(prompt, max_new_tokens=3) for each in twins))
        twins.assert_same()

    @parametrize("api", apis())
    def test_a_peft_model_around_a_sharded_one_is_copied_whole(self, api):
        def inside(model, api):
            model.base_model.model = shard_layers(model.base_model.model, api)
            return model

        copies = Twins(api, lambda: tiny("lora"), inside).copied()
        self.assertIs(type(copies.model), type(copies.twin))
        copies.train(logits)

    @pytest.mark.trl
    @parametrize("api", apis())
    def test_trls_reference_model(self, api):
        try:
            from trl import create_reference_model
        except ImportError:
            from trl.experimental.utils import create_reference_model

        twins = Twins(api, lambda: tiny("llama"), shard_layers)
        references, x = [create_reference_model(each) for each in twins], twins.batches()[0]
        twins.train(logits)
        self.assertEqual(*(logits(each, x) for each in references))
        self.assertFalse(logits(references[0], x).requires_grad)

    @pytest.mark.trl
    @parametrize("api", apis())
    def test_timms_ema(self, api):
        # By its file, since importing timm needs a torchvision that was built for this torch.
        source = importlib.metadata.distribution("timm").locate_file("timm/utils/model_ema.py")
        ModelEmaV3 = runpy.run_path(str(source))["ModelEmaV3"]
        for options in ({}, {"foreach": False}, {"exclude_buffers": True}):
            twins = Twins(api, tied_net)
            emas, x = [ModelEmaV3(each, 0.5, **options) for each in twins], twins.batches()[0]
            for _ in range(2):
                twins.train()
                for ema, model in zip(emas, twins):
                    ema.update(model)
                with torch.no_grad():
                    self.assertEqual(*(ema(x) for ema in emas))


if __name__ == "__main__":
    run_tests()
