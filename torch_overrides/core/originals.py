"""What is known of the parameters that FSDP replaced with shards. Stock torch keeps no record."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sized

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary


class Original:
    """A record of one parameter before sharding. It does not keep the parameter alive."""

    def __init__(self) -> None:
        self._locations: list[tuple[weakref.ref[nn.Module], str]] = []

    def locations(self) -> list[tuple[nn.Module, str]]:
        """Return each module that held it, with its name there. A tied weight has several."""
        return [(module, name) for ref, name in self._locations if (module := ref()) is not None]


_by_parameter = WeakIdKeyDictionary()
_by_module = WeakIdKeyDictionary()


def record(modules: Iterable[nn.Module], params: Iterable[torch.Tensor]) -> None:
    """Call just before FSDP takes ``params`` from ``modules``."""
    taken = set(map(id, params))
    for module in modules:
        for name, param in module._parameters.items():
            if param is not None and id(param) in taken:
                if param not in _by_parameter:
                    _by_parameter[param] = Original()
                original = _by_parameter[param]
                original._locations.append((weakref.ref(module), name))
                _by_module.setdefault(module, {})[name] = original


def original_of(param: torch.Tensor) -> Original | None:
    """Return the record of a parameter that, say, an optimizer has held since before sharding."""
    return _by_parameter.get(param)


def original_at(module: nn.Module, name: str) -> Original | None:
    """Return the record of the parameter that was ``module``'s ``name`` before sharding."""
    return _by_module.get(module, {}).get(name)


def gradient_hook_tables(tensor: torch.Tensor) -> list[Sized]:
    """Return the tensor's non-empty tables of gradient hooks.

    They are not copies, so a hook that the user removes later disappears from them too.
    """
    tables = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    return [table for table in tables if table]
