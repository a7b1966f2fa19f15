"""TRL's trainers, whose reference model follows the policy, against the same under DDP."""

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

import torch_overrides
from harness.case import RankTest, device, fault, needs, standalone
from harness.libraries import let_accelerate_use_fsdp, tiny, word_tokenizer
from harness.twins import assert_same_state

pytestmark = [pytest.mark.libraries, pytest.mark.trl]


def train(method, api, folder, reshards_the_reference=False):
    """Return the policy's weights after three steps; ``api`` 0 is DDP."""
    import datasets
    import transformers
    import trl

    sharding = {}
    if api:
        options = {"sync_module_states": False, "use_orig_params": True} if api == 1 else {}
        sharding = {"fsdp": True, "fsdp_config": {"version": api, **options}}
    let_accelerate_use_fsdp()
    sampling = {
        "num_generations": 2,
        "max_completion_length": 3,
        "generation_kwargs": {"min_new_tokens": 3},
    }
    arguments = getattr(trl, f"{method}Config")(
        folder / "output",
        use_cpu=device().type == "cpu",
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=2,
        max_steps=3,
        optim="sgd",
        learning_rate=0.5,
        max_grad_norm=0,
        beta=1.0,
        sync_ref_model=True,
        ref_model_sync_steps=1,
        ref_model_mixup_alpha=0.5,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **sharding,
        **(sampling if method == "GRPO" else {}),
    )
    arguments.distributed_state = let_accelerate_use_fsdp() if api else as_ddp()
    rows = [
        {"prompt": f"w{3 + at} w{4 + at}", "chosen": f" w{5 + at}", "rejected": f" w{9 + at}"}
        for at in range(8)
    ]
    rewards = {
        "reward_funcs": lambda completion_ids, **_: [sum(ids) / 10 for ids in completion_ids]
    }
    trainer = getattr(trl, f"{method}Trainer")(
        str(folder / "pretrained"),
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=word_tokenizer(),
        **(rewards if method == "GRPO" else {}),
    )

    class ReshardTheReference(transformers.TrainerCallback):
        def on_optimizer_step(self, *_, **__):
            torch_overrides.reshard(trainer.ref_model)

    if reshards_the_reference:
        trainer.add_callback(ReshardTheReference())
    trainer.train()
    return (trainer.model_wrapped if api else trainer.model).state_dict()


def as_ddp():
    from accelerate import DistributedType

    state = let_accelerate_use_fsdp()
    if device().type == "cpu":
        state.distributed_type = DistributedType.MULTI_CPU
    return state


@instantiate_parametrized_tests
class TestTrl(RankTest):
    def trained_under_ddp(self, method):
        torch.manual_seed(0)
        start = tiny("llama")
        start.save_pretrained(self.folder / "pretrained")
        dist.barrier()
        wanted = train(method, 0, self.folder)
        self.assertNotEqual(wanted["lm_head.weight"].cpu(), start.lm_head.weight)
        return wanted

    @fault("Tensor-likes are not close|must be 2-D")
    @parametrize("method", ["DPO", "GRPO"])
    def test_with_a_synchronised_reference_on_fsdp1(self, method):
        wanted = self.trained_under_ddp(method)
        assert_same_state(train(method, 1, self.folder), wanted)

    @standalone
    @needs("fsdp2")
    @parametrize("method", ["DPO", "GRPO"])
    def test_a_synchronised_reference_on_fsdp2_must_be_resharded(self, method):
        wanted = self.trained_under_ddp(method)
        with self.assertRaisesRegex(RuntimeError, "mixed torch.Tensor and DTensor"):
            train(method, 2, self.folder)
        assert_same_state(train(method, 2, self.folder, reshards_the_reference=True), wanted)


if __name__ == "__main__":
    run_tests()
