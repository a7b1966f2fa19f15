"""Between passes, show a unit's shards in ``parameters()`` and its gathered copy by attribute.

``head.weight`` is whole after a forward on stock torch, and programs use that. But an edit through
``parameters()`` is meant for the shards. A module looks in its ``__dict__`` before ``_parameters``,
so each can have its own answer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .groups import Group


class Display:
    def __init__(self, groups: Callable[[], list[Group]]) -> None:
        self._groups = groups
        self._trainable: list[bool] = []
        """What the copies' ``requires_grad`` was, to tell which side a change came from."""

    def call_before_freeing(self, callback: Callable[[], None]) -> None:
        self._trainable = [param._unsharded_param.requires_grad for param in self._whole_params()]
        for group in self._groups():
            # On the instance, so that a unit that keeps nothing pays nothing.
            for name in ("_to_sharded", "_to_sharded_post_forward"):
                group.__dict__[name] = functools.partial(self._free, group, name, callback)

    def _free(self, group: Group, name: str, callback: Callable[[], None]) -> None:
        self.show_copies()
        self.stand_down()
        callback()
        getattr(group, name)()

    def stand_down(self) -> None:
        self._trainable = []
        for group in self._groups():
            for name in ("_to_sharded", "_to_sharded_post_forward"):
                group.__dict__.pop(name, None)

    def show_shards(self) -> None:
        for holder, name, param in self._places():
            copy = holder._parameters.get(name)
            if copy is not None and copy is _gathered(param):
                holder._parameters[name] = param.sharded_param
                if param.sharded_state._name_ == "UNSHARDED":  # else it is on a smaller mesh
                    holder.__dict__[name] = copy
                    holder.__dict__["__getstate__"] = functools.partial(_state_with_copies, holder)

    def show_copies(self) -> None:
        for holder, name, param in self._places():
            holder.__dict__.pop("__getstate__", None)
            if holder.__dict__.get(name) is _gathered(param):
                del holder.__dict__[name]
            if holder._parameters.get(name) is param.sharded_param:  # else the user has replaced it
                holder._parameters[name] = _gathered(param)
        for at, (was_trainable, param) in enumerate(zip(self._trainable, self._whole_params())):
            copy, shard = param._unsharded_param, param.sharded_param
            if copy.requires_grad != shard.requires_grad:
                copy.requires_grad = shard.requires_grad = self._trainable[at] = not was_trainable
            if type(shard._local_tensor) is type(copy.data) is torch.Tensor:
                _take_back_assignment(copy, param.all_gather_outputs[0])

    def _places(self) -> list[tuple[Any, str, Any]]:
        return [
            (holder, name, param)
            for group in self._groups()
            if not group.is_sharded
            for param in group.fsdp_params
            for info in [param._module_info]
            for holder, name in zip(
                (info.module, *info.shared_modules), (info.param_name, *info.shared_param_names)
            )
        ]

    def _whole_params(self) -> list[Any]:
        return [
            param for group in self._groups() if group.is_unsharded for param in group.fsdp_params
        ]


def _gathered(param: Any) -> Any:
    is_whole = param.sharded_state._name_ == "UNSHARDED"
    return param._unsharded_param if is_whole else param._sharded_post_forward_param


def _take_back_assignment(copy: torch.Tensor, buffer: torch.Tensor) -> None:
    """After ``copy.data = new``, put the new values where FSDP and the fingerprint look."""
    if copy.data_ptr() != buffer.data_ptr() and copy.numel() > 0:
        copy.data = buffer.data[: copy.numel()].view(copy.shape).copy_(copy.data)


def _state_with_copies(holder: Any) -> dict[str, Any]:
    """A deep copy or a pickle of the module gets whole weights, as on stock torch."""
    kind: Any = type(holder)
    state = {**kind.__getstate__(holder), "_parameters": holder._parameters.copy()}
    state.pop("__getstate__", None)
    state["_parameters"].update(
        {name: state.pop(name) for name in holder._parameters if name in state}
    )
    return state
