"""What both jobs need, such as made-up text and its tokenizer."""

import os
import random

import tokenizers
import torch.distributed as dist

from same_as_stock.trace import note

PAD, BEGIN, END = "<pad>", "<s>", "</s>"
WORDS = [f"word{number}" for number in range(29)]
VOCABULARY = {token: number for number, token in enumerate([PAD, BEGIN, END, *WORDS])}


def sentences(count, length, seed=0):
    generator = random.Random(seed)
    # The last space keeps a prompt apart from the completion that is appended to it.
    return [" ".join(generator.choices(WORDS, k=length)) + " " for _ in range(count)]


def word_tokenizer():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(VOCABULARY, unk_token=WORDS[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return tokenizer


def note_weights(model):
    for name, parameter in model.named_parameters():
        note(name, parameter)


def set_launcher_variables():
    """The stacks read these, though the process group exists by then and nothing connects."""
    rank, world_size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(
        RANK=rank,
        LOCAL_RANK=rank,
        WORLD_SIZE=world_size,
        LOCAL_WORLD_SIZE=world_size,
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="0",
    )
