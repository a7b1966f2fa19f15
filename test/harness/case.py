"""PyTorch's FSDPTest, on the CPU or on however few GPUs there are."""

import contextlib
import functools
import gc
import importlib
import logging
import multiprocessing.connection
import os
import shutil
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.common_utils import subtest

from torch_overrides import MistakeWarning
from torch_overrides.selfcheck import ranks

from . import CHECKS_STREAMS, DEVICE_TYPE, FORCES_NCCL
from .streams import no_races
from .vendor import load_common_fsdp

common_fsdp = load_common_fsdp()

control = pytest.mark.control
fault = pytest.mark.fault
standalone = pytest.mark.standalone
needs = pytest.mark.needs


def apis(fsdp1=(), fsdp2=()):
    """Values for ``parametrize("api", ...)``, each with its own markers."""
    return [
        subtest(1, name="fsdp1", decorators=list(fsdp1)),
        subtest(2, name="fsdp2", decorators=[needs("fsdp2"), *fsdp2]),
    ]


def backend_for(world_size):
    return "nccl" if FORCES_NCCL else ranks.backend_for(DEVICE_TYPE, world_size)


def start_rank(rank, world_size, store_file):
    gc.freeze()  # or each collection, and each search for modules, goes through all of torch
    if FORCES_NCCL:  # NCCL lets ranks share a GPU only if it takes them for different hosts
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
    warnings.simplefilter("error", MistakeWarning)  # a false alarm is a bug
    ranks.start_rank(rank, world_size, store_file, DEVICE_TYPE, backend_for(world_size))


def device():
    if DEVICE_TYPE == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def process_context():
    """Forking saves importing torch for every test."""
    if DEVICE_TYPE == "cpu":
        return multiprocessing.get_context("fork")
    # A process that has asked for a GPU cannot be forked, so the ranks come from one that has not.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed.fsdp", "torch._dynamo"])
    return context


def _import_and_run(module, class_name, *args, **kwargs):
    getattr(importlib.import_module(module), class_name)._run(*args, **kwargs)


class RankTest(common_fsdp.FSDPTest):
    def __init__(self, name="runTest"):
        # pytest builds each class once with this name, which torch 2.2 insists on finding.
        super().__init__("setUp" if name == "runTest" else name)

    @property
    def world_size(self):
        return 2

    @property
    def destroy_pg_upon_exit(self):
        return False

    @property
    def folder(self):
        """A directory that the ranks share."""
        folder = Path(f"{self.file_name}.d")
        folder.mkdir(exist_ok=True)
        return folder

    def process_context(self):
        return process_context()

    def _spawn_processes(self):
        context = self.process_context()
        # pytest calls the module test.x, but in a new interpreter `test` is Python's own package.
        module = type(self).__module__.removeprefix("test.")
        by_name = functools.partial(_import_and_run, module, type(self).__name__)

        def make_process(target, **options):
            is_forked = context.get_start_method() == "fork"
            return context.Process(target=target if is_forked else by_name, **options)

        self._start_processes(make_process)

    def _join_processes(self, test):
        # Torch looks only every 0.1 s, which adds up over the suite. It still enforces the timeout.
        if multiprocessing.connection.wait([each.sentinel for each in self.processes], timeout=5):
            for process in self.processes:
                process.join(0.1)
        super()._join_processes(test)

    def tearDown(self):
        super().tearDown()
        shutil.rmtree(self.folder)

    @classmethod
    def _run(cls, rank, test_name, file_name, pipe, **kwargs):
        self = cls(test_name)
        self.rank, self.file_name = rank, file_name
        start_rank(rank, self.world_size, file_name)
        common_fsdp.DEVICE_TYPE = device().type
        if CHECKS_STREAMS:
            setattr(self, test_name, no_races()(getattr(self, test_name)))
        self.run_test(test_name, pipe)
        # torch looks at the first rank's exit code only; this makes it wait for the others.
        dist.barrier()
        dist.destroy_process_group()

    @contextlib.contextmanager
    def our_notices(self):
        """Collect what goes to this package's logger. Meanwhile, warnings of ours are errors."""
        messages, handler, logger = [], logging.Handler(), logging.getLogger("torch_overrides")
        handler.emit = lambda record: messages.append(record.getMessage())
        logger.addHandler(handler)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "torch_overrides")
                yield messages
        finally:
            logger.removeHandler(handler)

    @contextlib.contextmanager
    def our_warnings(self):
        """Collect the messages of warnings that mention this package."""
        messages = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield messages
        messages += [str(each.message) for each in caught if "torch_overrides" in str(each.message)]
