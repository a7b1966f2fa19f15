"""Run the checks early in training, and not again until something changes."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ...core.compile import is_compiling, is_tracing, traced
from ...core.module_hooks import has_users_pre_hooks
from ...core.passes import FORWARDS, WATCHERS, Watcher
from ...core.registry import UNITS
from ...core.unit import Unit
from ...core.weights import weight_of
from ...patching.category import MistakeWarning
from ...patching.patcher import Patcher
from . import checks
from .arguments import Call
from .ties import explain_failures_of_ties
from .unsharded import PLAIN_MODELS, unowned

Subject = TypeVar("Subject")
_TIMES = 2
"""The first step may be a library's own, with zeros for gradients, to create optimizer state."""

_told: weakref.WeakKeyDictionary[Any, set[object]] = weakref.WeakKeyDictionary()
"""The checks that have warned, by optimizer or by a model's outermost unit."""


def install(patcher: Patcher) -> None:
    units = _FirstForwards()
    WATCHERS.append(units)
    patcher.on_revert(lambda: WATCHERS.remove(units))
    patcher.on_revert(_stop_checking_calls)

    @functools.cache  # a process with no unit pays nothing
    def hook_into_steps() -> None:
        patcher.on_revert(register_optimizer_step_post_hook(_after_step).remove)
        patcher.on_revert(register_module_module_registration_hook(_when_attached).remove)

    def start_checking(unit: Unit) -> None:
        hook_into_steps()
        units.unchecked.add(unit)
        unit.calls_to_check, unit.check_call = {False: _TIMES, True: _TIMES}, _check_call

    patcher.on_revert(UNITS.subscribe(start_checking))


def _run(
    some_checks: Iterable[Callable[[Subject], str | None]], subject: Subject, owner: object
) -> None:
    """Warn once for each check and owner."""
    for check in some_checks:
        if check not in _told.get(owner, ()) and (message := check(subject)) is not None:
            _told.setdefault(owner, set()).add(check)  # first, since the warning may be an error
            warnings.warn(f"torch_overrides: {message}", MistakeWarning, stacklevel=1)


def _outermost(unit: Unit) -> Unit:
    return (unit, *unit.ancestors())[-1]


class _FirstForwards(Watcher):
    """An optimizer that steps from a gradient hook never does, so these cannot wait for a step."""

    def __init__(self) -> None:
        self.unchecked: weakref.WeakSet[Unit] = weakref.WeakSet()

    def refresh(self, units: list[Unit], purpose: str) -> None:
        is_training = torch.is_grad_enabled() and purpose in FORWARDS
        if not is_training or not self.unchecked:
            return
        for unit in [each for each in units if each in self.unchecked]:
            self.unchecked.remove(unit)
            explain_failures_of_ties(unit)
            _run(checks.UNIT_CHECKS, unit, _outermost(unit))


def _check_call(unit: Unit, given: Any, received: Any, output: object) -> None:
    unit.calls_to_check[torch.is_grad_enabled()] -= 1
    if not any(map(has_users_pre_hooks, unit.modules)):  # which may replace the arguments
        _run(checks.CALL_CHECKS, Call(unit, given, received, output), _outermost(unit))


def _stop_checking_calls() -> None:
    for unit in UNITS.all():
        unit.calls_to_check = {False: 0, True: 0}


class _Progress:
    """How far one optimizer has been checked, with these parameters."""

    def __init__(self, optimizer: Optimizer, fingerprint: list[int]) -> None:
        self.fingerprint, self.steps_left = fingerprint, _TIMES
        self.without_gradient = unowned(optimizer)
        """Any of these may be unfrozen later."""


_progress: weakref.WeakKeyDictionary[Optimizer, _Progress] = weakref.WeakKeyDictionary()


@traced
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    """After the step, since a closure computes the gradients inside it."""
    if is_compiling():
        return
    fingerprint = [UNITS.count_added]
    for group in optimizer.param_groups:
        fingerprint.append(len(group["params"]))
    progress = _progress.get(optimizer)
    if progress is None or progress.fingerprint != fingerprint:
        progress = _progress[optimizer] = _Progress(optimizer, fingerprint)
    is_due = progress.steps_left > 0
    for param in progress.without_gradient:
        is_due |= param.grad is not None
    if is_due:
        progress.steps_left -= 1
        progress.without_gradient = [
            each for each in progress.without_gradient if each.grad is None
        ]
        _check_optimizer(optimizer)


def _check_optimizer(optimizer: Optimizer) -> None:
    _run(checks.OPTIMIZER_CHECKS, optimizer, optimizer)
    params = (param for group in optimizer.param_groups for param in group["params"])
    for unit in dict.fromkeys(weight.unit for weight in map(weight_of, params) if weight):
        _run(checks.UNIT_CHECKS, unit, _outermost(unit))  # a hook may have come since its forward


@traced
def _when_attached(_parent: nn.Module, _name: str, module: nn.Module | None) -> None:
    if not is_tracing():
        PLAIN_MODELS.note_attached(module)
