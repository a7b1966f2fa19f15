"""Run the checks early in training, and not again until something changes."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ...core.compile import is_compiling, is_tracing, traced
from ...core.module_hooks import has_users_pre_hooks
from ...core.passes import FORWARDS, WATCHERS, Watcher
from ...core.registry import UNITS
from ...core.tensors import parameters_of
from ...core.unit import Unit
from ...core.unit.weights import weight_of
from ...patching.category import MistakeWarning
from ...patching.patcher import Patcher
from . import checks
from .arguments import Call
from .models import PLAIN_MODELS
from .ties import explain_failures_of_ties

Subject = TypeVar("Subject")
_TIMES = 2
"""How many steps, or forwards in each grad mode, are checked. One is not enough: the first step may
be a library's own, with zeros for gradients, to create optimizer state."""

_PROGRESS = "_overrides_progress"
_warned_by_model: weakref.WeakKeyDictionary[Unit, set[object]] = weakref.WeakKeyDictionary()
"""The checks that have warned, by a model's outermost unit."""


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
        unit.forward.checks_left = {False: _TIMES, True: _TIMES}
        unit.forward.check_arguments = _check_call

    patcher.on_revert(UNITS.subscribe(start_checking))


def _run(
    some_checks: Iterable[Callable[[Subject], str | None]], subject: Subject, warned: set[object]
) -> None:
    """Run the checks that are not in ``warned`` on ``subject``, and add those that warn to it."""
    for check in some_checks:
        if check not in warned and (message := check(subject)) is not None:
            warned.add(check)  # first, since the warning may be an error
            warnings.warn(f"torch_overrides: {message}", MistakeWarning, stacklevel=1)


def _warned_for_model_of(unit: Unit) -> set[object]:
    outermost = (unit, *unit.ancestors())[-1]
    return _warned_by_model.setdefault(outermost, set())


@functools.lru_cache(maxsize=1)
def _warned_for_small_optimizers(_units_so_far: int) -> set[object]:
    """Return the checks that have warned of any optimizer with a single parameter.

    A model may have one optimizer for each parameter, and must not get a warning for each. The
    argument is only the cache's key, so that each new unit starts a new set.
    """
    return set()


class _FirstForwards(Watcher):
    """Runs the unit checks in each unit's first forward with gradients.

    They cannot wait for a step: an optimizer that steps from a gradient hook never steps if FSDP
    does not call that hook.
    """

    def __init__(self) -> None:
        self.unchecked: weakref.WeakSet[Unit] = weakref.WeakSet()

    def refresh(self, units: Sequence[Unit], purpose: str) -> None:
        is_training = torch.is_grad_enabled() and purpose in FORWARDS
        if not is_training or not self.unchecked:
            return
        for unit in [unit for unit in units if unit in self.unchecked]:
            self.unchecked.remove(unit)
            explain_failures_of_ties(unit)
            _run(checks.UNIT_CHECKS, unit, _warned_for_model_of(unit))


def _check_call(unit: Unit, given: Any, received: Any, output: object) -> None:
    unit.forward.checks_left[torch.is_grad_enabled()] -= 1
    if not any(map(has_users_pre_hooks, unit.modules)):  # such a hook may replace the arguments
        _run(checks.CALL_CHECKS, Call(unit, given, received, output), _warned_for_model_of(unit))


def _stop_checking_calls() -> None:
    for unit in UNITS.all():
        unit.forward.checks_left = {False: 0, True: 0}


class _Progress:
    """How far one optimizer has been checked. It is stored on that, and holds no parameter."""

    def __init__(self) -> None:
        self.fingerprint: list[int] = []
        """The count of units added, then each parameter group's size. A change restarts checks."""
        self.steps_left = 0
        self.warned: set[object] = set()
        self.may_be_unfrozen: list[tuple[int, int]] = []
        """The parameters that no unit owns and that have no gradient, each as the index of its
        parameter group and its index there. If one gets a gradient, the checks run again."""


@traced
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    """Check after the step, not before, since a closure computes the gradients inside it."""
    if is_compiling():
        return
    if (progress := optimizer.__dict__.get(_PROGRESS)) is None:
        progress = optimizer.__dict__[_PROGRESS] = _Progress()
    groups, fingerprint = optimizer.param_groups, [UNITS.count_added]
    for group in groups:
        fingerprint.append(len(group["params"]))
    if progress.fingerprint != fingerprint:
        progress.fingerprint, progress.steps_left = fingerprint, _TIMES
    if progress.steps_left > 0:
        progress.steps_left -= 1
        _check_optimizer(optimizer, progress)
    elif progress.may_be_unfrozen and any(
        groups[group]["params"][at].grad is not None for group, at in progress.may_be_unfrozen
    ):
        _check_optimizer(optimizer, progress)


def _check_optimizer(optimizer: Optimizer, progress: _Progress) -> None:
    progress.may_be_unfrozen = [
        (group_index, param_index)
        for group_index, param_group in enumerate(optimizer.param_groups)
        for param_index, param in enumerate(param_group["params"])
        if param.grad is None and weight_of(param) is None
    ]
    is_small = progress.fingerprint[1:] == [1]  # one parameter group with one parameter
    warned = _warned_for_small_optimizers(UNITS.count_added) if is_small else progress.warned
    _run(checks.OPTIMIZER_CHECKS, optimizer, warned)
    params = parameters_of(optimizer)
    for unit in dict.fromkeys(weight.unit for weight in map(weight_of, params) if weight):
        # The user may have registered a gradient hook since the unit's first forward.
        _run(checks.UNIT_CHECKS, unit, _warned_for_model_of(unit))


@traced
def _when_attached(_parent: nn.Module, _name: str, module: nn.Module | None) -> None:
    if not is_tracing():
        PLAIN_MODELS.note_attached(module)
