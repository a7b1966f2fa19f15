"""Programs that are right on stock torch.

To add one, write a function of a ``Config`` under ``@program()``, and pass what it computes to
``note``. Its collectives are recorded without its help.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.checkpoint import checkpoint

from .models import CONFIGS, VOCABULARY, WIDTH, Block, Config, LanguageModel
from .trace import note, note_parameters

STEPS = 3
BATCH_SIZE = 16
MAX_NORM = 0.05  # low enough to clip at every step


@dataclass(frozen=True)
class Case:
    function: Callable
    config: Config
    needs: tuple

    def run(self):
        torch.manual_seed(0)  # the ranks build the same model
        self.function(self.config)


CASES = {}


def program(where=lambda config: True, needs=()):
    """Add a case for each configuration that ``where`` accepts.

    ``needs`` names features of harness/features.py.
    """

    def add(function):
        for config in filter(where, CONFIGS):
            features = (*needs, "fsdp2") if is_fsdp2(config) else tuple(needs)
            CASES[f"{function.__name__}-{config.name}"] = Case(function, config, features)
        return function

    return add


def is_fsdp1(config):
    return config.api != "fsdp2"


def is_fsdp2(config):
    return config.api == "fsdp2"


def tokens():
    return torch.randint(VOCABULARY, (BATCH_SIZE,))


def loss_of(logits):
    note("logits", logits)
    targets = torch.randint(VOCABULARY, logits.shape[:1])
    return note("loss", nn.functional.cross_entropy(logits.float(), targets))


def train(model, compute_gradients=None, after_step=lambda optimizer: None):
    torch.manual_seed(1 + dist.get_rank())  # the ranks draw different batches
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(STEPS):
        if compute_gradients is None:
            loss_of(model(tokens())).backward()
        else:
            compute_gradients()
        note_parameters(model)
        optimizer.step()
        optimizer.zero_grad()
        after_step(optimizer)
    # One more pass shows what the last step, and whatever followed it, has left behind.
    loss_of(model(tokens())).backward()
    note_parameters(model)


@program()
def plain_training(config):
    train(config.shard(LanguageModel()))


@program()
def accumulation(config):
    model = config.shard(LanguageModel())

    @contextlib.contextmanager
    def fsdp2_no_sync():
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    no_sync = fsdp2_no_sync if is_fsdp2(config) else model.no_sync

    def compute_gradients():
        for _ in range(2):
            with no_sync():
                loss_of(model(tokens())).backward()
        loss_of(model(tokens())).backward()

    train(model, compute_gradients)


@program()
def two_forwards_for_one_backward(config):
    model = config.shard(LanguageModel())

    def compute_gradients():
        chosen = loss_of(model(tokens()))
        rejected = loss_of(model(tokens()))
        (chosen - rejected).backward()

    train(model, compute_gradients)


@program()
def validation_between_steps(config):
    model = config.shard(LanguageModel())

    def validate(optimizer):
        with torch.no_grad():
            for _ in range(2):
                note("validation", model(tokens()))

    train(model, after_step=validate)


@program()
def frozen_reference_model(config):
    reference = config.shard(LanguageModel().requires_grad_(False))
    policy = config.shard(LanguageModel())

    def compute_gradients():
        batch = tokens()
        loss_of(policy(batch) - note("reference", reference(batch))).backward()

    train(policy, compute_gradients)


class RecomputedBlock(Block):
    def __init__(self, use_reentrant):
        super().__init__()
        self.use_reentrant = use_reentrant

    def forward(self, hidden):
        return hidden + checkpoint(self.branch, hidden, use_reentrant=self.use_reentrant)


@program()
def recomputation(config):
    train(config.shard(LanguageModel(functools.partial(RecomputedBlock, use_reentrant=False))))


@program()
def reentrant_recomputation(config):
    train(config.shard(LanguageModel(functools.partial(RecomputedBlock, use_reentrant=True))))


@program()
def frozen_block(config):
    model = LanguageModel()
    model.blocks[0].requires_grad_(False)
    train(config.shard(model))


@program()
def tied_head(config):
    model = LanguageModel()
    model.head.weight = model.embedding.weight
    train(config.shard(model))


@program(where=is_fsdp1, needs=["repeatable_fsdp1_norm"])
def clipping_by_the_method(config):
    model = config.shard(LanguageModel())

    def compute_gradients():
        loss_of(model(tokens())).backward()
        note("norm", model.clip_grad_norm_(MAX_NORM))

    train(model, compute_gradients)


@program(where=is_fsdp2)
def clipping_by_the_function(config):
    model = config.shard(LanguageModel())

    def compute_gradients():
        loss_of(model(tokens())).backward()
        note("norm", nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM))

    train(model, compute_gradients)


@program(needs=["sharded_optimizer_state_on_cpu"])
def resuming(config):
    model = config.shard(LanguageModel())

    def save_and_load(optimizer):
        weights, moments = copy.deepcopy(get_state_dict(model, optimizer))
        for name, weight in weights.items():
            note(f"saved {name}", weight)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)

    train(model, after_step=save_and_load)


@program(where=is_fsdp2, needs=["fsdp2_open_groups"])
def chunked_loss(config, validates=False):
    """As in torchtitan, the head runs alone on one slice at a time, and is reduced after the last.

    It shares a unit with the norm, which runs in the model's forward.
    """
    model = LanguageModel()
    config.unit([model.norm, model.head], reshard_after_forward=False)
    model = config.shard(model)

    def compute_gradients():
        hidden = model(tokens(), skip_head=True)
        slices = [each.detach().requires_grad_() for each in hidden.chunk(8)]
        model.head.set_reshard_after_backward(False)
        for each in slices:
            model.head.set_requires_gradient_sync(each is slices[-1], recurse=False)
            loss_of(model.head(each)).backward()
        model.head.set_reshard_after_backward(True)
        model.head.reshard()
        hidden.backward(torch.cat([each.grad for each in slices]))

    @torch.no_grad()
    def validate(optimizer):
        for _ in range(2 * validates):
            for each in model(tokens(), skip_head=True).chunk(2):
                note("validation", model.head(each))

    train(model, compute_gradients, validate)


@program(where=is_fsdp2, needs=["fsdp2_open_groups"])
def chunked_loss_with_validations(config):
    chunked_loss(config, validates=True)


def shows_a_whole_head_after_forward(config):
    """With original parameters, FSDP1's modules show shards again unless the unit is kept."""
    return config.api != "fsdp1" or config.kept


