"""Fine-tune distilgpt2 with LoRA on FSDP, generating and saving the adapter between steps.

torchrun --standalone --nproc-per-node 2 examples/lora_generate.py --output adapter
"""

from __future__ import annotations

import argparse
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers
from _launch import distributed, say
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import torch_overrides  # noqa: F401  (the fix)

PROMPT = "A sharded model"
TEXTS = (
    f"{PROMPT} gives the same result in any order.",
    f"{PROMPT} gives the same result on every rank.",
)


def main(device: torch.device, name: str, steps: int, output: str) -> None:
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    base = transformers.AutoModelForCausalLM.from_pretrained(name)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True)
    model: Any = FSDP(
        peft.get_peft_model(base, lora),
        auto_wrap_policy=ModuleWrapPolicy({type(base.transformer.h[0])}),
        use_orig_params=True,
        device_id=device,
    )
    optimizer = torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], lr=5e-3
    )
    prompt = tokenizer(PROMPT, return_tensors="pt").to(device)
    batch = tokenizer(TEXTS[dist.get_rank() % len(TEXTS)], return_tensors="pt").to(device)

    for step in range(steps + 1):
        if step % 5 == 0 or step == steps:
            model.eval()
            tokens = model.generate(**prompt, max_new_tokens=6, pad_token_id=tokenizer.eos_token_id)
            say(f"step {step}: {tokenizer.decode(tokens[0])!r}")
            state = model.state_dict()  # every rank gathers, one writes
            if dist.get_rank() == 0:
                model.save_pretrained(output, state_dict=state, save_embedding_layers=False)
        if step < steps:
            model.train()
            model(**batch, labels=batch["input_ids"]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    say(f"the adapter is in {output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a GPT-2 model's name or folder"
    )
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--output", default="adapter")
    arguments = parser.parse_args()
    with distributed() as rank_device:
        main(rank_device, arguments.model, arguments.steps, arguments.output)
