"""Make a plain module the root of its FSDP units."""

from __future__ import annotations

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from ..core.calling import Body
from ..core.interception import intercept_call, stop_intercepting_call
from ..core.meeting import data_parallel_around, meet, raise_together
from ..core.module_hooks import do_nothing
from ..core.registry import UNITS, walk
from ..core.tensors import get_data, local, tensors_in
from ..core.units import DataParallel, StandIn, Unit
from ..patching.activation import ACTIVATION
from ..patching.patcher import Patcher, temporarily
from ..patching.settings import MistakeWarning
from . import survey
from .reducer import BUCKET_BYTES, Reducer
from .requirements import require_for

Model = TypeVar("Model", bound=nn.Module)
ROOT = "_overrides_root"
CLASS_LISTENERS: list[Callable[[type], None]] = []
"""Called with the class of each model that gets a ``MadeRoot``."""
_made_roots: weakref.WeakSet[MadeRoot] = weakref.WeakSet()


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
    is_root = root is not None and root.stand_in is not None
    survey.refuse_by_shape(model, has_root=is_root)
    ignored = [
        *ignored_params,
        *(item for inner in roots_in(model) if inner.stand_in for item in inner.ignored),
    ]
    replicated = survey.find_replicated(model, ignored)
    problem = survey.find_problem(model, replicated) or survey.find_differing_setting(model)
    raise_together(problem, data_parallel_around(model)[0])
    data_parallel = root.data_parallel if root and is_root else None
    if data_parallel is None and any(replicated):
        data_parallel = survey.choose_data_parallel(model, process_group)
    if root is None or not is_root:
        for inner in roots_in(model):
            inner.dissolve()
        root = MadeRoot(model, has_stand_in=True)
    root.synchronise(replicated, ignored, data_parallel)
    return model


def root_of(module: nn.Module) -> MadeRoot | None:
    return module.__dict__.get(ROOT)


def lacks_root(model: nn.Module) -> bool:
    """Whether ``model`` holds units, and none stands above them."""
    is_plain_top = model not in UNITS and not UNITS.parents(model)
    return is_plain_top and bool(UNITS.outermost(model))


def roots_in(model: nn.Module) -> list[MadeRoot]:
    return [root for module in walk(model) if (root := root_of(module)) is not None]


