"""What is known of the parameters that FSDP replaced with shards. Stock torch keeps no record."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sized

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary


class Original:
    """One parameter as it was before sharding. This outlives it, and does not keep it alive."""

    def __init__(self, param: torch.Tensor) -> None:
        self.had_gradient = param.grad is not None
        self._places: list[tuple[weakref.ref[nn.Module], str]] = []

    def places(self) -> list[tuple[nn.Module, str]]:
        """Return each module that held it, with its name there. A tied weight has several."""
        return [(holder, name) for ref, name in self._places if (holder := ref()) is not None]


_by_parameter = WeakIdKeyDictionary()
_by_module = WeakIdKeyDictionary()


def record(modules: Iterable[nn.Module], params: Iterable[torch.Tensor]) -> None:
    """Call just before FSDP takes ``params`` from ``modules``."""
    taken = set(map(id, params))
    for holder in modules:
        for name, param in holder._parameters.items():
            if param is not None and id(param) in taken:
                if param not in _by_parameter:
                    _by_parameter[param] = Original(param)
                original = _by_parameter[param]
                original._places.append((weakref.ref(holder), name))
                _by_module.setdefault(holder, {})[name] = original


def original_of(param: torch.Tensor) -> Original | None:
    """For a parameter that something, such as an optimizer, has held since before sharding."""
    return _by_parameter.get(param)


def original_at(holder: nn.Module, name: str) -> Original | None:
    return _by_module.get(holder, {}).get(name)


def gradient_hook_tables(tensor: torch.Tensor) -> list[Sized]:
    """Return the tables themselves, so that a hook that is removed later leaves these too."""
    tables = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    return [table for table in tables if table]
