"""Make a plain module the root of its FSDP units."""

from __future__ import annotations

import functools
import warnings
import weakref
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from ...core.meeting import meet
from ...core.ranks import data_parallel_around, raise_together
from ...core.registry import UNITS, walk
from ...core.tensors import local, tensors_in
from ...core.unit import Unit
from ...core.unit.calls import Body
from ...core.unit.params import DataParallel
from ...patching.activation import ACTIVATION
from ...patching.category import MistakeWarning
from ...patching.patcher import Patcher
from ..interception import intercept, stop_intercepting
from ..requirements import require_for
from . import survey
from .reducer import BUCKET_BYTES, Reducer

Model = TypeVar("Model", bound=nn.Module)
ROOT = "_overrides_root"


def make_root(
    model: Model,
    *,
    ignored_params: survey.Ignored = (),
    process_group: dist.ProcessGroup | None = None,
) -> Model:
    """Make ``model``, a plain module that holds FSDP units, their root, in place.

    The units then share streams and prefetching and reshard after forward.
    Parameters outside them behave as under DDP, except ``ignored_params``
    (parameters, buffers or modules), which stay rank-local. ``process_group`` is
    needed only if the units span different ranks. Every rank must call this.
    """
    require_for(model, "make_root", "fsdp1_root", "fsdp2_entry")
    if model in UNITS:
        return model
    root = root_of(model)
    survey.refuse_by_shape(model, has_root=root is not None)
    ignored = [*ignored_params, *(item for inner in roots_in(model) for item in inner.ignored)]
    replicated = survey.find_replicated(model, ignored)
    raise_together(survey.find_problem(model, replicated), data_parallel_around(model)[0])
    data_parallel = None if root is None else root.data_parallel
    if data_parallel is None and any(replicated):
        data_parallel = survey.choose_data_parallel(model, process_group)
    if root is None:
        for inner in roots_in(model):
            inner.dissolve()
        root = model.__dict__[ROOT] = MadeRoot(model)
    root.synchronise(replicated, ignored, data_parallel)
    return model


def root_of(module: nn.Module) -> MadeRoot | None:
    return module.__dict__.get(ROOT)


def lacks_root(model: nn.Module) -> bool:
    """Whether ``model`` holds units, and none stands above them."""
    is_plain_top = model not in UNITS and not UNITS.parents(model)
    return is_plain_top and bool(UNITS.outermost(model))


def warn_when_a_root_is_needed(model: nn.Module) -> None:
    """Warn at a later forward if a parameter outside the model's top unit has been unfrozen.

    This is for a model that was given no root because all such parameters were frozen.
    """
    frozen, top = survey.find_replicated(model, ()).parameters, UNITS.outermost(model)[0]
    model_reference = weakref.ref(model)

    def check(*_: Any) -> None:
        name = next((name for name, param in frozen.items() if param.requires_grad), None)
        if name is not None and (alive := model_reference()) is not None and lacks_root(alive):
            frozen.clear()
            warnings.warn(
                f"torch_overrides: {name} was unfrozen, is outside every FSDP unit, and is NOT "
                "synchronised. Call torch_overrides.make_root(model) on every rank.",
                MistakeWarning,
                stacklevel=1,
            )

    if frozen:
        ACTIVATION.later_changes.on_revert(top.register_forward_pre_hook(check).remove)


def roots_in(model: nn.Module) -> list[MadeRoot]:
    return [root for module in walk(model) if (root := root_of(module)) is not None]


