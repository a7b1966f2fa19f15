"""Our code has no stream race, and the checker would find each one that our waits prevent."""

import contextlib
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, _runtime_utils
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils.checkpoint import checkpoint

import torch_overrides
from harness.case import RankTest, apis, control, needs, standalone
from harness.models import CONFIGS, Block, Net, low_precision, rootless, wide_net, wrap
from harness.streams import PACKAGE, no_races, simulated_streams
from harness.twins import Twins, through

KEEP_AND_PREFETCH = {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP, "forward_prefetch": True}


class Momentum(nn.Module):
    """Writes one tower's weights inside forward, just before they are gathered."""

    def __init__(self):
        super().__init__()
        self.query, self.key = Block(), Block().requires_grad_(False)

    def forward(self, x):
        query = self.query(x)
        with torch.no_grad():
            for source, target in zip(self.query.parameters(), self.key.parameters()):
                target.copy_(source)
        return query - self.key(x)


class Skipping(Net):
    def forward(self, x, skip=False):
        return self.encoder(x) if skip else super().forward(x)


def write_inside_forward(api):
    Twins(api, Momentum, rootless).train()


def reopen_a_unit(**options):
    def call(model, x):
        return checkpoint(model.decoder, x.requires_grad_(), use_reentrant=True) + model(x)

    Twins(**options).train(call)


def infer_before_the_step():
    net = Net()
    net.head.bias.requires_grad_(False)
    twins = Twins(net=lambda: net, use_orig_params=True)
    twins.backward()
    twins.infer()
    twins.step()


def prefetch_for_another_backward():
    twins = Twins(2)
    twins.train(steps=1)
    first, second = (twins.losses(through(name))[0] for name in ("encoder", "decoder"))
    second.backward()
    first.backward()


def infer_in_a_summon():
    twins = Twins(net=wide_net(1), **KEEP_AND_PREFETCH, **low_precision(1, torch.float32))
    twins.train()
    with FSDP.summon_full_params(twins.model):
        twins.infer()


def keep_an_unused_prefetch():
    twins = Twins(net=Skipping, **KEEP_AND_PREFETCH)
    twins.train()
    twins.infer(lambda model, x: model(x, skip=True))
    twins.model.decoder.mix.weight.sum()
    twins.train()


def edit_a_kept_part():
    # The rate limiter's waits on the host would hide the race.
    twins = Twins(net=wide_net(1), limit_all_gathers=False)
    twins.infer(through("decoder"))
    with torch.no_grad():
        for model in twins:
            model.decoder.mix.weight.mul_(2)
    twins.train()  # the part writes to its shard as it reshards, and the backward all-gathers it


def drop_a_stale_prefetch():
    twins = Twins(2, Skipping)
    twins.renew_optimizers()
    twins.model.encoder[1].set_modules_to_forward_prefetch([twins.model.decoder])
    twins.infer(lambda model, x: model(x, skip=True))
    with torch.no_grad():
        for optimizer in twins.optimizers:
            optimizer.param_groups[0]["params"][-1].mul_(2)
        for model in twins:
            model.head.weight.mul_(2)  # the next forward writes this to the shard, and all-gathers
    twins.train()


def step_while_a_forward_is_open():
    def with_a_grouped_head(net, api):
        wrap(net.decoder, api)
        wrap([net.branch[1], net.head], api)
        return wrap(net, api)

    twins = Twins(2, sharder=with_a_grouped_head)
    twins.backward()
    twins.infer(through("head"))
    twins.step()
    twins.infer(through("decoder"))


def adopt_while_reducing():
    twins = Twins(2)
    twins.model.decoder.set_is_last_backward(False)
    twins.backward(through("decoder"))
    twins.train()


# For each file of ours that orders streams, the programs that race without one of its calls.
RACY = {
    "fsdp1/collectives.py": [
        lambda: reopen_a_unit(use_orig_params=True),
        lambda: reopen_a_unit(sharding_strategy=ShardingStrategy.NO_SHARD),
        infer_before_the_step,
    ],
    "fsdp1/forward.py": [keep_an_unused_prefetch],
    "fsdp1/inner_calls.py": [lambda: write_inside_forward(1)],
    "fsdp1/summon.py": [infer_in_a_summon],
    "fsdp1/unit.py": [edit_a_kept_part],
    "fsdp2/passes.py": [prefetch_for_another_backward, step_while_a_forward_is_open],
    "fsdp2/weights.py": [drop_a_stale_prefetch, adopt_while_reducing],
    "fsdp2/inner_calls.py": [lambda: write_inside_forward(2)],
}


def our_waits(api):
    call = re.compile(r"^\s+(order_streams\(|.*\.wait_(stream|event)\(|.*record_stream\()")
    return [
        (str(path), number)
        for path in sorted(Path(PACKAGE).rglob("*.py"))
        if path.parent.name != f"fsdp{3 - api}" and path.name not in ("tensors.py", "ranks.py")
        for number, line in enumerate(path.read_text().splitlines(), start=1)
        if call.match(line)
    ]


def races(program, removed=None):
    with simulated_streams(removed) as checker:
        program()
    with contextlib.suppress(AssertionError):
        checker.assert_no_race()
        return False
    return True


@needs("simulated_streams")
@instantiate_parametrized_tests
class TestStreams(RankTest):
    @control
    @parametrize("api", apis())
    def test_ordinary_training_has_no_race(self, api):
        for config in (*CONFIGS[api], low_precision(api, torch.float32)):
            with no_races():
                Twins(api, wide_net(api), **config).train()

    @control
    def test_it_misses_neither_torchs_wait_nor_its_record_stream(self):
        def without(name):
            with mock.patch.object(_runtime_utils, name, lambda *_: None):
                Twins().train()

        for name in ("_wait_for_computation_stream", "_no_dispatch_record_stream"):
            self.assertTrue(races(lambda: without(name)), name)

    @pytest.mark.slow
    @standalone
    @parametrize("api", apis(fsdp2=[needs("fsdp2_open_groups")]))  # one wait is for those
    def test_each_wait_of_ours_ends_a_race(self, api):
        self.assertGreater(len(our_waits(api)), 2)
        for file, line in our_waits(api):
            programs = RACY[file.removeprefix(f"{PACKAGE}/")]
            for program in programs:
                with no_races():
                    program()
            self.assertTrue(any(races(each, (file, line)) for each in programs), f"{file}:{line}")

    @standalone
    @parametrize("api", apis())
    def test_any_entry_waits_for_the_optimizer_and_its_reductions(self, api):
        with no_races():
            twins = Twins(api)
            for name in ("decoder", "", "decoder", "encoder.1.leaf", "head", "decoder.mix"):
                twins.train(through(name), resharded=False)

    @standalone
    def test_reducing_what_was_left_behind_keeps_the_rate_limiter_in_step(self):
        twins, lengths = Twins(), []
        for _ in range(4):
            with torch_overrides.no_sync(twins.model):
                twins.backward(through("encoder"))
            twins.train(through("decoder"), steps=1)
            lengths.append(len(twins.model._free_event_queue._queue))
        self.assertEqual(lengths[-1], lengths[1])


if __name__ == "__main__":
    run_tests()
