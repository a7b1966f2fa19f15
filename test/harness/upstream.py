"""A pytest plugin that lets the patches' own tests, which ask for two GPUs, run on our ranks."""

from torch.testing._internal import common_distributed, common_fsdp

from .case import RankTest

common_distributed.skip_if_lt_x_gpu = lambda *_, **__: lambda test: test
common_fsdp.FSDPTest = RankTest
