"""Apply, revert and report the overrides, without importing torch early."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import wrapt

from ._catalog import FSDP, NEWEST_TESTED_TORCH, OLDEST_TORCH, OVERRIDES, Override
from ._patching import Misfit, Patcher
from ._settings import DISABLE, disabled_names, timeout_seconds

_REMEDY = (
    "Use torch {}.{} to {}.{} built with torch.distributed, or update torch_overrides; "
    "TORCH_OVERRIDES=0 turns it off."
).format(*OLDEST_TORCH, *NEWEST_TESTED_TORCH)


@dataclass(frozen=True)
class OverrideStatus:
    """Where one override stands.

    ``state`` is ``"active"``, ``"pending"`` (its library is not imported yet),
    ``"native"`` (torch has the fix itself), ``"absent"`` (nothing to fix here),
    ``"unsupported"`` or ``"off"``. ``reason`` says why it is not active.
    """

    state: str
    reason: str = ""

    @property
    def active(self) -> bool:
        return self.state == "active"


before_revert: list[Callable[[], None]] = []
"""Called by ``revert()`` while the overrides are still in place."""

_wanted = False
_disabled: set[str] = set()
_hooked: set[str] = set()
_imported: set[str] = set()
_decided: dict[str, OverrideStatus] = {}
_patchers: dict[str, Patcher] = {}
_warned: set[str] = set()


def apply(strict: bool = False) -> None:
    """Activate every override, each as soon as its library is imported.

    An override that does not fit the installed torch stays off, with a warning.
    ``strict=True`` imports FSDP now and raises ``RuntimeError`` instead.
    """
    global _wanted, _disabled
    _disabled = disabled_names([override.name for override in OVERRIDES])
    timeout_seconds()  # warns of a bad value now, and not hours into the job
    if strict:
        _wanted = False  # so that the import hooks do not warn of what is raised below
        import_fsdp()
    _register_hooks()
    _wanted = True
    _apply_ready(warn=not strict)
    if strict and (problems := _problems()):
        raise RuntimeError(problems)


def revert() -> None:
    """Put back every object that was replaced. Call it between training steps."""
    global _wanted
    _wanted = False
    for callback in before_revert:
        callback()
    while _patchers:
        _patchers.popitem()[1].revert()
    _decided.clear()


def status() -> dict[str, OverrideStatus]:
    """Return each override's status by name. Imports nothing."""
    return {override.name: _status_of(override) for override in OVERRIDES}


def is_working(name: str) -> bool:
    return name in _decided and _decided[name].state in ("active", "native")


def require_working(name: str, caller: str) -> None:
    """Refuse a public call that would be wrong without the override ``name``."""
    if not is_working(name):
        found = status()[name]
        raise RuntimeError(
            f"torch_overrides.{caller} needs the override {name}, which is {found.state}: "
            f"{found.reason}."
        )


def import_fsdp() -> None:
    """Import FSDP if this torch can provide it."""
    if not _torch_problem(importlib.import_module("torch")):
        importlib.import_module(FSDP)


def replaced_symbols() -> dict[str, list[str]]:
    return {name: list(patcher.symbols) for name, patcher in _patchers.items()}


def _status_of(override: Override) -> OverrideStatus:
    if override.name in _decided:
        return _decided[override.name]
    if _wanted:
        return _turned_off(override) or OverrideStatus(
            "pending", f"{_awaited(override)} has not been imported"
        )
    return OverrideStatus("off", "turned off by TORCH_OVERRIDES or revert(); call apply()")


def _turned_off(override: Override) -> OverrideStatus | None:
    """Say why, if the user disabled ``override`` or what it needs."""
    if override.name in _disabled:
        return OverrideStatus("off", f"turned off by {DISABLE}")
    for choices in _needs(override):
        off = {each.name for each in OVERRIDES if each.name in choices and _turned_off(each)}
        is_settled = off.issuperset(choices) or _awaited(override) is None
        if off and is_settled and not any(map(is_working, choices)):
            return OverrideStatus("off", f"it needs {' or '.join(choices)}; see {DISABLE}")
    return None


def _needs(override: Override) -> list[tuple[str, ...]]:
    """Return each need as the overrides that would meet it."""
    return [(name,) for name in override.needs] + [override.needs_one_of] * bool(
        override.needs_one_of
    )


def _awaited(override: Override) -> str | None:
    return next((name for name in (override.trigger, FSDP) if name not in _imported), None)


def _register_hooks() -> None:
    for name in dict.fromkeys(["torch", *(override.trigger for override in OVERRIDES)]):
        if name not in _hooked:
            _hooked.add(name)
            wrapt.register_post_import_hook(functools.partial(_on_import, name), name)


def _on_import(name: str, _module: ModuleType) -> None:
    _imported.add(name)
    if _wanted:
        _apply_ready(warn=True)


def _apply_ready(warn: bool) -> None:
    if "torch" not in _imported and FSDP not in _imported:
        return
    torch = sys.modules["torch"]
    problem = _torch_problem(torch)
    for override in OVERRIDES:
        if override.name in _decided:
            continue
        if problem:
            _decided[override.name] = OverrideStatus("unsupported", problem)
        elif _awaited(override) is None:
            _decided[override.name] = _install(override)
    if warn and (problems := _problems()):
        _warn_once(problems)
    elif _patchers and _release(torch) > NEWEST_TESTED_TORCH:
        _warn_once(
            f"torch_overrides has not been tested on torch {torch.__version__}. Its overrides "
            "still fit and are active; `python -m torch_overrides check` tests them."
        )


def _install(override: Override) -> OverrideStatus:
    if override.exists_if and not _exists(override.exists_if):
        return OverrideStatus("absent", f"this torch has no {override.exists_if}")
    if override.native_marker and _exists(override.native_marker):
        return OverrideStatus("native", "this torch has the fix from the patch series")
    if off := _turned_off(override):
        return off
    for choices in _needs(override):
        if not any(map(is_working, choices)):
            return OverrideStatus("unsupported", f"it needs {' or '.join(choices)}")
    patcher = Patcher()
    try:
        pkgutil.resolve_name(f"{__package__}.{override.installer}")(patcher)
    except Exception as error:  # whatever changed in torch, the user's import must succeed
        patcher.revert()
        return OverrideStatus(
            "unsupported", str(error) if isinstance(error, Misfit) else repr(error)
        )
    _patchers[override.name] = patcher
    return OverrideStatus("active")


def _exists(dotted_name: str) -> bool:
    """Look below the FSDP package by attribute, which never imports anything."""
    found: object = sys.modules[FSDP]
    for part in dotted_name.removeprefix(f"{FSDP}.").split("."):
        found = getattr(found, part, None)
    return found is not None


def _release(torch: ModuleType) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", str(torch.__version__))[:2])


def _torch_problem(torch: ModuleType) -> str:
    if _release(torch) < OLDEST_TORCH:
        return f"torch {torch.__version__} is too old"
    if not importlib.import_module("torch.distributed").is_available():
        return f"torch {torch.__version__} was built without torch.distributed"
    return ""


def _problems() -> str:
    names_by_reason: dict[str, list[str]] = {}
    for name, found in _decided.items():
        if found.state == "unsupported":
            names_by_reason.setdefault(found.reason, []).append(name)
    if not names_by_reason:
        return ""
    listed = "; ".join(f"{', '.join(names)} ({why})" for why, names in names_by_reason.items())
    return f"torch_overrides left these overrides off: {listed}. {_REMEDY}"


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=2)
