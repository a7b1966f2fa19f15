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
from harness.streams import simulated_streams
from harness.twins import from_every_rank

TIMEOUT_SECONDS = 60


def _serve(rank, world_size, store_file, pipe, prepare, checks_streams):
    warnings.simplefilter("ignore")
    if prepare is not None:
        prepare()
    start_rank(rank, world_size, store_file)
    program, lasting = None, contextlib.ExitStack()
    checker = lasting.enter_context(simulated_streams()) if checks_streams else None
    while (command := pipe.recv()) is not None:
        action, arguments = command
        try:
            if action == "build":
                program = Program(**arguments)
            observation = program.observe(action, arguments)
            if checker is not None:
                checker.assert_no_race()
                order, checker.collectives = checker.collectives, []
                assert all(each == order for each in from_every_rank(order)), (
                    "the ranks issue their collectives in different orders"
                )
            pipe.send(observation)
        except Exception:
            pipe.send(f"on rank {rank}:\n{traceback.format_exc()}")
    dist.destroy_process_group()


class Ranks(contextlib.AbstractContextManager):
    def __init__(self, world_size, prepare=None, checks_streams=False, context=None):
        self.world_size, self._setup = world_size, (prepare, checks_streams)
        self._context = context or process_context()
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
        answers = dict.fromkeys(waiting)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, TIMEOUT_SECONDS)
            try:
                answer = ready[0].recv() if ready else "hung"
            except (EOFError, ConnectionResetError):
                answer = "crashed a rank"
            if isinstance(answer, str):
                self.__exit__()
                raise AssertionError(f"{action} {answer}")
            answers[ready[0]] = answer
            waiting.remove(ready[0])
        return list(answers.values())

    def _start(self):
        self._folder, context = tempfile.TemporaryDirectory(), self._context
        for rank in range(self.world_size):
            ours, theirs = context.Pipe()
            arguments = (rank, self.world_size, f"{self._folder.name}/store", theirs, *self._setup)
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
# Counts round the modules that the model has at the time. 0, the whole, is what stock does best.
PART = st.one_of(st.just(0), st.integers(0, 11))
INFERENCE = st.sampled_from(["forward", "generate", "generate_directly", "registered"])
TRAINING = st.sampled_from(["registered", "kept_by_generate", "checkpoint", "reentrant_checkpoint"])
UNSEEN = st.sampled_from(["double_backward", "hooked", "view_in_place", "boxed"])
# Touch a part and then, mostly, the whole: where stock torch raises.
OPENINGS = st.builds(
    lambda part, touch, then: [touch(part), *then],
    st.integers(1, 3),
    st.sampled_from(
        [
            lambda part: ("save", {"part": part, "sharded": False, "by_name": False}),
            lambda part: ("save", {"part": part, "sharded": True, "by_name": False}),
            lambda part: ("summon", {"part": part}),
            lambda part: ("infer", {"part": part, "grad": False}),
            lambda part: ("train", {"parts": [part]}),
        ]
    ),
    st.sampled_from([[("train", {"parts": [0]}), ("step", {})], []]),
)
EXTRAS = st.fixed_dictionaries(dict.fromkeys(["late", "head", "adam"], st.booleans()))
EDITS = st.sampled_from(["in_place", "data", "foreach"])


def explore(
    oracle, programs, random_seed, apis=(1, 2), torch_calls_only=False, shrink=True, series=False
):
    """Have ``oracle`` run ``programs`` drawn programs, and return how many actions it compared.

    ``torch_calls_only`` leaves out this package's functions. ``series`` also leaves out methods
    other than forward, and begins each program on a part.
    """
    ours = precondition(lambda self: not self.torch_only)
    run = oracle.run
    inference = st.just("forward") if series else INFERENCE
    second_part = st.just([]) if series else st.lists(PART, max_size=1)
    training = st.sampled_from(["checkpoint", "reentrant_checkpoint"]) if series else TRAINING

    class AnyOrder(RuleBasedStateMachine):
        @initialize(
            tree=_nodes(2),
            config=_configs(apis),
            style=st.sampled_from(["torch", "torch", "ours", "rootless"]),
            extras=EXTRAS,
            opening=OPENINGS if series else st.just([]),
        )
        def build(self, tree, config, style, extras, opening):
            self.torch_only = torch_calls_only or series or style == "torch"
            rootless = style == "rootless" and not self.torch_only
            run("build", not rootless, tree=tree, config=config, rootless=rootless, **extras)
            for action, arguments in opening:
                run(action, **arguments)

        @rule(part=PART, grad=st.booleans(), how=inference)
        def infer(self, part, grad, how):
            run("infer", part=part, grad=grad, how=how)

        @rule(part=PART, how=inference)
        def uneven_batches(self, part, how):
            run("infer", part=part, grad=False, how=how)
            run("infer_once_more", part=part, how=how)

        @rule(part=PART, grad=st.booleans())
        def fail_on_one_rank(self, part, grad):
            run("fail_on_one_rank", part=part, grad=grad)

        @rule(parts=st.lists(PART, min_size=1, max_size=2), step=st.booleans())
        def train(self, parts, step):
            run("train", parts=parts)
            if step:
                run("step")

        @rule(part=PART, how=training, second=second_part)
        def train_another_way(self, part, how, second):
            run("train", parts=[part, *second], how=how)

        @precondition(lambda self: not series)
        @rule(part=PART, how=UNSEEN, second=second_part)
        def train_past_the_outputs(self, part, how, second):
            run("train", parts=[part, *second], how=how)

        @precondition(lambda self: not series)
        @rule(part=PART, how=UNSEEN)
        def drop_such_a_graph(self, part, how):
            run("infer", part=part, grad=True, how=how)

        @rule(part=PART)
        def validate_before_the_step(self, part):
            run("train", parts=[part])
            run("infer", part=part, grad=False)
            run("step")
            run("infer", part=part, grad=False)

        @rule(part=PART, how=EDITS, grad=st.booleans(), only_head=st.booleans())
        def edit_between_forwards(self, part, how, grad, only_head):
            run("infer", part=part, grad=grad and not series)
            run("edit", how=how, only_head=only_head)
            run("infer", part=part, grad=False)

        @rule(part=PART)
        def read_between_forwards(self, part):
            run("infer", part=part, grad=False)
            run("read_on_one_rank")
            run("infer", part=part, grad=False)

        @rule()
        def accumulate_gathered(self):
            run("accumulate_gathered")

        @rule(anew=st.booleans())
        def complete_the_optimizer(self, anew):
            run("complete_the_optimizer", anew=anew)

        @rule()
        def step(self):
            run("step")

        @rule(part=PART, sharded=st.booleans())
        def save(self, part, sharded):
            run("save", part=part, sharded=sharded, by_name=not self.torch_only)

        @rule(part=PART)
        def summon(self, part):
            run("summon", part=part)

        @rule()
        def wrap_again(self):
            run("step")
            run("wrap_again")

        @ours
        @rule(part=PART)
        def load(self, part):
            run("load", False, part=part)

        @ours
        @rule(first=PART, last=PART)
        def accumulate(self, first, last):
            run("accumulate", False, first=first, last=last)

        @ours
        @rule(part=PART)
        def clip(self, part):
            run("clip", False, part=part)

        @ours
        @rule(keep_the_original=st.booleans())
        def deepcopy(self, keep_the_original):
            run("deepcopy", False, keep_the_original=keep_the_original)

        @ours
        @rule(part=PART, assign=st.booleans())
        def load_whole(self, part, assign):
            run("load_whole", False, part=part, assign=assign)

        @ours
        @rule(part=PART)
        def save_on_one_rank(self, part):
            run("save_on_one_rank", False, part=part)

        @ours
        @rule(part=PART, writeback=st.booleans(), alone=st.booleans())
        def edit_in_a_summon(self, part, writeback, alone):
            run("edit_in_a_summon", False, part=part, writeback=writeback, alone=alone)

        @ours
        @rule()
        def resume(self):
            run("resume", False)

    _run(AnyOrder, programs, random_seed, shrink)
    return oracle.compared


