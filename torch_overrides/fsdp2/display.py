"""Between passes, show a unit's shards in ``parameters()`` and its gathered copy by attribute.

``head.weight`` is whole after a forward on stock torch, and programs use that. But an edit through
``parameters()`` is meant for the shards. A module looks in its ``__dict__`` before ``_parameters``,
so each can have its own answer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .groups import Group


class Display:
    def __init__(self, groups: Callable[[], list[Group]]) -> None:
        self._groups = groups
        self._hidden: list[tuple[Any, str, Any, Any]] = []
        self._trainable: list[bool] = []
        """What the copies' ``requires_grad`` was, to tell which side a change came from."""

    def call_before_freeing(self, callback: Callable[[], None]) -> None:
        self._trainable = [copy.requires_grad for copy, _ in self._pairs()]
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
        for param in (param for group in self._groups() for param in group.fsdp_params):
            info, shard = param._module_info, param.sharded_param
            for holder, name in zip(
                (info.module, *info.shared_modules), (info.param_name, *info.shared_param_names)
            ):
                if (copy := holder._parameters.get(name, shard)) is not shard:
                    holder._parameters[name] = shard
                    self._hidden.append((holder, name, copy, shard))
                    if copy is param.__dict__.get("_unsharded_param"):  # else on a smaller mesh
                        holder.__dict__[name] = copy

    def show_copies(self) -> None:
        for holder, name, copy, shard in self._hidden:
            if holder.__dict__.get(name) is copy:
                del holder.__dict__[name]
            if holder._parameters.get(name) is shard:  # else the user has replaced it
                holder._parameters[name] = copy
        self._hidden = []
        for at, (was, (copy, shard)) in enumerate(zip(self._trainable, self._pairs())):
            if copy.requires_grad != shard.requires_grad:
                self._trainable[at] = not was
                copy.requires_grad = shard.requires_grad = not was

    def _pairs(self) -> list[tuple[Any, Any]]:
        return [
            (param._unsharded_param, param.sharded_param)
            for group in self._groups()
            if group.is_unsharded
            for param in group.fsdp_params
        ]
