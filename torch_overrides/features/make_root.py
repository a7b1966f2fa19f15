"""Make a plain module the root of its FSDP units."""

from __future__ import annotations

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..core.interception import intercept_call, stop_intercepting_call
from ..core.meeting import all_gather_objects, data_parallel_around, meet, raise_together
from ..core.registry import UNITS, original_of, require_for, walk
from ..core.tensors import get_data, is_dtensor, local, tensors_in
from ..core.units import Body, DataParallel, HiddenRoot, Unit
from ..patching.activation import ACTIVATION
from ..patching.patcher import Patcher, do_nothing, temporarily
from ..patching.settings import MistakeWarning
from .reducer import BUCKET_BYTES, Reducer

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Model = TypeVar("Model", bound=nn.Module)
ROOT = "_overrides_root"
CLASS_LISTENERS: list[Callable[[type], None]] = []
"""Called with the class of each model that gets a ``MadeRoot``."""
_made_roots: weakref.WeakSet[MadeRoot] = weakref.WeakSet()
Ignored = Iterable["torch.Tensor | nn.Module"]


def make_root(
    model: Model,
    *,
    ignored_params: Ignored = (),
    process_group: dist.ProcessGroup | None = None,
) -> Model:
    """Make ``model``, a plain module that holds FSDP units, their root, in place.

    The units then share streams and prefetching and reshard after forward.
    Parameters outside them behave as under DDP, except ``ignored_params``
    (parameters, buffers or modules), which stay rank-local. ``process_group`` is
    needed only if the units span different ranks. Every rank must call this.

    - The model's type, state-dict keys and optimizer stay valid. What FSDP ignores stays ignored.
    - Gradients are averaged after the backward. An optimizer that steps during the backward is
      too early for that, so put its parameters in a unit.
    - A parameter that is added or replaced later warns, until this is called again.
    - It raises ``ValueError``, before anything changes, for meta tensors, a mix of both APIs, an
      ambiguous process group, or an unwrapped weight that is tied to a sharded one.
    """
    require_for(model, "make_root", "fsdp1_root", "fsdp2_entry")
    if model in UNITS:
        return model
    root = root_of(model)
    is_root = root is not None and root.hidden_root is not None
    _refuse_by_shape(model, has_root=is_root)
    ignored = [
        *ignored_params,
        *(item for inner in roots_in(model) if inner.hidden_root for item in inner.ignored),
    ]
    replicated = find_replicated(model, ignored)
    problem = find_problem(model, replicated) or _find_differing_setting(model)
    raise_together(problem, data_parallel_around(model)[0])
    data_parallel = root.data_parallel if root and is_root else None
    if data_parallel is None and any(replicated):
        data_parallel = choose_data_parallel(model, process_group)
    if root is None or not is_root:
        for inner in roots_in(model):
            inner.dissolve()
        root = MadeRoot(model, has_hidden_root=True)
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

    Without a hidden root it only synchronises parameters, and each top unit stays a root.
    """

    def __init__(self, model: nn.Module, has_hidden_root: bool) -> None:
        self.model, model.__dict__[ROOT] = model, self
        self.replicated = Replicated({}, {})
        self.ignored: list[torch.Tensor | nn.Module] = []
        self.data_parallel: DataParallel | None = None
        self.reducer: Reducer | None = None
        self._called_alone: set[int] = set()
        """The ids of the unit modules that this step has called outside the model's forward."""
        self._changes = Patcher()
        self._units = UNITS.within(model)
        self.hidden_root = self._add_hidden_root() if has_hidden_root else None
        self._changes.on_revert(model.register_load_state_dict_post_hook(_after_load).remove)
        for module in walk(model):
            if module in UNITS or (module is model and not has_hidden_root):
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

    def _add_hidden_root(self) -> HiddenRoot:
        model, tops = self.model, UNITS.outermost(self.model)
        hidden_root = self._units[0].calls.make_hidden_root(model, tops)
        self._changes.on_revert(lambda: delattr(hidden_root.unit.module, "model"))
        # Intercept containers too: a LightningModule's training_step calls them, never the model.
        containers = [
            module for module in UNITS.plain(model)[1:] if len(UNITS.outermost(module)) > 1
        ]
        handler = functools.partial(self._run, hidden_root)
        for module in (model, *containers):
            intercept_call(module, handler)
            self._changes.on_revert(functools.partial(stop_intercepting_call, module))
        for top in tops:
            before = hidden_root.before_top_unit
            hook = top.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            self._changes.on_revert(hook.remove)
        return hidden_root

    def synchronise(
        self,
        replicated: Replicated,
        ignored: list[torch.Tensor | nn.Module],
        data_parallel: DataParallel | None,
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

    def copy_to(self, model: nn.Module, ignored: list[torch.Tensor | nn.Module]) -> None:
        """Make a deep copy of the model a root too. Its tensors need no broadcast."""
        root = MadeRoot(model, has_hidden_root=self.hidden_root is not None)
        root._average(find_replicated(model, ignored), ignored, self.data_parallel)

    def _average(
        self,
        replicated: Replicated,
        ignored: list[torch.Tensor | nn.Module],
        data_parallel: DataParallel | None,
    ) -> None:
        self.ignored, self.data_parallel = ignored, data_parallel
        if data_parallel is not None:
            after_no_sync = (
                do_nothing if self.hidden_root is None else self.hidden_root.join_backward
            )
            self.reducer = self.reducer or Reducer(data_parallel, after_no_sync)
        self.track(replicated)

    def track(self, replicated: Replicated | None = None) -> None:
        self._plain = UNITS.plain(self.model)
        self._children = self._child_ids()
        self.replicated = replicated or find_replicated(self.model, self.ignored)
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
                meet, self.data_parallel, f"reduce/{name}", caller, "", remedy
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
        found = find_replicated(self.model, self.ignored).parameters
        if new := [name for name, param in found.items() if id(param) not in known]:
            warnings.warn(
                f"torch_overrides: {new[0]} was added to {type(self.model).__name__} after "
                "make_root and is not synchronised. Call torch_overrides.make_root(model) again, "
                "on every rank.",
                MistakeWarning,
                stacklevel=2,
            )

    def _run(
        self, hidden_root: HiddenRoot, _module: nn.Module, body: Body, tensors: list[object]
    ) -> object:
        if hidden_root.unit.is_summoned_as_plain or root_of(self.model) is not self:
            return body(tensors)
        if hidden_root.unit.tree.running_pass is None:
            self._warn_of_new_parameters()
        return self._join_on_backward(hidden_root.run(lambda: body(tensors)))

    def _after_unit(self, module: nn.Module, _args: object, output: object) -> None:
        forward = None if self.hidden_root is None else self.hidden_root.unit.tree.running_pass
        if forward is not None and forward.entry.is_hidden_root:
            return
        # The units are being called on their own. A second call of the same unit marks a new step.
        if id(module) in self._called_alone or not self._called_alone:
            self._called_alone.clear()
            self._warn_of_new_parameters()
        self._called_alone.add(id(module))
        self._join_on_backward(output)

    def _join_on_backward(self, output: object) -> object:
        """Have the reducer run on this rank even if only other ranks use its parameters."""
        if self.reducer is not None and torch.is_grad_enabled():
            hook = self.reducer.joining_hook()
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(hook)
        return output


def _after_load(model: nn.Module, _incompatible_keys: object) -> None:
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
    if unit.is_hidden_root:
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
        *(root.hidden_root.unit for root in roots if root.hidden_root),
        *map(UNITS.of, UNITS.outermost(model)),
    ]
    with contextlib.ExitStack() as stack:
        for unit in dict.fromkeys(units):
            stack.enter_context(unit.no_sync())
        for root in roots:
            if root.hidden_root is not None:
                # The next backward finds the accumulated gradients through the hidden root.
                root.hidden_root.initialise()
            if root.reducer is not None:
                stack.enter_context(temporarily(root.reducer, why="no_sync", enabled=False))
        yield


