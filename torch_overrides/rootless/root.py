"""Make a plain module the root of its FSDP units."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from .._activation import before_revert
from .._groups import Layout, layouts_in, raise_together, require_for
from .._hierarchy import FSDP1_UNITS, FSDP2_UNITS, Hierarchy, walk
from .._routing import route, unroute
from .._torch_helpers import tensors_in
from . import survey
from .reducer import BUCKET_BYTES, Reducer
from .stand_in import Fsdp1StandIn, Fsdp2StandIn, Holder

Model = TypeVar("Model", bound=nn.Module)
_ROOT = "_overrides_root"


def make_root(
    model: Model, *, ignored_params: survey.Ignored = (), process_group: Any = None
) -> Model:
    """Make ``model``, a plain module that holds FSDP units, their root, in place.

    The units then share streams and prefetching and reshard after forward.
    Parameters outside them behave as under DDP, except ``ignored_params``
    (parameters, buffers or modules), which stay rank-local. ``process_group`` is
    needed only if the units span different ranks. Every rank must call this.
    """
    require_for(model, "make_root", "fsdp1_root", "fsdp2_entry")
    if model in FSDP1_UNITS or model in FSDP2_UNITS:
        return model
    units = survey.hierarchy_of(model)
    if root_of(model) is None and units.parents(model):
        raise ValueError(
            f"make_root cannot take this {type(model).__name__}: it is part of a model that has a "
            "root. Pass the outermost module."
        )
    ignored = [*ignored_params, *(item for inner in roots_in(model) for item in inner.ignored)]
    loose = survey.find_loose(model, units, ignored)
    raise_together(survey.find_problem(model, loose), layouts_in(model)[0])
    root = root_of(model)
    layout = None if root is None else root.layout
    if layout is None and any(loose):
        layout = survey.data_parallel_layout(model, process_group)
    if root is None:
        for inner in roots_in(model):
            inner.dissolve()
        root = model.__dict__[_ROOT] = MadeRoot(model, units)
    root.synchronise(loose, ignored, layout)
    return model


def root_of(module: nn.Module) -> MadeRoot | None:
    return module.__dict__.get(_ROOT)


def roots_in(model: nn.Module) -> list[MadeRoot]:
    return [root for module in walk(model) if (root := root_of(module)) is not None]


class MadeRoot:
    """What ``make_root`` attaches to a model."""

    def __init__(self, model: nn.Module, units: Hierarchy) -> None:
        self.model = model
        self.loose = survey.Loose({}, {})
        self.ignored: list[Any] = []
        self.layout: Layout | None = None
        self.reducer: Reducer | None = None
        self._units = units
        self._in_forward = False
        self._called: set[int] = set()
        top_units = units.outermost(model)
        self.stand_in = (Fsdp1StandIn if units is FSDP1_UNITS else Fsdp2StandIn)(model, top_units)
        self._undo: list[Callable[[], object]] = []
        # Containers too: a LightningModule's training_step calls them, never the model.
        containers = [
            module for _, module in units.region(model) if len(units.outermost(module)) > 1
        ]
        runner = self._run
        for module in (model, *containers):
            route(module, "forward", runner)
            self._undo.append(functools.partial(unroute, module, "forward", runner))
        hooks = [model.register_load_state_dict_post_hook(_after_load)]
        for unit in top_units:
            hooks.append(
                unit.register_forward_pre_hook(
                    self.stand_in.before_top_unit, prepend=True, with_kwargs=True
                )
            )
        hooks += [
            unit.register_forward_hook(self._after_unit) for unit in walk(model) if unit in units
        ]
        self._undo += [hook.remove for hook in hooks]
        _dissolve_when_wrapped(units)

    def synchronise(self, loose: survey.Loose, ignored: list[Any], layout: Layout | None) -> None:
        """Start every rank from the first one's new tensors, and average gradients from now on."""
        known = {id(tensor) for tensors in self.loose for tensor in tensors.values()}
        new = [
            tensor for tensors in loose for tensor in tensors.values() if id(tensor) not in known
        ]
        self.ignored, self.layout = ignored, layout
        if layout is not None:
            _broadcast(new, layout)
            self.reducer = self.reducer or Reducer(layout, self.stand_in.join_backward)
        self.watch(loose)

    def watch(self, loose: survey.Loose | None = None) -> None:
        self._plain = self._plain_modules()
        self._children = self._child_ids()
        self.loose = loose or survey.find_loose(self.model, self._units, self.ignored)
        if self.reducer is not None:
            sparse = [
                module.weight
                for module in walk(self.model)
                if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse
            ]
            self.reducer.watch(self.loose.parameters.values(), sparse)

    def dissolve(self) -> None:
        while self._undo:
            self._undo.pop()()
        if self.reducer is not None:
            self.reducer.watch(())
        self.stand_in.dissolve()
        del self.model.__dict__[_ROOT]

    def _plain_modules(self) -> list[nn.Module]:
        below = self._units.region(self.model)
        return [self.model, *(each for _, each in below if each not in self._units)]

    def _child_ids(self) -> list[int]:
        return [
            id(child)
            for module in self._plain
            for child in (*module._modules.values(), *module._parameters.values())
        ]

    def _warn_of_new_parameters(self) -> None:
        if self._child_ids() == self._children:
            return
        self._plain = self._plain_modules()
        self._children = self._child_ids()
        known = set(map(id, self.loose.parameters.values()))
        found = survey.find_loose(self.model, self._units, self.ignored).parameters
        if new := [name for name, param in found.items() if id(param) not in known]:
            warnings.warn(
                f"{new[0]} was added to {type(self.model).__name__} after make_root and is not "
                "synchronised. Call torch_overrides.make_root(model) again, on every rank.",
                stacklevel=2,
            )

    def _run(
        self, _module: nn.Module, function: Callable[[list[Any]], Any], tensors: list[Any]
    ) -> Any:
        if not self._in_forward:
            self._warn_of_new_parameters()
        outer, self._in_forward = self._in_forward, True
        try:
            return self._join_on_backward(self.stand_in.run(lambda: function(tensors)))
        finally:
            self._in_forward = outer

    def _after_unit(self, unit: nn.Module, _args: Any, output: Any) -> None:
        if not self._in_forward:  # the unit was called on its own
            if id(unit) in self._called or not self._called:  # so about once a step
                self._called.clear()
                self._warn_of_new_parameters()
            self._called.add(id(unit))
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
        root.watch()  # assign=True replaces the parameters


