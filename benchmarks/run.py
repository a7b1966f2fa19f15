"""What the overrides cost and save, as ratios within one run: ``make bench``."""

from __future__ import annotations

import argparse
import contextlib
import copy
import datetime
import functools
import itertools
import os
import statistics
import sys
import tempfile
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.testing._internal.distributed.fake_pg import FakeStore

import torch_overrides
from benchmarks.measure import (
    Action,
    Setup,
    built,
    collectives,
    ours_and_stock,
    overrides,
    peak_bytes,
    python_calls,
    ratio,
    report,
    seconds,
    time_ratio,
    warmed,
)
from benchmarks.meetings import store_operations
from benchmarks.models import Gpt, Tiny, device, shard, tokens, training_step

APIS = (1, 2)


def _step_of(plain: nn.Module, api: int, batch: torch.Tensor) -> Action:
    return training_step(shard(copy.deepcopy(plain), api), batch)


def _forward_of(plain: nn.Module, api: int, batch: torch.Tensor, keep: bool) -> Action:
    model = shard(copy.deepcopy(plain), api, keep=keep)
    action = torch.no_grad()(functools.partial(model, batch))
    weakref.finalize(action, _free_flat_parameters, model).atexit = False
    return action


def _free_flat_parameters(model: nn.Module) -> None:
    """Stock FSDP1 leaks a model that has only run inference, and we build hundreds."""
    for handle in filter(None, (unit._handle for unit in FSDP.fsdp_modules(model))):
        for tensor in (handle.flat_param._local_shard, handle.flat_param._full_param_padded):
            tensor.untyped_storage().resize_(0)


def step(pairs: int) -> None:
    for api in APIS:
        ours, stock = ours_and_stock(_step_of, Gpt(), api, tokens())
        report(f"FSDP{api} GPT step, time", "stock", time_ratio(ours, stock, 2 * pairs, repeats=5))
        if dist.get_backend() == "fake":
            peaks = ratio(peak_bytes(ours), peak_bytes(stock), "MiB")
            report(f"FSDP{api} GPT step, peak memory", "stock", peaks)
        else:
            our_log, log = collectives(ours), collectives(stock)
            same = "the same" if our_log == log else f"DIFFERENT: {len(our_log)} against"
            report(f"FSDP{api} GPT step, collectives", "stock", f"{same} {len(log)}")


def forward_only(pairs: int) -> None:
    """Time validation, around each batch of which the kept weights' counters are read."""
    for api in APIS:
        for keep in (False, True):
            sides = ours_and_stock(_forward_of, Gpt(), api, tokens(), keep)
            result = time_ratio(*sides, pairs, repeats=10)
            kept = "every unit" if keep else "the root"
            report(f"FSDP{api} forward with {kept} kept gathered", "stock", result)


def one_token(pairs: int) -> None:
    """Time a step of decoding, which does too little work to hide a cost for each weight."""
    plain = Gpt(blocks=8, width=768)  # 58 million weights
    for api in APIS:
        sides = ours_and_stock(_forward_of, plain, api, tokens(1)[:1], True)
        result = time_ratio(*sides, pairs, repeats=20)
        report(f"FSDP{api} one-token forward, 58M weights, all kept gathered", "stock", result)


def optimizers(pairs: int) -> None:
    """Time optimizer steps alone, beside 500 units."""
    for api in APIS:
        for title, is_related, repeats in (
            ("one optimizer per parameter", True, 1),
            ("an unrelated optimizer", False, 500),
        ):
            result = time_ratio(*ours_and_stock(_optimizer_steps, api, is_related), pairs, repeats)
            report(f"FSDP{api}, 500 units: {title}", "stock", result)


def _optimizer_steps(api: int, is_related: bool) -> Action:
    models = shard(Tiny(500), api), Tiny(1).to(device())
    for each in models:
        each(torch.ones(8, device=device())).sum().backward()
    groups = [[param] for param in models[0].parameters()]
    if not is_related:
        groups = [list(models[1].parameters())]
    steps = [torch.optim.SGD(params, lr=1e-3).step for params in groups]

    def step_all(_keep_alive: object = models) -> None:
        for each in steps:
            each()

    return step_all