# What lies outside a model's units, and what make_root must refuse


class Replicated(NamedTuple):
    """The tensors outside every unit that all ranks should hold alike, by name."""

    parameters: dict[str, nn.Parameter]
    buffers: dict[str, torch.Tensor]


def _refuse_by_shape(model: nn.Module, has_root: bool) -> None:
    """Raise ValueError if the module tree rules out ``make_root``."""
    apis = {type(unit) for unit in UNITS.within(model)}
    if not apis:
        raise ValueError(_refusal(model, "it holds no FSDP unit. Shard its blocks first."))
    if len(apis) > 1:
        why = "it mixes FullyShardedDataParallel and fully_shard. Use one of the two."
        raise ValueError(_refusal(model, why))
    if not has_root and UNITS.parents(model):
        why = "it is part of a model that has a root. Pass the outermost module."
        raise ValueError(_refusal(model, why))


def find_replicated(model: nn.Module, ignored: Ignored) -> Replicated:
    skipped = {id(tensor) for tensor in tensors_of([*ignored, *managed_elsewhere(model)])}
    replicated = Replicated({}, {})
    for path, module in (((), model), *UNITS.region(model)):
        if module in UNITS:
            continue
        pairs: Any = zip(replicated, (module._parameters, module._buffers))
        for found, own in pairs:
            for name, tensor in own.items():
                if tensor is not None and id(tensor) not in skipped:
                    skipped.add(id(tensor))  # list a tied tensor only once
                    found[".".join((*path, name))] = tensor
    return replicated