def _dissolve_all() -> None:
    for unit in (*FSDP1_UNITS.units(), *FSDP2_UNITS.units()):
        holder = getattr(unit, "_fsdp_wrapped_module", unit)
        for root in roots_in(holder) if isinstance(holder, Holder) else ():
            if root.reducer is not None:
                warnings.warn(
                    f"torch_overrides.revert() undoes make_root: the parameters of "
                    f"{type(root.model).__name__} outside its units are no longer synchronised.",
                    stacklevel=3,
                )
            root.dissolve()
    while _subscriptions:
        _subscriptions.popitem()[1]()


_subscriptions: dict[Hierarchy, Callable[[], None]] = {}
before_revert.append(_dissolve_all)


def _dissolve_when_wrapped(units: Hierarchy) -> None:
    """A real unit around the model takes over its loose parameters and its units."""

    def dissolve_inner_roots(unit: Any) -> None:
        if not isinstance(getattr(unit, "_fsdp_wrapped_module", unit), Holder):
            for module in (unit, *(inner for _, inner in units.region(unit))):
                if (root := root_of(module)) is not None:
                    root.dissolve()

    if units not in _subscriptions:
        _subscriptions[units] = units.subscribe(dissolve_inner_roots)


@torch.no_grad()
def _broadcast(tensors: list[torch.Tensor], layout: Layout) -> None:
    if not tensors:
        return
    # As bytes, because no backend takes every dtype.
    staged = [each.to(layout.device).contiguous().view(-1).view(torch.uint8) for each in tensors]
    for group in layout.groups:
        dist._broadcast_coalesced(group, staged, BUCKET_BYTES, 0)
    for tensor, received in zip(tensors, staged):
        if tensor.data_ptr() != received.data_ptr():
            tensor.copy_(received.view(tensor.dtype).view(tensor.shape))