@program(where=shows_a_whole_head_after_forward)
def kept_head_called_after_the_forward(config):
    model = config.shard(LanguageModel())

    def compute_gradients():
        loss_of(model.head(model(tokens(), skip_head=True))).backward()

    @torch.no_grad()
    def validate(optimizer):
        if config.api != "fsdp1":  # which keeps its views only for a backward
            note("validation", model.head(model(tokens(), skip_head=True)))

    train(model, compute_gradients, validate)


def probe_a_block(config, model):
    hidden = torch.randn(BATCH_SIZE, WIDTH, dtype=torch.bfloat16 if config.bf16 else torch.float32)
    return note("probe", model.blocks[1](hidden))


def adopted_part_called_alone(config, with_gradients, mid_step):
    """The result is only looked at. The root has run by then, and so has adopted the block."""
    model = config.shard(LanguageModel())

    def probe(optimizer=None):
        with torch.set_grad_enabled(with_gradients):
            probe_a_block(config, model)

    def compute_gradients():
        loss = loss_of(model(tokens()))
        probe()
        loss.backward()

    train(model, compute_gradients) if mid_step else train(model, after_step=probe)


@program()
def part_alone_between_steps(config):
    adopted_part_called_alone(config, with_gradients=False, mid_step=False)


@program(where=lambda config: is_fsdp2(config) or not config.bf16)
def part_alone_between_steps_with_gradients(config):
    """In bfloat16, stock FSDP1 then leaves the block's next gradient unreduced."""
    adopted_part_called_alone(config, with_gradients=True, mid_step=False)


@program()
def part_alone_mid_step(config):
    adopted_part_called_alone(config, with_gradients=False, mid_step=True)


@program()
def part_alone_mid_step_with_gradients(config):
    adopted_part_called_alone(config, with_gradients=True, mid_step=True)


@program(where=lambda config: config.api != "fsdp1" or not config.bf16)
def part_alone_in_the_loss(config):
    """With original parameters in bfloat16, stock FSDP1 drops the gradient of the lone call."""
    model = config.shard(LanguageModel())

    def compute_gradients():
        loss = loss_of(model(tokens()))
        (loss + probe_a_block(config, model).float().square().mean()).backward()

    train(model, compute_gradients)


class TimestepEmbedding(nn.Module):
    """The angles need float32, since bfloat16 cannot tell step 998 from step 999."""

    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, timesteps):
        angles = torch.outer(timesteps.float(), torch.logspace(0, -2, WIDTH))
        return self.projection(angles.sin().to(self.projection.weight.dtype))


class TimedModel(LanguageModel):
    def __init__(self):
        super().__init__()
        self.time = TimestepEmbedding()

    def forward(self, tokens):
        return super().forward(tokens) + self.time(27.0 * tokens)


@program(where=lambda config: is_fsdp1(config) and config.bf16)
def float32_input_to_a_unit_called_alone(config):
    """FSDP1 casts only the root's inputs, and not those of a unit that the root has adopted."""
    model = TimedModel()
    model.time = config.unit(model.time)
    model = config.shard(model)
    train(model)
    with torch.no_grad():
        note("embeddings", model.time(torch.tensor([301.0, 998.0, 999.0])))
