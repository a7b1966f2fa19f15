"""PyTorch's FSDPTest, made to run on the CPU where there are too few GPUs."""

import contextlib
import datetime
import multiprocessing
import shutil
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.common_utils import subtest

from torch_overrides.selfcheck.cpu_shims import let_fsdp2_train_on_cpu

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
    on_gpus = torch.cuda.device_count() >= world_size
    if on_gpus:
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "nccl" if on_gpus else "gloo",
        init_method=f"file://{store_file}",
        rank=rank,
        world_size=world_size,
        timeout=datetime.timedelta(seconds=60 if on_gpus else 30),
    )
    if not on_gpus:
        let_fsdp2_train_on_cpu()


def device():
    return (
        torch.device("cuda", dist.get_rank())
        if dist.get_backend() == "nccl"
        else torch.device("cpu")
    )


def process_context():
    # Forking saves importing torch for every test, but CUDA cannot be forked.
    return multiprocessing.get_context("spawn" if torch.cuda.device_count() else "fork")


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
