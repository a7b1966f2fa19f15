"""Until an enclosing unit has run, a part may make the calls that torch reserves for a root."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils

from ..core.registry import UNITS
from ..patching.patcher import Function, Patcher
from .unit import Fsdp1Unit, unit_of

Claim = Callable[[Fsdp1Unit], bool]
"""Tells whether an enclosing unit has taken over a root-only call from the units below it."""


def install(patcher: Patcher) -> None:
    patcher.wrap(FSDP, "no_sync", _allow_no_sync, uses=["_is_root"])
    patcher.wrap(FSDP, "clip_grad_norm_", _allow_until(_has_run), uses=["_is_root", "_all_handles"])
    # PyTorch's own test expects the refusal once check_is_root() has named the root.
    patcher.wrap(
        FSDP,
        "register_comm_hook",
        _allow_until(lambda unit: _has_run(unit) or unit.was_named_root),
    )
    patcher.wrap(FSDP, "check_is_root", _remember_the_answer)
    patcher.wrap(FSDP, "fsdp_modules", _list_a_parts_roots, takes=["module", "root_only"])


def _has_run(unit: Fsdp1Unit) -> bool:
    return unit.has_been_entry


def _is_claimed(unit: Fsdp1Unit, claims: Claim) -> bool:
    # The stand-in behind make_root claims nothing: its units were roots that made these calls.
    return any(claims(outer) and not outer.is_stand_in for outer in unit.ancestors())


def _acting_as_root_unless_claimed(
    fsdp: FSDP, claims: Claim
) -> contextlib.AbstractContextManager[None]:
    if (unit := unit_of(fsdp)) is None:
        return contextlib.nullcontext()
    _runtime_utils._lazy_init(fsdp, fsdp)
    if not fsdp._is_root and _is_claimed(unit, claims):
        _let_go_of_dropped_ancestors(unit)
        _runtime_utils._lazy_init(fsdp, fsdp)
        if _is_claimed(unit, claims):
            return contextlib.nullcontext()  # torch raises its usual error
    return unit.acting_as_root()


def _let_go_of_dropped_ancestors(unit: Fsdp1Unit) -> None:
    """Collect any enclosing unit that the user has dropped, so that ranks agree that it is gone.

    Such a unit lives on in reference cycles, and through the ``UnitRef`` that its modules hold.
    """
    refs = [(outer.unit_ref, weakref.ref(outer)) for outer in unit.ancestors()]
    for unit_ref, _ in refs:
        unit_ref.unit = None
    gc.collect()
    for unit_ref, weak_unit in refs:
        unit_ref.unit = weak_unit()


def _allow_until(claims: Claim) -> Callable[[Function], Function]:
    """On stock torch, a part that is used first is a root, and so may make a root-only call.

    Here it is no root, but may still make the call until an enclosing unit ``claims`` it.
    """

    def make_wrapper(original: Function) -> Function:
        def root_only_call(self: FSDP, *args: Any, **kwargs: Any) -> Any:
            with _acting_as_root_unless_claimed(self, claims):
                return original(self, *args, **kwargs)

        return root_only_call

    return make_wrapper


def _allow_no_sync(original: Function) -> Function:
    """Torch refuses ``no_sync`` on a part. Let the part act as a root just to enter the context."""

    @contextlib.contextmanager
    def no_sync(self: FSDP) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with _acting_as_root_unless_claimed(self, _has_run):
                stack.enter_context(original(self))
            yield

    return no_sync


def _list_a_parts_roots(original: Function) -> Function:
    """On stock, this call makes roots of a part's outermost units, and programs clip over them."""

    def fsdp_modules(module: nn.Module, root_only: bool = False) -> list[FSDP]:
        roots = original(module, root_only)
        tops = map(unit_of, UNITS.outermost(module) if root_only else ())
        unclaimed = [unit.fsdp for unit in tops if unit and not _is_claimed(unit, _has_run)]
        listed = set(map(id, (*roots, *unclaimed)))
        return [fsdp for fsdp in original(module) if id(fsdp) in listed] if unclaimed else roots

    return fsdp_modules


def _remember_the_answer(original: Function) -> Function:
    """On stock, this call makes a root, after which its inner units refuse a communication hook."""

    def check_is_root(self: FSDP) -> bool:
        is_root, unit = original(self), unit_of(self)
        if unit is not None:
            unit.was_named_root |= is_root and not unit.is_nested
        return is_root

    return check_is_root
