"""torchtitan's Trainer on its debug models, with the chunked loss, validation and resuming."""

import dataclasses
import functools
import json
from pathlib import Path

from datasets import Dataset

from same_as_stock.sides import run_side
from same_as_stock.trace import note

from . import common, titan_on_cpu

titan_on_cpu.install()

from torchtitan.hf_datasets.text_datasets import DATASETS  # noqa: E402
from torchtitan.models.llama3.config_registry import llama3_debugmodel  # noqa: E402
from torchtitan.models.qwen3.config_registry import qwen3_debugmodel  # noqa: E402
from torchtitan.trainer import Trainer  # noqa: E402

TOKENIZER_FOLDER = Path("tokenizer").resolve()
STEPS = 4
CHECKPOINT_STEP = 2


def save_tokenizer():
    TOKENIZER_FOLDER.mkdir()
    common.word_tokenizer().save(str(TOKENIZER_FOLDER / "tokenizer.json"))
    special_tokens = {"bos_token": common.BEGIN, "eos_token": common.END}
    (TOKENIZER_FOLDER / "tokenizer_config.json").write_text(json.dumps(special_tokens))


def replace_datasets():
    """torchtitan's own are downloads, or files that its wheel lacks."""
    rows = Dataset.from_dict({"text": common.sentences(200, 40)})
    made_up = dataclasses.replace(DATASETS["c4_test"], loader=lambda _: rows)
    DATASETS.update(dict.fromkeys(DATASETS, made_up))


def make_config(base=llama3_debugmodel, dtype="float32", **parallelism):
    config = base()
    config.model_spec.model.layers = config.model_spec.model.layers[:2]
    config.hf_assets_path = str(TOKENIZER_FOLDER)
    config.dump_folder = "output"
    config.debug.seed = 0

    config.training.steps = config.lr_scheduler.total_steps = STEPS
    config.training.seq_len = 16
    config.training.local_batch_size = 2
    config.training.mixed_precision_param = dtype
    config.training.disable_cuda_graphs = True

    config.checkpoint.enable = True
    config.checkpoint.interval = CHECKPOINT_STEP
    config.checkpoint.keep_latest_k = 0  # all of them
    config.checkpoint.last_save_model_only = False

    config.validator.enable = True
    config.validator.freq = 2
    config.validator.steps = 1

    # The default backend, spmd_types, needs a newer torch.
    config.parallelism = dataclasses.replace(
        config.parallelism, spmd_backend="partial_dtensor", **parallelism
    )
    return config


def train(config):
    trainer = Trainer(config)
    logged_steps = []

    def log(step, loss, max_loss, grad_norm, *_, **__):
        logged_steps.append(step)
        note(f"loss at step {step}", loss)
        note(f"gradient norm at step {step}", grad_norm)

    trainer.metrics_processor.log = log
    trainer.metrics_processor.log_validation = lambda loss, *_, **__: note("validation", loss)
    trainer.train()
    for part in trainer.model_parts:
        common.note_weights(part)
    return logged_steps


def train_and_resume(**options):
    assert train(make_config(**options)) == list(range(1, STEPS + 1))
    config = make_config(**options)
    config.checkpoint.load_step = CHECKPOINT_STEP
    config.checkpoint.load_only = True
    assert train(config) == list(range(CHECKPOINT_STEP + 1, STEPS + 1))


CASES = {
    "titan-fsdp_bf16": functools.partial(train_and_resume, dtype="bfloat16"),
    "titan-fsdp_never": functools.partial(train_and_resume, fsdp_reshard_after_forward="never"),
    "titan-qwen_tied": functools.partial(train_and_resume, base=qwen3_debugmodel),
    "titan-tp2": functools.partial(train_and_resume, tensor_parallel_degree=2),
}

if __name__ == "__main__":
    save_tokenizer()
    replace_datasets()
    run_side(CASES, reuse_ranks=False, prepare_rank=common.set_launcher_variables)