def calls(_pairs: int) -> None:
    for api in APIS:
        sides = ours_and_stock(_step_of, Tiny(), api, torch.randn(4, 8, device=device()))
        counts = list(map(python_calls, sides))
        report(
            f"FSDP{api} step of 32 tiny units, Python calls",
            "stock",
            ratio(counts[0], counts[1], "calls"),
        )


def save(pairs: int) -> None:
    def one_block() -> Action:
        model = shard(Gpt(blocks=32), 1)
        return lambda: model.blocks[7].state_dict()

    def all_and_filter() -> Action:
        model = shard(Gpt(blocks=32), 1)
        return lambda: {
            key: value for key, value in model.state_dict().items() if key.startswith("blocks.7.")
        }

    part, filtered = built(one_block), built(all_and_filter, active=False)
    if dist.get_backend() != "fake":
        result = time_ratio(filtered, part, pairs)
        report("Gather all 32 blocks and filter", "saving 1 block", result)
        return
    block_bytes = 4 * sum(param.numel() for param in Gpt(blocks=1).blocks.parameters())
    for title, setup in (("Saving 1 block", part), ("Gather all and filter", filtered)):
        peak = ratio(peak_bytes(setup), block_bytes, "MiB")
        report(f"{title}, peak memory", "the block's size", peak)


def copying(_pairs: int) -> None:
    if dist.get_backend() != "fake":
        return
    block_bytes = 4 * sum(param.numel() for param in Gpt(blocks=1).blocks.parameters())
    for title, api, options in (
        ("FSDP1", 1, {}),
        ("FSDP1 without use_orig_params", 1, {"use_orig_params": False}),
        ("FSDP2", 2, {}),
    ):
        model = shard(Gpt(blocks=32), api, **options).blocks
        shards = sum(getattr(each, "_local_tensor", each).nbytes for each in model.parameters())
        copies: list[nn.Module] = []  # kept, so that none is freed during the measurement
        peak = peak_bytes(warmed(lambda: copies.append(copy.deepcopy(model))))  # noqa: B023
        result = ratio(peak - shards, block_bytes, "MiB")
        report(f"{title} deepcopy of 32 blocks, peak beyond the shards", "one block", result)


