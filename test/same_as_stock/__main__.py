"""One side of test_same_as_stock.py."""

import importlib

import torch._dynamo  # noqa: F401  The optimizers import it, which the ranks then need not.

from .programs import CASES
from .sides import is_stock_side, let_fsdp2_train_on_cpu, run_side

if __name__ == "__main__":
    if not is_stock_side():
        importlib.import_module("torch_overrides").apply(strict=True)
    programs = {name: case.run for name, case in CASES.items()}
    run_side(programs, reuse_ranks=True, prepare_rank=let_fsdp2_train_on_cpu)
