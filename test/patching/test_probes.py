"""On a torch that lacks a private function, class or method that we use, the overrides say so.

The probes read our source. These tests read our bytecode, so that the two share no blind spot.
"""

import contextlib
import dis
import inspect
import sys
from pathlib import Path
from types import CodeType

import pytest
import torch._dynamo
import torch.distributed.checkpoint.state_dict  # noqa: F401  (so that its overrides apply)

import torch_overrides
from torch_overrides.patching.activation import ACTIVATION
from torch_overrides.patching.catalog import OVERRIDES

pytestmark = pytest.mark.standalone

NOT_NEEDED = {
    "_ExecOrderData": "named in an annotation only",
    "_StateDictInfo": "named in an annotation only",
    "_parameters": "an attribute of a module, named like a function elsewhere in torch",
    "_handle": "an attribute of a unit, named like a function elsewhere in torch",
    "_reconstruct": "the copy module's, named like a function in torch",
    "_reset_iter_state": "only some releases have it, and we do without",
    "_sequence_nr": "autograd's nodes have it from classes that cannot be changed",
}
IMMUTABLE_TYPE, HEAP_TYPE = 1 << 8, 1 << 9  # CPython's flags


@pytest.fixture(autouse=True)
def _with_every_override(monkeypatch):
    monkeypatch.setenv("TORCH_OVERRIDES_CHECK_RANKS", "1")
    torch_overrides.revert()
    torch_overrides.apply(strict=True)
    yield
    monkeypatch.undo()
    torch_overrides.revert()
    torch_overrides.apply(strict=True)


def modules_in(package):
    return [each for name, each in list(sys.modules.items()) if name.split(".")[0] == package]


def instructions(code):
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from instructions(inner)


def private_names_that_we_use():
    """What our code imports, looks up or wraps, but for our own methods and attributes."""
    used, ours = set(), set()
    for module in modules_in("torch_overrides"):
        if "selfcheck" in module.__name__ or "integrations" in module.__name__:
            continue
        for each in instructions(compile(Path(module.__file__).read_bytes(), "", "exec")):
            if each.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
                used.add(each.argval)
            elif each.opname == "STORE_ATTR":
                ours.add(each.argval)
        for cls in vars(module).values():
            if isinstance(cls, type) and cls.__module__ == module.__name__:
                ours.update(vars(cls))
    wrapped = {
        symbol.rpartition(".")[2]
        for override in OVERRIDES
        for symbol in override.wraps.split()
        if override.name in ACTIVATION.patchers and not symbol.endswith("†")
    }
    names = (used - ours) | wrapped
    return {name for name in names if name.startswith("_") and not name.startswith("__")}


def definitions_in_torch(names):
    """Map each name that is a function or class to the modules and classes that have it."""
    modules = [each for each in modules_in("torch") if inspect.ismodule(each)]
    classes = {
        id(value): value
        for module in modules
        for value in vars(module).values()
        if issubclass(type(value), type)
        and str(value.__module__).startswith("torch")
        and value.__flags__ & (HEAP_TYPE | IMMUTABLE_TYPE) == HEAP_TYPE
    }
    found = {}
    for owner in (*modules, *classes.values()):
        for name in names.intersection(vars(owner)):
            value = vars(owner)[name]
            if inspect.isroutine(value) or inspect.isclass(value):
                found.setdefault(name, []).append(owner)
    return found


def is_noticed(name, owners):
    """Take the name out of all of torch, as a release that renames it would."""
    torch_overrides.revert()
    with contextlib.ExitStack() as stack:
        for owner in owners:
            stack.callback(setattr, owner, name, vars(owner)[name])
            delattr(owner, name)
        stack.callback(torch_overrides.revert)
        try:
            torch_overrides.apply(strict=True)
        except RuntimeError as error:
            return name in str(error)
    return False


@pytest.mark.parametrize("name", ["_post_forward", "_call_impl", "_get_sequence_nr"])
def test_a_missing_function_leaves_its_override_off(name):
    assert is_noticed(name, definitions_in_torch({name})[name])


@pytest.mark.slow
def test_each_private_name_is_probed():
    names = private_names_that_we_use()
    torch_overrides.revert()
    definitions = definitions_in_torch(names.difference(NOT_NEEDED))
    assert len(definitions) > 40
    assert [name for name in sorted(definitions) if not is_noticed(name, definitions[name])] == []
