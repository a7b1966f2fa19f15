"""The unsharded parameters that an FSDP2 unit may keep between passes."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from ...core.unit.unsharded import Unsharded
from ...patching.patcher import temporarily
from ..param_groups import IDLE, RESHARDING_METHODS, needs_unshard, param_groups_of, reshard_now

if TYPE_CHECKING:
    from . import Fsdp2Unit


class Fsdp2Unsharded(Unsharded):
    def __init__(self, unit: Fsdp2Unit) -> None:
        super().__init__()
        self._unit, self._state = unit, unit.state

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
        return [weight.unsharded for weight in self._unit.params.weights]

    def count_shard_edits(self) -> list[tuple[object, object]]:
        counts: list[tuple[object, object]] = []
        for weight in self._unit.params.weights:
            shard: Any = weight.param.sharded_param
            own = shard.is_inference() or (shard._version, shard._local_tensor._version)
            counts.append(((weight.shard_edits._version, own, id(shard)), None))
        return counts

    def count_edits(self) -> list[object]:
        counts: list[object] = []
        for weight in self._unit.params.weights:
            if (param := weight.unsharded) is None:
                counts.append(None)
                continue
            own = param.is_inference() or param._version
            storage = param.untyped_storage() if type(param) is nn.Parameter else None
            counts.append((weight.unsharded_edits._version, own, storage))
        return counts

    def reshard_a_copy(self) -> None:
        if self._unit.calls.scope is None:
            for unit in self.filter_kept(self._unit.subtree()):
                if not unit.unsharded.user_asked_for_them:
                    unit.unsharded.reshard()

    def announce_reshard(self) -> None:
        for param_group in param_groups_of(self._state):
            # Patch the instance, not the class, so that a unit that is not kept pays nothing.
            if RESHARDING_METHODS[0] not in param_group.__dict__:
                for name in RESHARDING_METHODS:
                    param_group.__dict__[name] = functools.partial(self._reshard, param_group, name)

    def _reshard(self, param_group: FSDPParamGroup, name: str) -> None:
        self.stop_announcing_reshards()
        try:
            self.before_reshard()
        finally:
            self.user_asked_for_them = False
            getattr(param_group, name)()

    def stop_announcing_reshards(self) -> None:
        for param_group, name in itertools.product(
            param_groups_of(self._state), RESHARDING_METHODS
        ):
            param_group.__dict__.pop(name, None)

    def reshard(self) -> None:
        for param_group in param_groups_of(self._state):
            is_idle = param_group._training_state is IDLE or self._unit.is_idle()
            if is_idle or self._unit.tree.running_pass is not None:
                reshard_now(param_group)


def _wait_for_first_unshard(param_group: FSDPParamGroup) -> None:
    del param_group.wait_for_unshard
    with torch.inference_mode(False), torch.no_grad():
        param_group.wait_for_unshard()
