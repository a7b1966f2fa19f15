"""Check that torch has every function and class that an override's code names.

The names are read from our own source, so there is no list to keep in step with it. A name that
only some releases have is one that the same file asks for with ``hasattr`` or ``getattr``.
"""

from __future__ import annotations

import ast
import collections
import functools
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from .patcher import Incompatible


class Names(NamedTuple):
    """What one of our files uses."""

    our_modules: set[str]
    paths: set[tuple[str, ...]]
    """Torch's modules, each followed by the attributes that lead from it to something."""
    called: set[str]
    """The private methods that are called, on objects of whatever class."""
    defined: set[str]
    """The methods and attributes of the file's own classes."""


def require_names_used_by(module: str) -> None:
    """Raise ``Incompatible`` if torch lacks a name that ``module``, or what it imports, uses."""
    files = [names_in(name) for name in modules_used_by(module)]
    paths = sorted(set().union(*(file.paths for file in files)))
    classes = {found for path in paths for found in _follow(path) if isinstance(found, type)}
    classes.update(_classes_in_torch())
    ours = set().union(*(file.defined for file in files))
    for name in sorted(set().union(*(file.called for file in files)) - ours):
        if not any(name in vars(base) for cls in classes for base in cls.__mro__):
            raise Incompatible(f"torch's method {name} is missing")


def _classes_in_torch() -> Iterator[type]:
    """Yield the classes whose objects our code meets without naming them."""
    for name, module in list(sys.modules.items()):
        if name == "torch._C" or name.startswith("torch.distributed.fsdp"):
            yield from (value for value in vars(module).values() if isinstance(value, type))


def modules_used_by(module: str) -> list[str]:
    found = [module]
    for name in found:
        found += sorted(names_in(name).our_modules.difference(found))
    return found


def _follow(path: tuple[str, ...]) -> Iterator[object]:
    """Yield what each step of ``path`` leads to, for as long as that is a module or a class."""
    found = sys.modules[path[0]]
    for depth, step in enumerate(path[1:], start=2):
        if not (inspect.ismodule(found) or inspect.isclass(found)):
            return
        if not hasattr(found, step):
            raise Incompatible(f"{'.'.join(path[:depth])} is missing")
        found = getattr(found, step)
        yield found


@functools.cache
def names_in(name: str) -> Names:
    module = sys.modules[name]
    tree = ast.parse(Path(module.__file__ or "").read_bytes())
    nodes: dict[type, list[Any]] = collections.defaultdict(list)
    for node in ast.walk(tree):
        nodes[type(node)].append(node)
    roots = dict(_global_names(module, tree))
    optional, called = set(), set()
    for call in nodes[ast.Call]:
        if getattr(call.func, "id", None) in ("hasattr", "getattr"):
            optional.add(getattr(call.args[1], "value", None))
        elif isinstance(call.func, ast.Attribute) and _path_of(call.func, roots) is None:
            called.add(call.func.attr)
    paths = filter(
        None, (*roots.values(), *(_path_of(node, roots) for node in nodes[ast.Attribute]))
    )
    return Names(
        our_modules={each for node in nodes[ast.ImportFrom] for each in _ours(node, module)},
        paths={path for path in paths if path[0].startswith("torch") and optional.isdisjoint(path)},
        called={each for each in called - optional if re.fullmatch("_[^_].*", each)},
        defined={member for cls in nodes[ast.ClassDef] for member in _members_of(cls)},
    )


def _global_names(module: ModuleType, tree: ast.Module) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield the path of each global that is a module, or was imported from another package."""
    for alias, value in vars(module).items():
        if inspect.ismodule(value) and not value.__name__.startswith("torch_overrides"):
            yield alias, (value.__name__,)
    for node in tree.body:
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            for each in node.names:
                if not inspect.ismodule(vars(module)[each.asname or each.name]):
                    yield each.asname or each.name, (node.module, each.name)


def _ours(node: ast.ImportFrom, module: ModuleType) -> set[str]:
    """Return the modules of this package that an import statement names."""
    if not node.level:
        return set()
    source = importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__)
    names = (source, *(f"{source}.{each.name}" for each in node.names))
    return {name for name in names if name in sys.modules}


def _members_of(cls: ast.ClassDef) -> Iterator[str]:
    for node in ast.walk(cls):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr


def _path_of(node: ast.AST, roots: dict[str, tuple[str, ...]]) -> tuple[str, ...] | None:
    """Return the path of a dotted name that starts at one of ``roots``, and None for others."""
    if isinstance(node, ast.Attribute) and (start := _path_of(node.value, roots)):
        return (*start, node.attr)
    return roots.get(node.id) if isinstance(node, ast.Name) else None
