"""Say which weight is meant when torch refuses to mix a sharded one with plain tensors.

Newer releases raise that error in C++, with no Python function around it to wrap. But they read
the first DTensor's ``device_mesh`` and then, only if the operation fails, ask it for its name. When
one instruction of the caller causes both, the name is for this error, and we add to it.
"""

from __future__ import annotations

import sys
import traceback
import weakref
from typing import Any

from torch._ops import OpOverload
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dispatch import OpDispatcher

from ..core.registry import UNITS
from ..core.tensors import local, tensors_in
from ..patching.patcher import Function, Misfit, Patcher
from .unit import Fsdp2Unit

_last_read: list[Any] = [None, None, None]
"""Weakly, the local tensor of the last DTensor asked for its mesh; and which instruction asked."""


def install(patcher: Patcher) -> None:
    patcher.wrap(OpDispatcher, "_try_replicate_spec_for_scalar_tensor", _add_to_the_error)
    if vars(DTensor)["device_mesh"].fget.__code__.co_names != ("_spec", "mesh"):
        raise Misfit("DTensor.device_mesh does more than read its spec")
    # Replaced rather than wrapped, since every operation reads it.
    patcher.replace(DTensor, "device_mesh", property(_device_mesh, doc=DTensor.device_mesh.__doc__))
    patcher.wrap(OpOverload, "__str__", _add_to_the_operations_name)


def _device_mesh(self: Any) -> Any:
    caller = sys._getframe().f_back
    if caller is not None:
        _last_read[:] = weakref.ref(self._local_tensor), caller.f_code, caller.f_lasti
    return self._spec.mesh


def _add_to_the_operations_name(original: Function) -> Function:
    """Stock torch's message names neither the weight, nor FSDP, nor a remedy."""

    def __str__(self: Any) -> str:
        caller, (operand, code, instruction) = sys._getframe().f_back, _last_read
        is_for_the_error = caller and caller.f_code is code and caller.f_lasti == instruction
        advice = _advice([operand()]) if is_for_the_error and operand() is not None else ""
        return original(self) + (advice and f" ({advice})")

    return __str__


def _add_to_the_error(original: Function) -> Function:
    """The same, where torch raises in Python."""

    def _try_replicate_spec_for_scalar_tensor(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except RuntimeError as error:
            frames = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe(1)))
            call = next((each for each in frames if "op_call" in each and "args" in each), {})
            if advice := _advice(tensors_in([call.get("args"), call.get("kwargs")])):
                error.args = (f"{error} ({advice})",)
            raise

    return _try_replicate_spec_for_scalar_tensor


def _advice(operands: list[Any]) -> str:
    storages = set(map(_storage, operands))  # so that weight.T counts too
    for unit in UNITS.all(Fsdp2Unit):
        shards, weights = unit.parameters(), unit.weights()
        holders = {
            id(each.holder) for each in weights if _storage(shards[each.position]) in storages
        }
        # With its layer's others: of a linear layer's operands, only the bias may be known.
        names = [
            f"{UNITS.path(each.holder)}.{each.name}".partition(".")[2]
            for each in weights
            if id(each.holder) in holders
        ]
        if names:
            return (
                f"torch_overrides: FSDP has sharded {', '.join(names)}. To use one as a tensor, "
                f"take it with torch_overrides.get_full_parameter(model, {names[0]!r}), or use "
                "it in a method that is registered with register_fsdp_forward_method"
            )
    return ""


def _storage(tensor: Any) -> int:
    return local(tensor).untyped_storage()._cdata
