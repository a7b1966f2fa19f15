"""Apply, revert and report the overrides, without importing torch early."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re
import sys
import warnings
from dataclasses import dataclass
from types import ModuleType

import wrapt

from _torch_overrides_switch import read_switch

from .catalog import FSDP, NEWEST_TESTED_TORCH, OLDEST_TORCH, OVERRIDES, Override
from .patcher import Incompatible, Patcher
from .probes import require_names_used_by
from .settings import DISABLE, disabled_names, timeout_seconds, warn_of_unknown_variables

_REMEDY = (
    "Use torch {}.{} to {}.{} built with torch.distributed, or update torch_overrides; "
    "TORCH_OVERRIDES=0 turns it off."
).format(*OLDEST_TORCH, *NEWEST_TESTED_TORCH)


@dataclass(frozen=True)
class OverrideStatus:
    """Where one override stands.

    ``state`` is ``"active"``, ``"pending"`` (its library is not imported yet),
    ``"absent"`` (nothing to fix here),
    ``"unsupported"`` or ``"off"``. ``reason`` says why it is not active.
    """

    state: str
    reason: str = ""

    @property
    def active(self) -> bool:
        return self.state == "active"


class Activation:
    """Everything that this process knows about which overrides are in place."""

    def __init__(self) -> None:
        self.patchers: dict[str, Patcher] = {}
        self.later_changes = Patcher()
        """What public functions have changed since the overrides applied. ``revert`` undoes it
        first, while the overrides are still in place."""
        self.warned: set[str] = set()
        self._wanted = False
        self._disabled: set[str] = set()
        self._is_imported: dict[str, bool] = {}
        self._decided: dict[str, OverrideStatus] = {}

    def apply(self, strict: bool) -> None:
        self._disabled = disabled_names([override.name for override in OVERRIDES])
        warn_of_unknown_variables()
        timeout_seconds()  # warns of a bad value now, and not hours into the job
        if strict:
            self._wanted = False  # so that the import hooks do not warn of what is raised below
            import_fsdp()
        for name in ("torch", *(name for override in OVERRIDES for name in override.triggers)):
            if name not in self._is_imported:
                self._is_imported[name] = False
                wrapt.register_post_import_hook(functools.partial(self._on_import, name), name)
        self._wanted = True
        self._apply_ready(warn=not strict)
        if strict and (problems := self._problems()):
            raise RuntimeError(problems)

    def revert(self) -> None:
        self._wanted = False
        self.later_changes.revert()
        while self.patchers:
            self.patchers.popitem()[1].revert()
        self._decided.clear()

    def status_of(self, override: Override) -> OverrideStatus:
        if override.name in self._decided:
            return self._decided[override.name]
        if not self._wanted:
            return OverrideStatus("off", "turned off by TORCH_OVERRIDES or revert(); call apply()")
        pending = OverrideStatus("pending", f"{self._awaited(override)} has not been imported")
        return self._turned_off(override) or pending

    def is_active(self, name: str) -> bool:
        return name in self.patchers

    def _turned_off(self, override: Override) -> OverrideStatus | None:
        """Return an "off" status if the user disabled ``override`` or what it needs, else None."""
        if override.name in self._disabled:
            return OverrideStatus("off", f"turned off by {DISABLE}")
        for need in override.needs:
            choices = [other for other in OVERRIDES if other.name in need.split(" or ")]
            off = [choice for choice in choices if self._turned_off(choice)]
            # Before the imports, another choice is not working yet, but may still come to work.
            is_final = off == choices or self._awaited(override) is None
            if off and is_final and not any(self.is_active(choice.name) for choice in choices):
                return OverrideStatus("off", f"it needs {need}; see {DISABLE}")
        return None

    def _awaited(self, override: Override) -> str | None:
        """Return a module that must still be imported before ``override`` applies, if any."""
        if not any(map(self.is_imported, override.triggers)):
            return override.triggers[0]
        return None if self.is_imported(FSDP) else FSDP

    def is_imported(self, name: str) -> bool:
        """Return whether the import of ``name``, a trigger in the catalog, has finished."""
        return self._is_imported.get(name, False)

    def _on_import(self, name: str, _module: ModuleType) -> None:
        self._is_imported[name] = True
        for override in OVERRIDES:
            if name in override.triggers and override.name in self.patchers:
                self.patchers.pop(override.name).revert()
                del self._decided[override.name]
        if self._wanted:
            self._apply_ready(warn=True)

    def _apply_ready(self, warn: bool) -> None:
        """Decide on each override whose modules have been imported, and install it if it fits."""
        if not (self._is_imported["torch"] or self.is_imported(FSDP)):
            return
        torch = sys.modules["torch"]
        problem = _torch_problem(torch)
        for override in OVERRIDES:
            if override.name in self._decided:
                continue
            if problem:
                self._decided[override.name] = OverrideStatus("unsupported", problem)
            elif self._awaited(override) is None:
                self._decided[override.name] = self._install(override)
        if warn and (problems := self._problems()):
            self._warn_once(problems)
        elif self.patchers and _release(torch) > NEWEST_TESTED_TORCH:
            self._warn_once(
                f"torch_overrides has not been tested on torch {torch.__version__}. Its overrides "
                "still fit and are active; `python -m torch_overrides check` tests them."
            )

    def _install(self, override: Override) -> OverrideStatus:
        if override.exists_if and not _exists(override.exists_if):
            return OverrideStatus("absent", f"this torch has no {override.exists_if}")
        if off := self._turned_off(override):
            return off
        for need in override.needs:
            if not any(map(self.is_active, need.split(" or "))):
                return OverrideStatus("unsupported", f"it needs {need}")
        if override.only_with and not read_switch(override.only_with):
            return OverrideStatus("off", f"it is for debugging; set {override.only_with}=1")
        patcher = Patcher(override.name)
        try:
            install = pkgutil.resolve_name(f"{__name__.partition('.')[0]}.{override.installer}")
            require_names_used_by(install.__module__)
            install(patcher)
        except Exception as error:  # whatever changed in torch, the user's import must succeed
            patcher.revert()
            reason = str(error) if isinstance(error, Incompatible) else repr(error)
            return OverrideStatus("unsupported", reason)
        self.patchers[override.name] = patcher
        return OverrideStatus("active")

    def _problems(self) -> str:
        """Return a message that lists the unsupported overrides; empty if there are none."""
        names_by_reason: dict[str, list[str]] = {}
        for name, found in self._decided.items():
            if found.state == "unsupported":
                names_by_reason.setdefault(found.reason, []).append(name)
        listed = "; ".join(f"{', '.join(names)} ({why})" for why, names in names_by_reason.items())
        return listed and f"torch_overrides left these overrides off: {listed}. {_REMEDY}"

    def _warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, stacklevel=2)


ACTIVATION = Activation()


def apply(strict: bool = False) -> None:
    """Activate every override, each as soon as its library is imported.

    An override that does not fit the installed torch stays off, with a warning.
    ``strict=True`` imports FSDP now and raises ``RuntimeError`` instead.
    """
    ACTIVATION.apply(strict)


def revert() -> None:
    """Put back every object that was replaced. Call it between training steps."""
    ACTIVATION.revert()


def status() -> dict[str, OverrideStatus]:
    """Return each override's status by name. Imports nothing."""
    return {override.name: ACTIVATION.status_of(override) for override in OVERRIDES}


def require_active(name: str, caller: str) -> None:
    """Refuse a public call that would be wrong without the override ``name``."""
    if not ACTIVATION.is_active(name):
        found = status()[name]
        raise RuntimeError(
            f"torch_overrides.{caller} needs the override {name}, which is {found.state}: "
            f"{found.reason}."
        )


def import_fsdp() -> None:
    """Import FSDP if this torch can provide it."""
    if not _torch_problem(importlib.import_module("torch")):
        importlib.import_module(FSDP)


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