def explore_training(oracle, programs, random_seed, shrink=True):
    """Have ``oracle`` run ``programs`` drawn training loops, most of which stock torch gets right.

    Stock torch drops out of ``explore``'s programs at their first fault, which is nearly always
    before or in their first backward. Here the root runs first, and every rule ends in a backward.
    """
    run = oracle.run
    # A backward is through the whole model and perhaps a part too: stock can run a layer whose
    # weights the whole forward has left gathered.
    ending = {
        "second": st.lists(PART, max_size=1),
        "how": st.sampled_from(["forward", "forward", "checkpoint", "reentrant_checkpoint"]),
    }
    fsdp2 = precondition(lambda self: self.api == 2)

    class Training(RuleBasedStateMachine):
        @initialize(
            tree=_nodes(2), config=_configs((1, 2)), extras=EXTRAS, units_only=st.booleans()
        )
        def build(self, tree, config, extras, units_only):
            self.api, self.units_only, self.has_trained = config["api"], units_only, False
            run("build", tree=tree, config=config, rootless=False, units_only=units_only, **extras)

        def backward(self, second, how):
            # The first pass settles which unit is the root, so no part comes into it.
            run("train", parts=[0, *second] if self.has_trained else [0], how=how)
            self.has_trained = True

        @rule(step=st.booleans(), **ending)
        def train(self, step, **ending):
            self.backward(**ending)
            if step:
                run("step")

        @rule(part=PART, grad=st.booleans(), **ending)
        def validate_first(self, part, grad, **ending):
            run("infer", part=0, grad=grad)
            run("infer", part=part, grad=False)
            self.backward(**ending)

        @rule(**ending)
        def step_a_kept_model_first(self, **ending):
            """The second step has no gradients, so that stock's kept weights do not go stale."""
            run("step")
            run("infer", part=0, grad=False)
            run("step")
            self.backward(**ending)

        @rule(edit=EDITS, only_head=st.booleans(), **ending)
        def edit_first(self, edit, only_head, **ending):
            run("edit", how=edit, only_head=only_head)
            self.backward(**ending)

        @rule(**ending)
        def accumulate_first(self, **ending):
            run("accumulate_gathered")
            self.backward(**ending)

        @precondition(lambda self: self.has_trained)
        @rule(part=PART, sharded=st.booleans(), **ending)
        def save_first(self, part, sharded, **ending):
            run("save", part=part, sharded=sharded, by_name=False)
            self.backward(**ending)

        @precondition(lambda self: self.has_trained and self.api == 1)
        @rule(part=PART, **ending)
        def summon_first(self, part, **ending):
            run("summon", part=part)
            self.backward(**ending)

        @fsdp2
        @rule(how=st.sampled_from(["registered", "kept_by_generate", "view_in_place", "boxed"]))
        def train_another_way(self, how):
            self.backward([], how)

        @fsdp2
        @precondition(lambda self: self.has_trained and self.units_only)
        @rule(parts=st.lists(PART, min_size=1, max_size=2))
        def train_units_alone(self, parts):
            run("train", parts=parts)

    _run(Training, programs, random_seed, shrink)


def _configs(apis):
    return st.one_of([CONFIGS[api] for api in apis if api == 1 or FEATURES["fsdp2"]])


def _run(machine, programs, random_seed, shrink):
    run_state_machine_as_test(
        seed(random_seed)(machine),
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
