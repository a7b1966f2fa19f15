"""Send a module's call, or one of its methods, through a handler.

An *interceptor* is a bound method that hides one of the module's own, and calls
``handler(module, body, tensors)``. ``tensors`` lists the arguments that hold tensors, and
``body(tensors)`` runs the hidden method with those in their places. So a handler can unshard
weights, and move or cast the inputs, without knowing the method's signature.

To intercept ``module(...)`` itself, hooks included, the module gets its own ``_call_impl``. Copies
and pickles of the module get no interceptor, and compiled code passes through it.
"""

from __future__ import annotations

import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator
from inspect import Parameter
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..patching.activation import ACTIVATION
from ..patching.patcher import Function, traced, traced_code
from .tensors import call_with_tensors_apart, is_tracing
from .units import Body, Unit, UnitRef

Handler = Callable[[nn.Module, Body, list[object]], object]

_CALL_HANDLER = "_overrides_call_handler"
_intercepted: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
"""The modules that have interceptors, by id, so that ``revert()`` can find them."""
_STARS: dict[object, str] = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}
FORWARD_TABLES = ("_forward_pre_hooks", "_forward_hooks")
TABLES = (
    *FORWARD_TABLES,
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_SHARDING_CODE = ("torch_overrides.", "torch.distributed.fsdp._fully_shard.")


class _CallHandler:
    """The handler of one module's call."""

    def __init__(self, handler: Handler, owner: UnitRef | None) -> None:
        self.handler, self.owner = handler, owner

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # for a class that copies its ``__dict__`` by itself


@traced
def _call_impl(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    call = type(module)._call_impl
    if is_tracing() or (found := module.__dict__.get(_CALL_HANDLER)) is None:
        return call(module, *args, **kwargs)
    if (owner := found.owner) and (owner.unit is None or owner.unit.calls.can_run_directly()):
        return call(module, *args, **kwargs)
    return call_with_tensors_apart(found.handler, module, call.__get__(module), args, kwargs)


class Interception(NamedTuple):
    """What an interceptor's function carries as its attribute ``interception``."""

    function: Function
    handler: Handler
    previous: object
    """What the module's ``__dict__`` had under the method's name before, if anything."""


ALWAYS_HANDLED: list[Handler] = []
"""The handlers that compiled code calls too, at the price of a graph break."""


def _make_function(name: str, shown: Function, handler: Handler, hidden: Function) -> Function:
    """Make an interceptor's function. It holds no module, so it is right for a copy too.

    ``hidden(module, ...)`` calls the hidden method. ``shown`` is what introspection is to see.
    """

    @traced
    def function(module: nn.Module, /, *args: object, **kwargs: object) -> object:
        if is_tracing() and handler not in ALWAYS_HANDLED:
            return hidden(module, *args, **kwargs)
        found = module.__dict__.get(_CALL_HANDLER)
        unit = found and found.handler is handler and found.owner and found.owner.unit
        if unit and unit.calls.can_run_directly():  # the usual case, in the unit's own call
            return hidden(module, *args, **kwargs)
        method = functools.partial(hidden, module)
        return call_with_tensors_apart(handler, module, method, args, kwargs)

    if not name.startswith("_") and inspect.isfunction(shown):
        function = _with_parameters_of(shown, function)
    functools.update_wrapper(function, shown).__name__ = name
    return function


class ClassInterceptor:
    """Intercepts a method that a class of FSDP's inherits, which leaves its modules unmarked."""

    def __init__(self, cls: type, name: str, handler: Handler) -> None:
        self._cls, self._name, self._handler = cls, name, handler
        self._functions: dict[Function, Function] = {}

    def __get__(self, module: Any, cls: type) -> Function:
        if is_tracing() and module is not None:
            # Compiled code would pass through the interceptor, whose cache torch 2.9 cannot trace.
            return getattr(super(self._cls, module), self._name)
        hidden = getattr(super(self._cls, cls), self._name)  # the user may replace it at any time
        if module is None:
            return hidden
        if hidden not in self._functions:
            function = _make_function(self._name, hidden, self._handler, hidden)
            self._functions[hidden] = function
        return types.MethodType(self._functions[hidden], module)


def intercept_call(module: nn.Module, handler: Handler, owner: UnitRef | None = None) -> None:
    """Send ``module(...)`` through ``handler``, except inside the forward of the unit ``owner``."""
    _bind(module, "_call_impl", _call_impl)
    set_owner(module, handler, owner)


def set_owner(module: nn.Module, handler: Handler, owner: UnitRef | None) -> None:
    """Name the owner of a module that FSDP2's own hooks unshard, for a call of its ``forward``."""
    _bind(module, "__getstate__", __getstate__)
    vars(module)[_CALL_HANDLER] = _CallHandler(handler, owner)


def owner_of(module: nn.Module) -> Unit | None:
    found = vars(module).get(_CALL_HANDLER)
    return found.owner.unit if found and found.owner else None


def stop_intercepting_call(module: nn.Module) -> None:
    vars(module).pop("_call_impl", None)
    vars(module).pop(_CALL_HANDLER, None)


def intercept(module: nn.Module, name: str, handler: Handler) -> None:
    """Send ``module.name(...)`` through ``handler``, in place of any earlier one."""
    stop_intercepting(module, name)
    method, previous = getattr(module, name), vars(module).get(name)
    # A wrapper may only forward the look-up to the module inside it.
    is_the_classes = previous is None and inspect.isfunction(getattr(type(module), name, None))

    def hidden(module: nn.Module, /, *args: object, **kwargs: object) -> object:
        if is_the_classes:  # the class is looked up each time, since sharding changes it
            return getattr(type(module), name)(module, *args, **kwargs)
        return method(*args, **kwargs)

    if is_the_classes:
        shown, method = method.__func__, None
    else:
        shown = method.__func__ if inspect.ismethod(method) else _taking_a_module(method)
    function: Any = _make_function(name, shown, handler, hidden)
    function.interception = Interception(function, handler, previous)
    _bind(module, name, function)


def _taking_a_module(method: Function) -> Function:
    """Return a function that, once it is bound, has the signature of the callable ``method``."""
    function: Any = functools.wraps(method)(
        lambda _module, /, *args, **kwargs: method(*args, **kwargs)
    )
    module = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
    signature = inspect.signature(method)
    function.__signature__ = signature.replace(parameters=[module, *signature.parameters.values()])
    return function


def interceptors_of(attributes: dict[str, Any]) -> dict[str, Interception]:
    """Return the intercepted methods among a module's attributes."""
    found = {}
    for name, method in attributes.items():
        if type(method) is types.MethodType:
            # functools.wraps hands the attribute on to another library's wrapper.
            interception = getattr(method, "interception", None)
            if interception is not None and interception.function is method.__func__:
                found[name] = interception
    return found


def stop_intercepting(module: nn.Module, name: str) -> None:
    remove_interceptors(vars(module), only=name)


def remove_interceptors(attributes: dict[str, Any], only: str | None = None) -> None:
    for name, method in interceptors_of(attributes).items():
        if only in (None, name):
            del attributes[name]
            if method.previous is not None:
                attributes[name] = method.previous
    if only is None:
        for name in ("_call_impl", "__getstate__", _CALL_HANDLER):
            attributes.pop(name, None)


def __getstate__(module: nn.Module) -> object:
    """Leave the interceptors out of copies and pickles."""
    state = type(module).__getstate__(module)
    if isinstance(state, dict):
        state = dict(state)
        remove_interceptors(state)
    return state


def _bind(module: nn.Module, name: str, function: Function) -> None:
    vars(module)[name] = types.MethodType(function, module)
    vars(module)["__getstate__"] = types.MethodType(__getstate__, module)
    _intercepted[id(module)] = module
    if _remove_all not in ACTIVATION.later_changes:
        ACTIVATION.later_changes.on_revert(_remove_all)
        ACTIVATION.later_changes.on_revert(register_module_module_registration_hook(_attach).remove)


def _remove_all() -> None:
    while _intercepted:
        remove_interceptors(vars(_intercepted.popitem()[1]))


@traced
def _attach(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """Follow an intercepted module into a new parent. Torch calls this for every submodule."""
    if is_tracing() or module is None or "__getstate__" not in vars(module):
        return
    if id(module) not in _intercepted:  # it was made from the ``__dict__`` of one that is
        for attribute in ("_call_impl", "__getstate__", *interceptors_of(vars(module))):
            if type(method := vars(module).get(attribute)) is types.MethodType:
                vars(module)[attribute] = types.MethodType(method.__func__, module)
        _intercepted[id(module)] = module
    found = vars(module).get(_CALL_HANDLER)
    if name == "_orig_mod" and found is not None and "_call_impl" in vars(module):
        # torch.compile's wrapper traces the module's call, and so goes past its interceptor.
        intercept_call(parent, found.handler, found.owner)


def _with_parameters_of(model: Function, target: Function) -> Function:
    """Return a function that takes what ``model`` takes, and passes it on to ``target``.

    ``functools.wraps`` is not enough: trainers choose the columns of a batch by ``forward``'s
    ``__code__.co_varnames`` or ``inspect.getfullargspec``, and neither looks through a wrapper.
    """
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


# Telling the hooks that sharding added to a module from the user's own


def function_of(hook: Function) -> Function:
    return getattr(hook, "func", hook)  # a functools.partial has no name of its own


def sharding_hooks(
    module: nn.Module, tables: tuple[str, ...] = TABLES
) -> Iterator[tuple[dict[int, Any], int]]:
    """Yield the table and the key of each hook that fully_shard or this package put there."""
    for table in (getattr(module, name) for name in tables):
        for key, hook in list(table.items()):
            if _source_of(hook).startswith(_SHARDING_CODE):
                yield table, key


def _source_of(hook: Function) -> str:
    """Return the name of the Python module that defines ``hook``."""
    return getattr(function_of(hook), "__module__", None) or ""
