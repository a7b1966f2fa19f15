"""Give a wrapper the very parameters of the function that it wraps.

``functools.wraps`` is not enough: trainers choose the columns of a batch by ``forward``'s
``__code__.co_varnames`` or ``inspect.getfullargspec``, and neither looks through a wrapper.
"""

from __future__ import annotations

import functools
import inspect
import types
from inspect import Parameter

from ..patching.patcher import Function
from .compile import traced_code

_STARS: dict[object, str] = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}


def with_parameters_of(model: Function, target: Function) -> Function:
    """Return a function that takes what ``model`` takes, and passes it on to ``target``."""
    bare = types.FunctionType(model.__code__, {}, closure=model.__closure__)
    code = _forwarding_code(inspect.signature(bare))
    # TorchScript reads the source of ``model``, but looks for its names in these globals.
    function = types.FunctionType(
        code, model.__globals__, None, model.__defaults__, (types.CellType(target),)
    )
    function.__kwdefaults__ = model.__kwdefaults__
    return function


@functools.cache
def _forwarding_code(signature: inspect.Signature) -> types.CodeType:
    passed = [
        f"{name}={name}"
        if each.kind is Parameter.KEYWORD_ONLY
        else _STARS.get(each.kind, "") + name
        for name, each in signature.parameters.items()
    ]
    source = f"lambda _target: lambda {str(signature)[1:-1]}: _target({', '.join(passed)})"
    return traced_code(eval(compile(source, "<torch_overrides>", "eval"))(None).__code__)
