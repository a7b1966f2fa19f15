"""transformers, PEFT and accelerate, on tiny random models."""

import copy

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

from harness.case import RankTest, apis, device
from harness.libraries import (
    layers,
    let_accelerate_use_fsdp,
    logits,
    one_step_arguments,
    shard_layers,
    tiny,
    tokens,
)
from harness.twins import Twins, assert_same_state

pytestmark = pytest.mark.libraries


def generated(model, x):
    options = {
        "min_new_tokens": 3,
        "max_new_tokens": 3,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    return torch.stack(model.generate(input_ids=tokens(x), do_sample=False, **options).logits)


def embed_then_model(model, x):
    return model(inputs_embeds=model.get_input_embeddings()(tokens(x)), labels=tokens(x)).logits


def trunk_then_head(model, x):
    trunk = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    return model.lm_head(trunk(tokens(x)).last_hidden_state)


def unwrapped_logits(model, x):
    from accelerate.utils import extract_model_from_parallel

    return logits(extract_model_from_parallel(model, keep_fp32_wrapper=False), x)


def prepare_with_accelerate(model, api):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    let_accelerate_use_fsdp()
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=api,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=[type(layers(model)[0]).__name__],
        **({"use_orig_params": True, "sync_module_states": False} if api == 1 else {}),
    )
    accelerator = Accelerator(fsdp_plugin=plugin)
    return accelerator, accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))[0]


@instantiate_parametrized_tests
class TestGenerate(RankTest):
    @parametrize("api", apis())
    @parametrize("kind", ["gpt2", "llama", "t5", "lora"])
    def test_around_training(self, api, kind):
        twins = Twins(api, lambda: tiny(kind), shard_layers, tolerance=1e-4)
        for _ in range(2):
            twins.infer(generated)
            twins.assert_freed_as_set()
            twins.train(logits, steps=1)
        if kind == "lora":
            twins.infer(lambda model, x: generated(model.get_base_model(), x))
        if api == 1:
            with FSDP.summon_full_params(twins.model):
                twins.infer(generated)
        twins.train(logits, steps=1)

    @parametrize("api", apis())
    def test_accelerate(self, api):
        accelerators = []

        def prepare(model, api):
            accelerator, model = prepare_with_accelerate(model, api)
            accelerators.append(accelerator)
            return model

        twins = Twins(api, lambda: tiny("llama"), prepare, tolerance=1e-4)
        unwrap = accelerators[0].unwrap_model
        assert_same_state(unwrap(twins.model).state_dict(), twins.twin.state_dict())
        if api == 2:  # accelerate's plan makes the embedding a unit, so the trunk can run alone
            twins.infer(lambda model, x: model.model(tokens(x)).last_hidden_state)
        for _ in range(2):
            twins.infer(lambda model, x: generated(unwrap(model), x))
            twins.train(logits, steps=1)

    @pytest.mark.slow
    @parametrize("api", apis())
    @parametrize("kind", ["gpt2", "llama", "t5"])
    @parametrize("accelerated", [False, True])
    def test_calling_inner_modules(self, api, kind, accelerated):
        def make():
            model = tiny(kind)
            if (api, kind, accelerated) == (2, "t5", True):
                # accelerate puts T5's tied embeddings in different units, which torch refuses.
                for stack in (model.encoder, model.decoder):
                    stack.embed_tokens = copy.deepcopy(model.shared)
            return model

        def sharder(model, api):
            return (
                prepare_with_accelerate(model, api)[1] if accelerated else shard_layers(model, api)
            )

        twins = Twins(api, make, sharder, tolerance=1e-4)
        twins.renew_optimizers()
        for call in (embed_then_model, trunk_then_head, unwrapped_logits):
            twins.infer(call)
            twins.train(call, steps=1, resharded=False)

    @parametrize("action", ["save_a_layer", "generate"])
    def test_trainer_callback_before_the_first_step(self, action):
        import transformers as hf

        torch.manual_seed(0)
        twin = tiny("llama").to(device())
        model, x = copy.deepcopy(twin), torch.randn(2, 6, device=device())
        done = []

        class Early(hf.TrainerCallback):
            def on_train_begin(self, *_, **__):
                if action == "generate":
                    torch.testing.assert_close(generated(model, x), generated(twin, x))
                else:
                    assert_same_state(
                        *(each.model.layers[0].state_dict() for each in (model, twin))
                    )
                done.append(action)

        arguments = one_step_arguments(self.folder)
        rows = [{"input_ids": row, "labels": row} for row in tokens(x).cpu()]
        trainer = hf.Trainer(model, arguments, train_dataset=rows, callbacks=[Early()])
        trainer.train()
        twin(input_ids=tokens(x), labels=tokens(x)).loss.backward()
        torch.optim.SGD(twin.parameters(), lr=0.1).step()
        self.assertEqual(done, [action])
        self.assertIsInstance(trainer.model_wrapped, FSDP)
        assert_same_state(trainer.model_wrapped.state_dict(), twin.state_dict())


if __name__ == "__main__":
    run_tests()
