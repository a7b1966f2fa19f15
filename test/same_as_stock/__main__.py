"""One side of test_same_as_stock.py."""

import importlib
import sys
import types

import torch._dynamo  # noqa: F401  The optimizers import it, which the ranks then need not.

from .programs import CASES
from .sides import ROOT, is_stock_side, run_side


def let_fsdp2_train_on_cpu():
    """Fill the gaps that old releases of FSDP2 have on the CPU, on both sides alike.

    The shims are loaded under another package name, which bypasses the ``__init__.py`` files that
    would apply the overrides.
    """
    for name, folder in (("shims", ""), ("shims.selfcheck", "selfcheck")):
        sys.modules[name] = alias = types.ModuleType(name)
        alias.__path__ = [str(ROOT / "torch_overrides" / folder)]
    importlib.import_module("shims.selfcheck.ranks").let_fsdp2_train_on_cpu()


if __name__ == "__main__":
    if not is_stock_side():
        importlib.import_module("torch_overrides").apply(strict=True)
    programs = {name: case.run for name, case in CASES.items()}
    run_side(programs, reuse_ranks=True, prepare_rank=let_fsdp2_train_on_cpu)