class MadeRoot:
    """What ``make_root`` attaches to a model."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.replicated = survey.Replicated({}, {})
        self.ignored: list[Any] = []
        self.data_parallel: DataParallel | None = None
        self.reducer: Reducer | None = None
        self._called_alone: set[int] = set()
        """The ids of the unit modules that this step has called outside the stand-in's forward."""
        tops = UNITS.outermost(model)
        top_units: list[Any] = [UNITS.of(top) for top in tops]
        self.stand_in = top_units[0].nesting.make_stand_in(model, top_units)
        self._changes = Patcher()
        # Intercept containers too: a LightningModule's training_step calls them, never the model.
        containers = [
            module for module in UNITS.plain(model)[1:] if len(UNITS.outermost(module)) > 1
        ]
        handler = self._run
        for module in (model, *containers):
            intercept(module, "forward", handler)
            self._changes.on_revert(
                functools.partial(stop_intercepting, module, "forward", handler)
            )
        before = self.stand_in.before_top_unit
        hooks = [model.register_load_state_dict_post_hook(_after_load)]
        for top in tops:
            hooks.append(top.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
        for module in walk(model):
            if module in UNITS:
                hooks.append(module.register_forward_hook(self._after_unit))
        for hook in hooks:
            self._changes.on_revert(hook.remove)
        for unit in UNITS.within(model):
            unit.calls.output_hooks.append(self._join_on_backward)
            self._changes.on_revert(
                functools.partial(unit.calls.output_hooks.remove, self._join_on_backward)
            )
        if _dissolve_all not in ACTIVATION.later_changes:
            ACTIVATION.later_changes.on_revert(UNITS.subscribe(_dissolve_inside))
            ACTIVATION.later_changes.on_revert(_dissolve_all)

    def synchronise(
        self, replicated: survey.Replicated, ignored: list[Any], data_parallel: DataParallel | None
    ) -> None:
        """Broadcast the first rank's new replicated tensors, and average gradients from now on."""
        known = {id(tensor) for tensors in self.replicated for tensor in tensors.values()}
        new = [
            tensor
            for tensors in replicated
            for tensor in tensors.values()
            if id(tensor) not in known
        ]
        if data_parallel is not None:
            _broadcast(new, data_parallel)
        self._average(replicated, ignored, data_parallel)

    def copy_to(self, model: nn.Module, ignored: list[Any]) -> None:
        """Make a deep copy of the model a root too. Its tensors need no broadcast."""
        root = model.__dict__[ROOT] = MadeRoot(model)
        root._average(survey.find_replicated(model, ignored), ignored, self.data_parallel)

    def _average(
        self, replicated: survey.Replicated, ignored: list[Any], data_parallel: DataParallel | None
    ) -> None:
        self.ignored, self.data_parallel = ignored, data_parallel
        if data_parallel is not None:
            self.reducer = self.reducer or Reducer(data_parallel, self.stand_in.join_backward)
        self.track(replicated)

    def track(self, replicated: survey.Replicated | None = None) -> None:
        self._plain = UNITS.plain(self.model)
        self._children = self._child_ids()
        self.replicated = replicated or survey.find_replicated(self.model, self.ignored)
        if self.reducer is not None:
            sparse = [
                module.weight
                for module in walk(self.model)
                if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse
            ]
            self.reducer.track(self.replicated.parameters.values(), sparse)

    def meet_before_lone_reductions(self, remedy: str) -> None:
        """Have the ranks meet before the first reduction of a backward that reached no unit.

        This is for a root that the user did not ask for: one rank may be training a probe alone.
        """
        if self.reducer is not None and self.data_parallel is not None:
            name = type(self.model).__name__
            caller = f"A backward through only the parameters of {name} outside its units"
            self.reducer.before_first_lone_reduction = functools.partial(
                meet,
                self.data_parallel.process_groups,
                self.data_parallel.device,
                f"reduce/{name}",
                caller,
                "",
                remedy,
            )

    def dissolve(self) -> None:
        self._changes.revert()
        if self.reducer is not None:
            self.reducer.track(())
        del self.stand_in.unit.module.model, self.model.__dict__[ROOT]

    def _child_ids(self) -> list[int]:
        return [
            id(child)
            for module in self._plain
            for child in (*module._modules.values(), *module._parameters.values())
        ]

    def _warn_of_new_parameters(self) -> None:
        if (
            self.stand_in.unit.full_params.are_summoned_as_plain
            or self._child_ids() == self._children
        ):
            return
        self._plain = UNITS.plain(self.model)
        self._children = self._child_ids()
        known = set(map(id, self.replicated.parameters.values()))
        found = survey.find_replicated(self.model, self.ignored).parameters
        if new := [name for name, param in found.items() if id(param) not in known]:
            warnings.warn(
                f"torch_overrides: {new[0]} was added to {type(self.model).__name__} after "
                "make_root and is not synchronised. Call torch_overrides.make_root(model) again, "
                "on every rank.",
                MistakeWarning,
                stacklevel=2,
            )

    def _run(self, _module: nn.Module, body: Body, tensors: list[Any]) -> Any:
        if self.stand_in.unit.full_params.are_summoned_as_plain:
            return body(tensors)
        if self.stand_in.unit.tree.running_pass is None:
            self._warn_of_new_parameters()
        return self._join_on_backward(self.stand_in.run(lambda: body(tensors)))

    def _after_unit(self, module: nn.Module, _args: Any, output: Any) -> None:
        forward = self.stand_in.unit.tree.running_pass
        if forward is not None and forward.entry is self.stand_in.unit:
            return
        # The units are being called on their own. A second call of the same unit marks a new step.
        if id(module) in self._called_alone or not self._called_alone:
            self._called_alone.clear()
            self._warn_of_new_parameters()
        self._called_alone.add(id(module))
        self._join_on_backward(output)

    def _join_on_backward(self, output: Any) -> Any:
        """Have the reducer run on this rank even if only other ranks use its parameters."""
        if self.reducer is not None and torch.is_grad_enabled():
            hook = self.reducer.joining_hook()
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(hook)
        return output


def _after_load(model: nn.Module, _incompatible_keys: Any) -> None:
    if (root := root_of(model)) is not None:
        root.track()  # assign=True replaces the parameters


def _dissolve_all() -> None:
    stand_in_modules = [unit.module for unit in UNITS.all() if unit.nesting.is_stand_in]
    for module in stand_in_modules:
        for root in roots_in(module):
            if root.reducer is not None:
                warnings.warn(
                    f"torch_overrides.revert() undoes make_root: the parameters of "
                    f"{type(root.model).__name__} outside its units are no longer synchronised.",
                    stacklevel=5,
                )
            root.dissolve()


def _dissolve_inside(unit: Unit) -> None:
    """Undo make_root inside a new unit, which takes over the replicated parameters and units."""
    if unit.nesting.is_stand_in:
        return
    for top in unit.modules:
        for module in UNITS.plain(top):
            if (root := root_of(module)) is not None:
                root.dissolve()


@torch.no_grad()
def _broadcast(tensors: list[torch.Tensor], data_parallel: DataParallel) -> None:
    if not tensors:
        return
    tensors = list(map(local, tensors))
    # Broadcast them as bytes, because no backend takes every dtype.
    staged = [
        tensor.to(data_parallel.device).contiguous().view(-1).view(torch.uint8)
        for tensor in tensors
    ]
    for process_group in data_parallel.process_groups:
        dist._broadcast_coalesced(process_group, staged, BUCKET_BYTES, 0)
    for tensor, received in zip(tensors, staged):
        if tensor.data_ptr() != received.data_ptr():
            tensor.copy_(received.view(tensor.dtype).view(tensor.shape))
