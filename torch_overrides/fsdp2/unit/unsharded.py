"""The unsharded parameters that an FSDP2 unit may keep between passes."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from ...core.module_hooks import do_nothing
from ...core.unit.unsharded import Unsharded
from ...patching.patcher import temporarily
from ..param_groups import (
    IDLE,
    RESHARDING_METHODS,
    Group,
    needs_unshard,
    param_groups_of,
    reshard_now,
)

if TYPE_CHECKING:
    from . import Fsdp2Unit


class Fsdp2Unsharded(Unsharded):
    def __init__(self, unit: Fsdp2Unit) -> None:
        super().__init__()
        self._unit, self._state = unit, unit.state
        self._before_reshard: Callable[[], None] = do_nothing

    def keep_buffers_writable(self) -> None:
        """Buffers that a first gather makes under inference_mode could never be written again."""
        for group in param_groups_of(self._state) if torch.is_inference_mode_enabled() else ():
            if "_unsharded_param" not in group.fsdp_params[0].__dict__:
                group.__dict__["wait_for_unshard"] = functools.partial(_first_gather, group)

    def unshard(self) -> None:
        for group in param_groups_of(self._state):
            group.unshard()
            group.wait_for_unshard()

    @contextlib.contextmanager
    def not_resharding(self, why: str, **more: Any) -> Iterator[None]:
        """Set aside the unit's ``reshard_after_forward``."""
        with contextlib.ExitStack() as stack:
            for group in param_groups_of(self._state):
                stack.enter_context(
                    temporarily(group, why=why, post_forward_mesh_info=None, **more)
                )
            yield

    def filter_kept(self, units: list[Any]) -> list[Any]:
        # No call for each unit, since this runs after every forward.
        keeping = [
            unit
            for unit in units
            for group in unit.state.__dict__.get("_fsdp_param_groups")
            or param_groups_of(unit.state)
            if group._sharded_state._name_ != "SHARDED" or group._all_gather_result is not None
        ]
        return list(dict.fromkeys(keeping))

    def needs_unshard(self) -> bool:
        return any(
            needs_unshard(group) and hasattr(group.mesh_info, "shard_process_group")
            for group in param_groups_of(self._state)
        )

    def params(self) -> list[torch.Tensor | None]:
        # A freed copy too, since a list of parameters from an earlier validation holds it.
        return [
            param._sharded_post_forward_param
            if param.sharded_state._name_ == "SHARDED_POST_FORWARD"
            else param.__dict__.get("_unsharded_param")
            for param in self._unit.params.fsdp_params()
        ]

    def call_before_reshard(self, callback: Callable[[], None]) -> None:
        self._before_reshard = callback
        for group in param_groups_of(self._state):
            # On the instance, so that a unit that keeps nothing pays nothing.
            for name in RESHARDING_METHODS if RESHARDING_METHODS[0] not in group.__dict__ else ():
                group.__dict__[name] = functools.partial(self._reshard, group, name)

    def _reshard(self, group: Group, name: str) -> None:
        self.stop_announcing_reshards()
        self._before_reshard()
        self.is_on_request = False
        getattr(group, name)()

    def stop_announcing_reshards(self) -> None:
        for group, name in itertools.product(param_groups_of(self._state), RESHARDING_METHODS):
            group.__dict__.pop(name, None)

    def reshard(self) -> None:
        for group in param_groups_of(self._state):
            if group._training_state is IDLE or self._unit.tree.running_pass is not None:
                reshard_now(group)


def _first_gather(group: Any) -> None:
    del group.wait_for_unshard
    with torch.inference_mode(False), torch.no_grad():
        group.wait_for_unshard()
