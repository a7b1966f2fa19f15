"""Until an enclosing unit has run, a part may make the calls that torch reserves for a root."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils

from .._hierarchy import FSDP1_UNITS as UNITS
from .._patching import Function, Patcher
from .roles import Role, Unit, acting_as_root, role_of


def install(patcher: Patcher) -> None:
    patcher.wrap(FSDP, "no_sync", _no_sync_on_parts, uses=["_is_root"])
    patcher.wrap(
        FSDP, "clip_grad_norm_", _allowed_until(_has_run), uses=["_is_root", "_all_handles"]
    )
    # PyTorch's own test expects the refusal once check_is_root() has named the root.
    patcher.wrap(
        FSDP, "register_comm_hook", _allowed_until(lambda role: role.entered or role.announced)
    )
    patcher.wrap(FSDP, "check_is_root", _announcing)


def _has_run(role: Role) -> bool:
    return role.entered


def _is_claimed(unit: Unit, claims: Callable[[Role], bool]) -> bool:
    # The stand-in behind make_root claims nothing: its units were roots that made these calls.
    return any(
        claims(role_of(ancestor)) and not hasattr(type(ancestor), "_stands_in")
        for ancestor in UNITS.ancestors(unit)
    )


def _rights(unit: Unit, claims: Callable[[Role], bool]) -> contextlib.AbstractContextManager[None]:
    _runtime_utils._lazy_init(unit, unit)
    if not unit._is_root and _is_claimed(unit, claims):
        gc.collect()  # a dropped root sits in a cycle, and ranks must agree on whether it is gone
        if _is_claimed(unit, claims):
            return contextlib.nullcontext()  # torch raises its usual error
    return acting_as_root(unit)


def _allowed_until(claims: Callable[[Role], bool]) -> Callable[[Function], Function]:
    def make_wrapper(original: Function) -> Function:
        def root_only_call(self: Unit, *args: Any, **kwargs: Any) -> Any:
            with _rights(self, claims):
                return original(self, *args, **kwargs)

        return root_only_call

    return make_wrapper


def _no_sync_on_parts(original: Function) -> Function:
    @contextlib.contextmanager
    def no_sync(self: Unit) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with _rights(self, _has_run):
                stack.enter_context(original(self))
            yield

    return no_sync


def _announcing(original: Function) -> Function:
    def check_is_root(self: Unit) -> bool:
        is_root = original(self)
        role = role_of(self)
        role.announced |= is_root and not role.nested
        return is_root

    return check_is_root
