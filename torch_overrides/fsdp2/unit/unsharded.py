"""The unsharded parameters that an FSDP2 unit may keep between passes."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from ...core.module_hooks import do_nothing
from ...core.unit.unsharded import Unsharded
from ...patching.patcher import temporarily
from ..param_groups import RESHARDING_METHODS, needs_unshard, param_groups_of, reshard_now

if TYPE_CHECKING:
    from . import Fsdp2Unit


class Fsdp2Unsharded(Unsharded):
    def __init__(self, unit: Fsdp2Unit) -> None:
        super().__init__()
        self._unit, self._state = unit, unit.state
        self._before_reshard: Callable[[], None] = do_nothing

    def keep_buffers_writable(self) -> None:
        """Have the first all-gather allocate its buffers outside ``inference_mode``.

        Buffers that are made under ``inference_mode`` could never be written outside it.
        """
        if not torch.is_inference_mode_enabled():
            return
        for param_group in param_groups_of(self._state):
            if "_unsharded_param" not in param_group.fsdp_params[0].__dict__:
                param_group.__dict__["wait_for_unshard"] = functools.partial(
                    _wait_for_first_unshard, param_group
                )

    def unshard(self) -> None:
        for param_group in param_groups_of(self._state):
            param_group.unshard()
            param_group.wait_for_unshard()

    @contextlib.contextmanager
    def not_resharding(self, why: str, **attributes: Any) -> Iterator[None]:
        """Suspend ``reshard_after_forward``, and set ``attributes`` on the parameter groups."""
        with contextlib.ExitStack() as stack:
            for param_group in param_groups_of(self._state):
                stack.enter_context(
                    temporarily(param_group, why=why, post_forward_mesh_info=None, **attributes)
                )
            yield

    def filter_kept(self, units: list[Fsdp2Unit]) -> list[Fsdp2Unit]:
        # This runs after every forward, so it avoids a Python call for each unit.
        kept = [
            unit
            for unit in units
            for param_group in unit.state.__dict__.get("_fsdp_param_groups")
            or param_groups_of(unit.state)
            if param_group._sharded_state._name_ != "SHARDED"
            or param_group._all_gather_result is not None
        ]
        return list(dict.fromkeys(kept))

    def needs_unshard(self) -> bool:
        return any(
            needs_unshard(param_group) and hasattr(param_group.mesh_info, "shard_process_group")
            for param_group in param_groups_of(self._state)
        )

    def params(self) -> list[torch.Tensor | None]:
        # Include an unsharded parameter whose memory is freed, since a list of parameters that
        # was taken after an earlier validation still holds it.
        return [
            param._sharded_post_forward_param
            if param.sharded_state._name_ == "SHARDED_POST_FORWARD"
            else param.__dict__.get("_unsharded_param")
            for param in self._unit.params.fsdp_params()
        ]

    def call_before_reshard(self, callback: Callable[[], None]) -> None:
        self._before_reshard = callback
        for param_group in param_groups_of(self._state):
            # Patch the instance, not the class, so that a unit that is not kept pays nothing.
            if RESHARDING_METHODS[0] not in param_group.__dict__:
                for name in RESHARDING_METHODS:
                    param_group.__dict__[name] = functools.partial(self._reshard, param_group, name)

    def _reshard(self, param_group: FSDPParamGroup, name: str) -> None:
        self.stop_announcing_reshards()
        self._before_reshard()
        self.user_asked_for_them = False
        getattr(param_group, name)()

    def stop_announcing_reshards(self) -> None:
        for param_group, name in itertools.product(
            param_groups_of(self._state), RESHARDING_METHODS
        ):
            param_group.__dict__.pop(name, None)

    def reshard(self) -> None:
        for param_group in param_groups_of(self._state):
            if self._unit.is_idle() or self._unit.tree.running_pass is not None:
                reshard_now(param_group)


def _wait_for_first_unshard(param_group: FSDPParamGroup) -> None:
    del param_group.wait_for_unshard
    with torch.inference_mode(False), torch.no_grad():
        param_group.wait_for_unshard()