def trains_outside_its_units(model: nn.Module) -> bool:
    return any(param.requires_grad for param in find_replicated(model, ()).parameters.values())


def find_problem(model: nn.Module, replicated: Replicated) -> str | None:
    on_meta = [
        name
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if tensor.is_meta
    ]
    if on_meta:
        return _refusal(model, f"{on_meta[0]} is on the meta device. Materialise the model first.")
    for name, param in replicated.parameters.items():
        if original_of(param) is not None:
            return _refusal(
                model,
                f"{name} is outside every unit but tied to a weight that FSDP has sharded. Put the "
                "modules that share it in one unit, or leave them all unwrapped.",
            )
        if nn.parameter.is_lazy(param) or (
            is_dtensor(param) and _spans_data_parallel_ranks(param, model)
        ):
            return _refusal(
                model,
                f"{name} is outside every unit and is not initialised yet, or is a DTensor over "
                "the data-parallel ranks. Put it in a unit, or pass it in ignored_params.",
            )
    return None


def _find_differing_setting(model: nn.Module) -> str | None:
    first, *others = (unit.shared_settings() for unit in UNITS.within(model))
    for setting, value in first.items():
        if any(other[setting] != value for other in others):
            return _refusal(model, f"its units differ in {setting}. Give them all one value.")
    return None


def choose_data_parallel(model: nn.Module, process_group: dist.ProcessGroup | None) -> DataParallel:
    """Return the process groups to average over. Under hybrid sharding this is a collective."""
    data_parallels = data_parallel_around(model)
    if process_group is not None:
        return DataParallel((process_group,), data_parallels[0].device)
    candidates = set()
    for data_parallel in data_parallels:
        first, *others = data_parallel.process_groups
        ranks = all_gather_objects(dist.get_process_group_ranks(first), others)
        candidates.add(tuple(sorted(ranks)))
    if len(candidates) > 1:
        raise ValueError(
            _refusal(
                model,
                f"its units span different ranks, {sorted(candidates)}, so the group to average "
                "over is ambiguous. Pass process_group.",
            )
        )
    return data_parallels[0]


def _spans_data_parallel_ranks(dtensor: DTensor, model: nn.Module) -> bool:
    """Whether the mesh has several data-parallel ranks, which a tensor-parallel mesh does not."""
    process_groups = data_parallel_around(model)[0].process_groups
    peers = {
        rank
        for process_group in process_groups
        for rank in dist.get_process_group_ranks(process_group)
    }
    return len(peers.intersection(dtensor.device_mesh.mesh.flatten().tolist())) > 1


def _refusal(model: nn.Module, why: str) -> str:
    return f"make_root cannot take this {type(model).__name__}: {why}"


def managed_elsewhere(model: nn.Module) -> list[torch.Tensor | nn.Module]:
    """List what the user told FSDP to ignore, and what DDP already synchronises."""
    modules = walk(model)
    ignored = {id(item): item for module in modules for item in UNITS.ignored.get(module, ())}
    return [
        *ignored.values(),
        *(module for module in modules if isinstance(module, DistributedDataParallel)),
    ]


def tensors_of(items: Ignored) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    for item in items:
        if isinstance(item, nn.Module):
            tensors += [*item.parameters(), *item.buffers()]
        elif isinstance(item, torch.Tensor):
            tensors.append(item)
        else:
            raise TypeError(f"ignored_params takes parameters, buffers and modules, not {item!r}")
    return tensors
