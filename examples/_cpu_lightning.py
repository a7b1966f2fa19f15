"""Let Lightning's FSDPStrategy run without GPUs. Not needed where there are some."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch

CPU = torch.device("cpu")


def on_cpu(strategy_class: Any) -> Any:
    """Subclass the strategy, which also gets it past Lightning's check for a GPU."""

    class CpuStrategy(strategy_class):
        _wrapping = False

        @property
        def root_device(self) -> Any:
            # Lightning gives FSDP root_device.index as device_id, and a CPU has no index.
            return types.SimpleNamespace(index=CPU) if self._wrapping else CPU

        def _while_wrapping(self, function: Any, *args: Any) -> Any:
            self._wrapping = True
            try:
                return function(*args)
            finally:
                self._wrapping = False

        def setup_module(self, module: Any) -> Any:
            return self._while_wrapping(super().setup_module, module)

        def _setup_model(self, model: Any) -> Any:
            return self._while_wrapping(super()._setup_model, model)

        def module_sharded_context(self) -> Any:
            return self._while_wrapping(super().module_sharded_context)

        @contextlib.contextmanager
        def model_sharded_context(self) -> Iterator[None]:
            with contextlib.ExitStack() as stack:
                self._while_wrapping(stack.enter_context, super().model_sharded_context())
                yield

    return CpuStrategy
