"""A hypothesis state machine that draws programs here and has every rank replay them.

Only this process draws, so shrinking sees one program. The first error on any
rank ends all the ranks, so a failure never hangs.
"""

import contextlib
import multiprocessing.connection
import tempfile
import traceback
import warnings

import torch.distributed as dist
from any_order.program import Program
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from harness.case import process_context, start_rank
from harness.features import FEATURES

TIMEOUT_SECONDS = 60


def _serve(rank, world_size, store_file, pipe, prepare):
    warnings.simplefilter("ignore")
    if prepare is not None:
        prepare()
    start_rank(rank, world_size, store_file)
    program = None
    while (command := pipe.recv()) is not None:
        action, arguments = command
        try:
            if action == "build":
                program = Program(**arguments)
            else:
                getattr(program, action)(**arguments)
            program.check()
            pipe.send(None)
        except Exception:
            pipe.send(f"on rank {rank}:\n{traceback.format_exc()}")
    dist.destroy_process_group()


class Ranks(contextlib.AbstractContextManager):
    def __init__(self, world_size, prepare=None):
        self.world_size, self._prepare = world_size, prepare
        self.programs = self.actions = 0
        self._running = []

    def run(self, action, **arguments):
        if not self._running:
            self._start()
        self.programs += action == "build"
        self.actions += action != "build"
        waiting = [pipe for _, pipe in self._running]
        for pipe in waiting:
            pipe.send((action, arguments))
        while waiting:
            ready = multiprocessing.connection.wait(waiting, TIMEOUT_SECONDS)
            try:
                error = ready[0].recv() if ready else "hung"
            except EOFError:
                error = "crashed a rank"
            if error is not None:
                self.__exit__()
                raise AssertionError(f"{action} {error}")
            waiting.remove(ready[0])

    def _start(self):
        self._folder, context = tempfile.TemporaryDirectory(), process_context()
        for rank in range(self.world_size):
            ours, theirs = context.Pipe()
            arguments = (rank, self.world_size, f"{self._folder.name}/store", theirs, self._prepare)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._running.append((process, ours))

    def __exit__(self, *_):
        for process, _ in self._running:
            process.kill()
            process.join()
            self._folder.cleanup()
        self._running = []


def _nodes(depth):
    """A node is (is a unit, is frozen, has a buffer, ties two weights, children)."""
    rarely = st.sampled_from([False, False, False, True])
    children = (
        st.lists(_nodes(depth - 1), min_size=depth // 2, max_size=2) if depth else st.just([])
    )
    return st.tuples(st.sampled_from([True, True, False]), rarely, st.booleans(), rarely, children)


CONFIGS = {
    1: st.fixed_dictionaries(
        {
            "api": st.just(1),
            "strategy": st.sampled_from(["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"]),
            "use_orig_params": st.booleans(),
            "forward_prefetch": st.booleans(),
            "backward_prefetch": st.sampled_from(["BACKWARD_PRE", "BACKWARD_POST", None]),
            "mixed_precision": st.booleans(),
        }
    ),
    2: st.fixed_dictionaries(
        {
            "api": st.just(2),
            "reshard_after_forward": st.sampled_from([None, True, False]),
            "mixed_precision": st.booleans(),
        }
    ),
}
PART = st.integers(0, 11)  # counts round the modules that the model has at the time


def explore(ranks, programs, random_seed, torch_calls_only=False, shrink=True):
    """Run ``programs`` drawn programs. ``torch_calls_only`` leaves out this package's functions."""
    configs = [CONFIGS[1]] if torch_calls_only or not FEATURES["fsdp2"] else CONFIGS.values()
    ours = precondition(lambda _: not torch_calls_only)

    class AnyOrder(RuleBasedStateMachine):
        @initialize(tree=_nodes(2), config=st.one_of(configs), rootless=st.booleans())
        def build(self, tree, config, rootless):
            ranks.run("build", tree=tree, config=config, rootless=rootless and not torch_calls_only)

        @rule(part=PART, grad=st.booleans())
        def infer(self, part, grad):
            ranks.run("infer", part=part, grad=grad)

        @rule(parts=st.lists(PART, min_size=1, max_size=2), step=st.booleans())
        def train(self, parts, step):
            ranks.run("train", parts=parts, step=step)

        @rule()
        def step(self):
            ranks.run("step")

        @rule(part=PART, sharded=st.booleans())
        def save(self, part, sharded):
            ranks.run("save", part=part, sharded=sharded, by_name=not torch_calls_only)

        @rule(part=PART)
        def summon(self, part):
            ranks.run("summon", part=part)

        @rule()
        def wrap_again(self):
            ranks.run("wrap_again")

        @ours
        @rule(part=PART)
        def load(self, part):
            ranks.run("load", part=part)

        @ours
        @rule(first=PART, last=PART)
        def accumulate(self, first, last):
            ranks.run("accumulate", first=first, last=last)

        @ours
        @rule(part=PART)
        def clip(self, part):
            ranks.run("clip", part=part)

        @ours
        @rule()
        def resume(self):
            ranks.run("resume")

    run_state_machine_as_test(
        seed(random_seed)(AnyOrder),
        settings=settings(
            max_examples=programs,
            stateful_step_count=7,
            deadline=None,
            database=None,
            phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )
