"""Replace, rebind and restore attributes. Knows nothing of FSDP."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any

Function = Callable[..., Any]

TRACED_MODULES = {__name__}
"""See ``traced``. This file is among them, since every wrapper is reached through it."""
TRACED_CODE: list[CodeType] = []
CODE_LISTENERS: list[Callable[[CodeType], None]] = []


class Incompatible(Exception):
    """The code to be patched is not what the patch was written for."""


def require(owner: Any, name: str, *, takes: Iterable[str] = (), uses: Iterable[str] = ()) -> None:
    """Raise ``Incompatible`` unless the function ``owner.name`` is as a patch expects it.

    Its first parameters must be ``takes``, and its code must mention the names in ``uses``.
    """
    label = f"{owner.__name__}.{name}"
    if not hasattr(owner, name):
        raise Incompatible(f"{label} is missing")
    function = inspect.unwrap(getattr(owner, name))
    expected = list(takes)
    if expected:
        found = list(inspect.signature(function).parameters)
        if found[: len(expected)] != expected:
            raise Incompatible(f"{label} takes ({', '.join(found)}), not ({', '.join(expected)})")
    for used in uses:
        if used not in function.__code__.co_names:
            raise Incompatible(f"{label} no longer uses {used}")


class Patcher:
    """Records changes so that they can be undone together, newest first."""

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.symbols: list[str] = []
        self._undo: list[Callable[[], object]] = []
        self._is_reverted = False

    def wrap(
        self,
        owner: Any,
        name: str,
        make_wrapper: Callable[[Function], Function],
        *,
        takes: Iterable[str] = (),
        uses: Iterable[str] = (),
        rebind_in: str | None = None,
    ) -> None:
        """Replace ``owner.name`` with ``make_wrapper(original)``.

        Modules whose name starts with ``rebind_in`` and that imported the
        function by name get the wrapper too.
        """
        require(owner, name, takes=takes, uses=uses)
        if name not in vars(owner):
            raise Incompatible(f"{owner.__name__}.{name} has moved to a base class")
        stored, original = vars(owner)[name], getattr(owner, name)
        ours = make_wrapper(original)

        @functools.wraps(original)
        def wrapper(*args: object, **kwargs: object) -> object:
            # Another library may wrap this in turn, and so go on calling it after a revert.
            if self._is_reverted:
                return original(*args, **kwargs)
            return ours(*args, **kwargs)

        self.replace(
            owner, name, staticmethod(wrapper) if isinstance(stored, staticmethod) else wrapper
        )
        if rebind_in is not None:
            _rebind(rebind_in, name, original, wrapper)
            # Modules imported in the meantime hold the wrapper as well.
            self.on_revert(lambda: _rebind("", name, wrapper, original))

    def wrap_in_place(
        self, module: ModuleType, name: str, make_wrapper: Callable[[Function], Function]
    ) -> None:
        """As ``wrap``, for a decorated function that users hold under names of their own.

        Replacing the name would miss an alias, a default argument or a ``functools.partial`` from
        before. So the function inside the decorator is replaced, which every reference calls.
        """
        decorated = getattr(module, name)
        inner = getattr(decorated, "__wrapped__", None)
        cells = [cell for cell in decorated.__closure__ or () if cell.cell_contents is inner]
        if inner is None or not cells:  # older releases do not decorate it
            self.wrap(module, name, make_wrapper, rebind_in="")
            return
        cells[0].cell_contents = make_wrapper(inner)
        self.on_revert(lambda: setattr(cells[0], "cell_contents", inner))
        self.symbols.append(f"{module.__name__.rpartition('.')[2]}.{name}")

    def replace(self, owner: Any, name: str, value: object) -> None:
        """Set an attribute that ``owner`` itself has to ``value``, until ``revert``."""
        stored = vars(owner)[name]
        setattr(owner, name, value)

        def restore() -> None:
            if vars(owner).get(name) is value:  # another library's later replacement stays
                setattr(owner, name, stored)

        self.on_revert(restore)
        self.symbols.append(f"{owner.__name__.rpartition('.')[2]}.{name}")

    def add(self, owner: type, name: str, value: object) -> None:
        """Give a class its own version of an attribute that it inherits."""
        if name in vars(owner):
            raise Incompatible(f"{owner.__name__}.{name} is no longer inherited")
        setattr(owner, name, value)

        def remove() -> None:
            if vars(owner).get(name) is value:
                delattr(owner, name)

        self.on_revert(remove)
        self.symbols.append(f"{owner.__name__}.{name}")

    def __contains__(self, undo: Callable[[], object]) -> bool:
        return undo in self._undo

    def on_revert(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def revert(self) -> None:
        while self._undo:
            self._undo.pop()()
        self.symbols.clear()
        self._is_reverted = True


@contextlib.contextmanager
def temporarily(owner: object, *, why: str, **attributes: object) -> Iterator[None]:
    """Set ``attributes`` in ``owner.__dict__`` within the context. ``why`` is for the reader."""
    own = owner.__dict__
    saved = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(saved)


def do_nothing(*_args: object, **_kwargs: object) -> None:
    """Replaces a hook or a method that must not run for a while."""


def traced(function: Function) -> Function:
    """Mark a function that compiled code may call, and whose graph it must not break.

    Dynamo then traces into its file, but compiles no function of it that eager code calls.
    """
    TRACED_MODULES.add(function.__module__)
    return function


def traced_code(code: CodeType) -> CodeType:
    """As ``traced``, for code that was made while the program runs."""
    TRACED_CODE.append(code)
    for listener in CODE_LISTENERS:
        listener(code)
    return code


def _rebind(prefix: str, name: str, old: object, new: object) -> None:
    """Replace the global ``name`` where it is ``old``, in the modules named ``prefix*``."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(prefix) and issubclass(type(module), type(sys)):
            # Not vars(): that would make a lazily loaded module load.
            namespace = object.__getattribute__(module, "__dict__")
            if namespace.get(name) is old:
                namespace[name] = new
