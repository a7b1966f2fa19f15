"""PyTorch's FSDPTest, on the CPU or on however few GPUs there are."""

import contextlib
import multiprocessing
import shutil
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.common_utils import subtest

from torch_overrides.selfcheck import ranks

from . import CHECKS_STREAMS, DEVICE_TYPE
from .streams import no_races
from .vendor import load_common_fsdp

common_fsdp = load_common_fsdp()

control = pytest.mark.control
fault = pytest.mark.fault
standalone = pytest.mark.standalone
patch = pytest.mark.patch
needs = pytest.mark.needs


def apis(fsdp1=(), fsdp2=()):
    """Values for ``parametrize("api", ...)``, each with its own markers."""
    return [
        subtest(1, name="fsdp1", decorators=list(fsdp1)),
        subtest(2, name="fsdp2", decorators=[needs("fsdp2"), *fsdp2]),
    ]


def start_rank(rank, world_size, store_file):
    ranks.start_rank(rank, world_size, store_file, DEVICE_TYPE)


def device():
    if DEVICE_TYPE == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def process_context():
    # Forking saves importing torch for every test, but CUDA cannot be forked.
    return multiprocessing.get_context("fork" if DEVICE_TYPE == "cpu" else "spawn")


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

    def _spawn_processes(self):
        self._start_processes(process_context().Process)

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
    def our_warnings(self):
        """Collect the messages of warnings that mention this package."""
        messages = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield messages
        messages += [str(each.message) for each in caught if "torch_overrides" in str(each.message)]
