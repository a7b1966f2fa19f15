"""TRL's SFT, DPO and GRPO trainers, under accelerate's FSDP1 and FSDP2."""

import contextlib
import functools
import os
from unittest import mock

import peft
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from datasets import Dataset
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp._flat_param import FlatParamHandle
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from same_as_stock.sides import run_side
from same_as_stock.trace import note

from . import common
from .common import sentences

MODEL_FOLDER = os.path.abspath("llama")
ROWS = 32
FSDP_CONFIGS = {
    "fsdp1": {"version": 1, "sync_module_states": False, "use_orig_params": True},
    "fsdp2": {"version": 2},
}


def copy_when_offloading():
    """FSDP1 moves gathered weights to the CPU and frees the originals.

    From a GPU that move is a copy. On the CPU it is not, and the freed memory would be saved.
    """
    to_cpu = FlatParamHandle.to_cpu

    @contextlib.contextmanager
    def copy_to_cpu(handle):
        copying = functools.partial(handle.flat_param_to, copy=True)
        with contextlib.ExitStack() as stack:
            with mock.patch.object(handle, "flat_param_to", copying):
                stack.enter_context(to_cpu(handle))
            yield

    FlatParamHandle.to_cpu = copy_to_cpu


def state_that_allows_fsdp():
    """accelerate uses FSDP only on what it takes for GPUs, so call the CPU ranks that."""
    AcceleratorState._reset_state(reset_partial_state=True)
    with mock.patch.dict(os.environ):
        os.environ.pop("ACCELERATE_USE_FSDP", None)
        state = PartialState(cpu=True)
    state.device, state.distributed_type = torch.device("cpu"), DistributedType.MULTI_GPU
    return state


def save_model_and_tokenizer():
    """DPO and GRPO load their reference model from the folder that the policy came from."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(common.VOCABULARY),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        pad_token_id=common.VOCABULARY[common.PAD],
        eos_token_id=common.VOCABULARY[common.END],
        bos_token_id=None,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(MODEL_FOLDER)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=common.word_tokenizer(), pad_token=common.PAD, eos_token=common.END
    ).save_pretrained(MODEL_FOLDER)


def arguments(config_class, api, **changes):
    options = {
        "output_dir": "output",
        "use_cpu": True,
        "bf16": False,
        "fsdp": True,
        "fsdp_config": {**FSDP_CONFIGS[api], "cpu_ram_efficient_loading": False},
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "dataloader_pin_memory": False,
        "max_steps": 4,
        "learning_rate": 0.01,
        "optim": "adamw_torch",
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_strategy": "no",
        "logging_steps": 1,
        "report_to": [],
        "disable_tqdm": True,
    }
    state_that_allows_fsdp()
    result = config_class(**{**options, **changes})
    result.distributed_state = state_that_allows_fsdp()  # building the arguments has reset it
    return result


def make_trainer(trainer_class, args, columns, **options):
    torch.manual_seed(0)  # for the adapters
    dataset = Dataset.from_dict(columns)
    return trainer_class(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL_FOLDER),
        args=args,
        train_dataset=dataset,
        eval_dataset=dataset.select(range(4)),
        processing_class=transformers.AutoTokenizer.from_pretrained(MODEL_FOLDER),
        **options,
    )


def train(trainer, api, **options):
    trainer.train(**options)
    model = trainer.model_wrapped
    # Without this, a change in accelerate could leave us comparing two unsharded runs.
    sharded = FullyShardedDataParallel if api == "fsdp1" else FSDPModule
    assert isinstance(model, sharded), f"The trainer made a {type(model).__name__}."
    history = trainer.state.log_history
    assert any("loss" in entry for entry in history), "The trainer logged no loss."
    for entry in history:
        for key in ("loss", "eval_loss", "grad_norm", "reward"):
            if key in entry:
                note(f"{key} at step {entry['step']}", entry[key])
    common.note_weights(model)
    if getattr(trainer, "ref_model", None) is not None:
        common.note_weights(trainer.ref_model)


def sft(api, use_lora):
    """Train with checkpoints, save the model, and then resume from the first checkpoint."""

    def new_trainer(**changes):
        return make_trainer(
            SFTTrainer,
            arguments(SFTConfig, api, **changes),
            {"text": sentences(ROWS, 8)},
            peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM") if use_lora else None,
        )

    trainer = new_trainer(save_strategy="steps", save_steps=2)
    train(trainer, api)
    trainer.save_model("final")
    dist.barrier()
    train(new_trainer(output_dir="resumed"), api, resume_from_checkpoint="output/checkpoint-2")


def dpo(api):
    columns = {
        "prompt": sentences(ROWS, 3),
        "chosen": sentences(ROWS, 4, seed=1),
        "rejected": sentences(ROWS, 4, seed=2),
    }
    train(make_trainer(DPOTrainer, arguments(DPOConfig, api), columns), api)


def grpo(api):
    def reward(completions, **_):
        """Any score will do that differs between completions, or there is no gradient."""
        note("completions", completions)
        return [float(sum(text.encode()) % 7) for text in completions]

    args = arguments(
        GRPOConfig,
        api,
        num_generations=2,
        max_completion_length=4,
        beta=0.1,  # with 0, there is no reference model
        eval_strategy="no",
        max_steps=3,
    )
    columns = {"prompt": sentences(ROWS, 3)}
    train(make_trainer(GRPOTrainer, args, columns, reward_funcs=reward), api)


TRAINERS = {
    "sft_full": functools.partial(sft, use_lora=False),
    "sft_lora": functools.partial(sft, use_lora=True),
    "dpo_full": dpo,
    "grpo_full": grpo,
}
CASES = {
    f"trl-{name}-{api}": functools.partial(function, api)
    for name, function in TRAINERS.items()
    for api in FSDP_CONFIGS
}

if __name__ == "__main__":
    copy_when_offloading()
    save_model_and_tokenizer()
    run_side(CASES, reuse_ranks=False, prepare_rank=common.set_launcher_variables)