class MadeRoot:
    """What ``make_root`` attaches to a model.

    Without a stand-in it only synchronises parameters, and each top unit stays a root.
    """

    def __init__(self, model: nn.Module, has_stand_in: bool) -> None:
        self.model, model.__dict__[ROOT] = model, self
        self.replicated = survey.Replicated({}, {})
        self.ignored: list[Any] = []
        self.data_parallel: DataParallel | None = None
        self.reducer: Reducer | None = None
        self._called_alone: set[int] = set()
        """The ids of the unit modules that this step has called outside the stand-in's forward."""
        self._changes = Patcher()
        self._units = UNITS.within(model)
        self.stand_in = self._add_stand_in() if has_stand_in else None
        self._changes.on_revert(model.register_load_state_dict_post_hook(_after_load).remove)
        for module in walk(model):
            if module in UNITS or (module is model and not has_stand_in):
                self._changes.on_revert(module.register_forward_hook(self._after_unit).remove)
        for unit in self._units:
            unit.calls.output_hooks.append(self._join_on_backward)
            self._changes.on_revert(
                functools.partial(unit.calls.output_hooks.remove, self._join_on_backward)
            )
        for listener in CLASS_LISTENERS:
            listener(type(model))
        _made_roots.add(self)
        if _dissolve_all not in ACTIVATION.later_changes:
            ACTIVATION.later_changes.on_revert(UNITS.subscribe(_dissolve_inside))
            ACTIVATION.later_changes.on_revert(_dissolve_all)

    def _add_stand_in(self) -> StandIn:
        model, tops = self.model, UNITS.outermost(self.model)
        top_units: list[Any] = [UNITS.of(top) for top in tops]
        stand_in = top_units[0].make_stand_in(model, top_units)
        self._changes.on_revert(lambda: delattr(stand_in.unit.module, "model"))
        # Intercept containers too: a LightningModule's training_step calls them, never the model.
        containers = [
            module for module in UNITS.plain(model)[1:] if len(UNITS.outermost(module)) > 1
        ]
        handler = functools.partial(self._run, stand_in)
        for module in (model, *containers):
            intercept_call(module, handler)
            self._changes.on_revert(functools.partial(stop_intercepting_call, module))
        for top in tops:
            before = stand_in.before_top_unit
            hook = top.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            self._changes.on_revert(hook.remove)
        return stand_in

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
        root = MadeRoot(model, has_stand_in=self.stand_in is not None)
        root._average(survey.find_replicated(model, ignored), ignored, self.data_parallel)

    def _average(
        self, replicated: survey.Replicated, ignored: list[Any], data_parallel: DataParallel | None
    ) -> None:
        self.ignored, self.data_parallel = ignored, data_parallel
        if data_parallel is not None:
            after_no_sync = do_nothing if self.stand_in is None else self.stand_in.join_backward
            self.reducer = self.reducer or Reducer(data_parallel, after_no_sync)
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
        del self.model.__dict__[ROOT]
        _made_roots.remove(self)

    def _child_ids(self) -> list[int]:
        return [
            id(child)
            for module in self._plain
            for child in (*module._modules.values(), *module._parameters.values())
        ]

    def _warn_of_new_parameters(self) -> None:
        is_summoned = any(unit.is_summoned_as_plain for unit in self._units)
        if is_summoned or self._child_ids() == self._children:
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

    def _run(self, stand_in: StandIn, _module: nn.Module, body: Body, tensors: list[Any]) -> Any:
        if stand_in.unit.is_summoned_as_plain or root_of(self.model) is not self:
            return body(tensors)
        if stand_in.unit.tree.running_pass is None:
            self._warn_of_new_parameters()
        return self._join_on_backward(stand_in.run(lambda: body(tensors)))

    def _after_unit(self, module: nn.Module, _args: Any, output: Any) -> None:
        forward = None if self.stand_in is None else self.stand_in.unit.tree.running_pass
        if forward is not None and forward.entry.is_stand_in:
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
    for root in list(_made_roots):
        if root.reducer is not None:
            warnings.warn(
                f"torch_overrides.revert() undoes make_root: the parameters of "
                f"{type(root.model).__name__} outside its units are no longer synchronised.",
                stacklevel=5,
            )
        root.dissolve()


def _dissolve_inside(unit: Unit) -> None:
    """Undo make_root inside a new unit, which takes over the replicated parameters and units."""
    if unit.is_stand_in:
        return
    for top in unit.modules:
        for module in UNITS.plain(top):
            if (root := root_of(module)) is not None:
                root.dissolve()


@torch.no_grad()
def _broadcast(tensors: list[torch.Tensor], data_parallel: DataParallel) -> None:
    if not tensors:
        return
    # Through .data, because a forward that is running may have saved a tensor for its backward.
    tensors = [get_data(local(tensor)) for tensor in tensors]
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


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Keep gradients local in this context; the first backward after it reduces them all.

    ``model`` is an FSDP1 or FSDP2 model, with a real root or one from ``make_root``.
    """
    require_for(model, "no_sync", "fsdp1_root", "fsdp2_entry")
    roots = roots_in(model)
    units: list[Any] = [
        *(root.stand_in.unit for root in roots if root.stand_in),
        *map(UNITS.of, UNITS.outermost(model)),
    ]
    with contextlib.ExitStack() as stack:
        for unit in dict.fromkeys(units):
            stack.enter_context(unit.no_sync())
        for root in roots:
            if root.stand_in is not None:
                # The next backward finds the accumulated gradients through the stand-in.
                root.stand_in.initialise()
            if root.reducer is not None:
                stack.enter_context(temporarily(root.reducer, why="no_sync", enabled=False))
        yield
