"""Run Lightning, accelerate and transformers on ranks that the harness started."""

import importlib
import os
import sys

import torch.distributed as dist
from torch.distributed.fsdp import FullOptimStateDictConfig, FullStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from .case import device
from .models import wrap
from .processes import ROOT

sys.path.append(str(ROOT / "examples"))
os.environ["HF_HUB_OFFLINE"] = "1"


def pose_as_torchrun():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(
        RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, GROUP_RANK="0"
    )
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", TORCHELASTIC_RUN_ID="test")


def fsdp_strategy(package, **options):
    pose_as_torchrun()
    module = importlib.import_module(f"{package}.strategies.fsdp")
    if device().type != "cpu":
        return module.FSDPStrategy(**options)

    def full_state_without_offload(model, world_size, rank0_only=True):
        # Stock torch frees a CPU model's storage under offload_to_cpu=True.
        configs = (
            kind(False, rank0_only) for kind in (FullStateDictConfig, FullOptimStateDictConfig)
        )
        return FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, *configs)

    module._get_full_state_dict_context = full_state_without_offload
    return importlib.import_module("_cpu_lightning").on_cpu(module.FSDPStrategy)(**options)


def let_accelerate_use_fsdp():
    """accelerate turns FSDP on for multi-GPU states only, so relabel a real gloo one."""
    from accelerate import DistributedType, PartialState
    from accelerate.state import AcceleratorState

    pose_as_torchrun()
    AcceleratorState._reset_state(reset_partial_state=True)
    if device().type == "cpu":
        switch = os.environ.pop("ACCELERATE_USE_FSDP", None)
        state = PartialState(cpu=True)
        state.device, state.distributed_type = device(), DistributedType.MULTI_GPU
        if switch:
            os.environ["ACCELERATE_USE_FSDP"] = switch
    return PartialState()


def one_step_arguments(folder):
    """TrainingArguments for one SGD step under FSDP1."""
    import transformers as hf

    let_accelerate_use_fsdp()
    arguments = hf.TrainingArguments(
        folder,
        use_cpu=device().type == "cpu",
        fsdp=True,
        fsdp_config={"version": 1, "sync_module_states": False, "use_orig_params": True},
        per_device_train_batch_size=1,
        max_steps=1,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    arguments.distributed_state = let_accelerate_use_fsdp()
    return arguments


def tiny(kind):
    import peft
    import transformers as hf

    shared = {"vocab_size": 24, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if kind == "gpt2":
        return hf.GPT2LMHeadModel(
            hf.GPT2Config(n_embd=8, n_layer=2, n_head=2, n_positions=16, **shared)
        ).eval()
    if kind == "t5":
        config = hf.T5Config(
            d_model=8, d_kv=4, d_ff=8, num_layers=2, num_heads=2, decoder_start_token_id=0, **shared
        )
        return hf.T5ForConditionalGeneration(config).eval()
    config = hf.LlamaConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2, **shared
    )
    model = hf.LlamaForCausalLM(config)
    if kind == "lora":
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
        )
    return model


LAYERS = ("GPT2Block", "LlamaDecoderLayer", "T5Block")


def layers(model):
    return [
        module for module in model.modules() if type(module).__name__.removeprefix("FSDP") in LAYERS
    ]


def shard_layers(model, api):
    if api == 1:
        return wrap(
            model, auto_wrap_policy=ModuleWrapPolicy({type(layers(model)[0])}), use_orig_params=True
        )
    for layer in layers(model):
        wrap(layer, 2)
    return wrap(model, 2)


def tokens(x):
    return (x.abs() * 100).long() % 20 + 3


def logits(model, x):
    return model(input_ids=tokens(x), labels=tokens(x)).logits


def word_tokenizer():
    """Its words are w3 to w23, beside the three special tokens of ``tiny``."""
    import tokenizers
    import transformers as hf

    vocabulary = {word: at for at, word in enumerate(["<pad>", "<s>", "</s>"])}
    vocabulary.update({f"w{at}": at for at in range(3, 24)})
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, **special)