def wrapping(pairs: int) -> None:
    def prepare(api: int, units: int, active: bool) -> Setup:
        @contextlib.contextmanager
        def setup() -> Iterator[Action]:
            plain = Tiny(units)
            with overrides(active):
                yield functools.partial(_wrap_and_touch, plain, api)

        return setup

    for api in APIS:
        for units, count in ((100, pairs), (1000, max(2, pairs // 4))):
            result = time_ratio(prepare(api, units, True), prepare(api, units, False), count)
            report(f"FSDP{api} wrap and touch {units:,} units", "stock", result)
        small, large = (
            statistics.median(seconds(prepare(api, units, True), 1) / units for _ in range(3))
            for units in (100, 1000)
        )
        report(
            f"FSDP{api} time per unit, 1,000 units",
            "100 units",
            f"{large / small:.2f}x",
        )


@torch.no_grad()
def _wrap_and_touch(plain: nn.Module, api: int) -> None:
    """Root first, the only order that stock torch allows."""
    model, x = shard(plain, api), torch.zeros(1, 8, device=device())
    if api == 1:
        for unit in FSDP.fsdp_modules(model):
            unit.check_is_root()
            with FSDP.summon_full_params(unit, recurse=False):
                pass
    else:
        for unit in (model, *model.blocks):
            unit(x)


def meetings(_pairs: int) -> None:
    """Count store operations, on a TCPStore with a thread for each rank."""
    if dist.get_rank() == 0:
        for ranks, absent in itertools.product((16, 64, 256), (0, 1)):
            title = f"A meeting of {ranks} simulated ranks, {absent} absent"
            counts = store_operations(ranks, absent)
            polls, others = (sum(column) for column in zip(*counts))
            most = max(each.others for each in counts)
            result = f"{polls + others:,} store calls: {polls:,} polls, and at most {most} a rank"
            report(title, "", result)
    dist.barrier()


def made_root(pairs: int) -> None:
    for api in APIS:
        made, real = torch_overrides.make_root(shard(Gpt(), api, root=False)), shard(Gpt(), api)
        ours, baseline = (warmed(training_step(model, tokens())) for model in (made, real))
        result = time_ratio(ours, baseline, pairs, repeats=5)
        report(f"FSDP{api} make_root step", "a real root", result)
        stock = shard(Gpt(), api, root=False)
        peaks = [_most_blocks_gathered(model) for model in (made, stock)]
        report(
            f"FSDP{api} make_root, peak of gathered blocks",
            "no root",
            ratio(peaks[0], peaks[1], "blocks"),
        )

    made = Gpt().to(device())
    made.idle_unit = FSDP(nn.LayerNorm(8), device_id=device())  # make_root needs one
    ddp = nn.parallel.DistributedDataParallel(Gpt().to(device()))
    ours, baseline = (
        warmed(training_step(model, tokens())) for model in (torch_overrides.make_root(made), ddp)
    )
    result = time_ratio(ours, baseline, pairs, repeats=5)
    report("make_root step, every weight replicated", "DDP", result)


def _most_blocks_gathered(model: Any) -> int:
    weights: dict[nn.Module, torch.Tensor] = {}
    counts = []

    def count(layer: Any, *_: Any) -> None:
        weights[layer] = layer.weight
        counts.append(sum(weight.untyped_storage().size() > 0 for weight in weights.values()))

    hooks = [block.linear1.register_forward_hook(count) for block in model.blocks]
    training_step(model, tokens())()
    for hook in hooks:
        hook.remove()
    return max(counts)


def generate(pairs: int) -> None:
    prompt = tokens(8)

    def directly() -> Action:
        model = shard(Gpt(), 1)
        return lambda: model.generate(prompt)

    def with_summon() -> Action:
        model = shard(Gpt(), 1)

        def action() -> None:
            with FSDP.summon_full_params(model, recurse=False, writeback=False):
                model.generate(prompt)

        return action

    ours, workaround = built(directly), built(with_summon, active=False)
    result = time_ratio(ours, workaround, pairs, repeats=3)
    report("generate(), time", "the summon workaround", result)
    if dist.get_backend() == "fake":
        peaks = ratio(peak_bytes(ours), peak_bytes(workaround), "MiB")
        report("generate(), peak memory", "the summon workaround", peaks)


BENCHMARKS = {
    each.__name__: each
    for each in (
        step,
        forward_only,
        one_token,
        optimizers,
        calls,
        save,
        copying,
        meetings,
        made_root,
        generate,
        wrapping,
    )
}
# Repeated on torch's fake process group, at this world size. One process that never waits is timed
# more exactly, and its peak does not depend on when gloo's threads free their buffers.
SIMULATED = {
    "step": 2,
    "forward_only": 2,
    "one_token": 2,
    "save": 2,
    "copying": 2,
    "generate": 2,
    "wrapping": 1024,
}


def run_rank(rank: int, store: str, names: list[str], pairs: int) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    on_gpus = torch.cuda.device_count() > 1
    if on_gpus:
        torch.cuda.set_device(rank)
    backend, timeout = "nccl" if on_gpus else "gloo", datetime.timedelta(minutes=5)
    dist.init_process_group(backend, f"file://{store}", timeout, world_size=2, rank=rank)
    report(f"torch {torch.__version__}, 2 ranks, {backend}", "against", "result")
    for name in names:
        BENCHMARKS[name](pairs)
    dist.destroy_process_group()
    for name in names:
        if rank == 0 and name in SIMULATED:
            dist.init_process_group("fake", store=FakeStore(), world_size=SIMULATED[name], rank=0)
            BENCHMARKS[name](pairs)
            dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--pairs", type=int, default=20)
    arguments = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(
            run_rank, (f"{folder}/store", arguments.only, arguments.pairs), nprocs=2
        )
