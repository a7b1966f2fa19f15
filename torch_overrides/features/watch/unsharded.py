"""Observers of unsharded parameters, which carry each edit of one over to its shard.

Start at ``_FullTensorObserver.run``. This package's ``__init__.py`` follows an EMA update through.

[Note: When an unsharded parameter meets a shard]
After a forward, ``parameters()`` yields a kept unit's unsharded parameters beside the other units'
shards, and an EMA update mixes them: ``teacher_unsharded.lerp_(student_shard, 0.01)``. Stock torch
raises there. Every rank holds all of an unsharded parameter, so it can run such an operation on its
local shard instead, with no collective. The unsharded parameter is then out of date, and *stands
for its shard* until the next all-gather: operations on its values go to the shard. The same goes
for a tensor that was computed from an unsharded parameter, as in ``k * m + q * (1 - m)``.

Under mixed precision, an unsharded parameter has less precision than its shard. Arithmetic on it is
therefore repeated on the local shard, in full precision. The names here call that result *exact*.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, cast

import torch

from ...core.tensors import is_dtensor, local, set_data, shares_memory, tensors_in
from ...core.unit.weights import ShardedWeight
from .observers import watch
from .operation import Observer, Operation, bookkeeping, observer_of
from .write_back import WriteBack

if TYPE_CHECKING:
    from .unit_watch import Watch

_CONVERSIONS = frozenset(["to", "float", "double", "half", "bfloat16", "cpu", "cuda"])
_FULL_ALIASES = frozenset(["data", "detach"])
# After one of these, the memory may be written to without a call of any torch function.
_ALLOW_UNSEEN_WRITES = frozenset(
    [
        "data",
        "numpy",
        "__array__",
        "__dlpack__",
        "Parameter",
        "broadcast",
        "all_reduce",
        "is_complex",
    ]
)
# These concern the tensor object and not its values, so they work after a reshard as well.
_IGNORE_THE_VALUES = frozenset(
    [
        "register_hook",
        "register_post_accumulate_grad_hook",
        "retain_grad",
        "grad",
        "backward",
        "requires_grad_",
        "size",
        "dim",
        "numel",
        "stride",
        "element_size",
        "is_floating_point",
        "is_contiguous",
        "__len__",
        "untyped_storage",
    ]
)


class _FullTensorObserver(Observer):
    """Observes a tensor that has a weight's full shape, or a view of one."""

    runs_operations = True

    @property
    def weight(self) -> ShardedWeight | None:
        raise NotImplementedError

    def stands_for_shard(self) -> bool:
        """Whether the tensor's values are out of date or freed, so operations go to its shard."""
        return False

    def local_shard_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Return this rank's elements of ``tensor`` in full precision, if they are known."""
        return None

    def has_exact_shard(self) -> bool:
        """Whether ``local_shard_of`` gives more precision than the tensor itself has."""
        return False

    def to_shard(self, tensor: torch.Tensor, is_written: bool) -> torch.Tensor:
        """Return what takes the place of ``tensor`` in an operation that runs on shards."""
        return tensor

    def run_writing(self, operation: Operation, tensor: torch.Tensor) -> Any:
        """Run an operation that writes to ``tensor`` and has no need to run on shards."""
        raise NotImplementedError

    def run(self, operation: Operation) -> Any:
        """Run the operation on shards if it must be, and otherwise on the tensors as they are."""
        observers = _full_observers(operation)
        if _needs_shards(operation, observers):
            return _run_on_shards(operation, observers)
        for tensor in operation.written:
            if id(tensor) in observers:
                return observers[id(tensor)].run_writing(operation, tensor)
        result = operation.run()
        if not operation.written and _keeps_the_positions(operation):
            with bookkeeping():
                _watch_result(operation, observers, result)
        return result


class UnshardedView(_FullTensorObserver):
    """Observes a view of an unsharded parameter, such as ``weight[0]`` or ``weight.T``."""

    def __init__(self, unit_watch: Watch, write_back: WriteBack) -> None:
        self._references = weakref.ref(unit_watch), weakref.ref(write_back)

    def is_active(self) -> bool:
        return self._references[0]() is not None

    @property
    def _watch(self) -> Watch:
        return cast("Watch", self._references[0]())

    @property
    def write_back(self) -> WriteBack:
        return cast(WriteBack, self._references[1]())

    @property
    def weight(self) -> ShardedWeight:
        return self.write_back.weight

    def run_writing(self, operation: Operation, tensor: torch.Tensor) -> Any:
        if self.weight.is_resharded() or not self._watch.is_on or operation.name == "data=":
            return operation.run()
        with self._watch.editing_unsharded(self.write_back, operation):
            result = operation.run()
            if self.write_back.expects_edit:
                self.write_back.write_back(self._exact_result(operation))
        return result

    def _exact_result(self, operation: Operation) -> torch.Tensor | None:
        """Return the local shard's new value, or None to take it from the unsharded parameter."""
        return None

    def notice(self, operation: Operation, tensor: torch.Tensor, result: Any) -> None:
        """Watch the aliases that the operation returned, since edits can come through them too."""
        if self.stands_for_shard() or self.weight.is_resharded():
            return
        if operation.name != "__reduce_ex__":
            for alias in tensors_in(result):
                is_new = observer_of(alias) is None and id(alias) not in operation.observers
                if is_new and shares_memory(alias, tensor):
                    self.write_back.add_alias(alias)
                    if operation.name != "Parameter":
                        watch(alias, self._observer_of_alias(operation))
        if operation.name in _ALLOW_UNSEEN_WRITES and self._watch.is_on:
            if operation.name in ("numpy", "__array__"):
                self.write_back.add_alias(result)
            self._watch.expect_unseen_edit(self.write_back)

    def _observer_of_alias(self, operation: Operation) -> UnshardedView:
        return self


class UnshardedAlias(UnshardedView):
    """Observes an alias of all of an unsharded parameter: ``.data`` or ``.detach()``."""

    def stands_for_shard(self) -> bool:
        is_unusable = self.write_back.is_outdated or self.weight.is_resharded()
        return is_unusable and self.weight.shard is not None

    def local_shard_of(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.weight.local_shard()

    def has_exact_shard(self) -> bool:
        in_unsharded = self.weight.local_shard_in_unsharded()
        return in_unsharded is not None and in_unsharded.dtype != self.weight.parameter.dtype

    def to_shard(self, tensor: torch.Tensor, is_written: bool) -> torch.Tensor:
        if is_written:
            self._watch.mark_outdated(self.write_back)
        return self._shard()

    def _shard(self) -> torch.Tensor:
        return self.weight.as_shard(self.weight.local_shard())

    def _exact_result(self, operation: Operation) -> torch.Tensor | None:
        # The unsharded parameter may have less precision than the shard, or be older.
        exact = (
            _repeat_in_full_precision(operation, self.weight) if operation.is_arithmetic else None
        )
        if self.has_exact_shard() and len(_origins(operation)) > 1:
            # An EMA's small steps are rounded away in the unsharded parameter, so all-gather again.
            self._watch.note_edit()
        return exact

    def _observer_of_alias(self, operation: Operation) -> UnshardedView:
        kind = UnshardedAlias if operation.name in _FULL_ALIASES else UnshardedView
        return kind(self._watch, self.write_back)


class UnshardedParam(UnshardedAlias):
    """Observes the unsharded parameter itself, which a kept unit's module has as its weight."""

    def _shard(self) -> torch.Tensor:
        return self.weight.parameter

    def run(self, operation: Operation) -> Any:
        shard = self.weight.shard
        if operation.name not in ("requires_grad_", "requires_grad=") or shard is None:
            return super().run(operation)
        operation.run_on(lambda _: shard)  # set it there too, or the next unshard would undo it
        unsharded = operation.args[0]
        return operation.run() if unsharded.is_leaf else unsharded

    def run_writing(self, operation: Operation, tensor: torch.Tensor) -> Any:
        """Also write ``weight.data = value`` back to the shard."""
        if operation.name != "data=" or self.weight.is_resharded() or not self._watch.is_on:
            return super().run_writing(operation, tensor)
        value = operation.args[1]
        is_same = shares_memory(value, tensor) and local(value).is_set_to(local(tensor))
        if is_same or value.shape != tensor.shape or is_dtensor(value) != is_dtensor(tensor):
            return operation.run()
        exact = _local_shard_of(value, operation.observers.get(id(value)), self.weight)
        self.give_aliases_their_own_memory()
        with self._watch.editing_unsharded(self.write_back, operation):
            self.weight.assign_unsharded(tensor, value)
            self.write_back.add_alias(value)
            self.write_back.write_back(exact)
        return None

    @torch.no_grad()
    def give_aliases_their_own_memory(self) -> None:
        """After ``backup = w.data; w.data = other``, FSDP must not overwrite or free the backup."""
        aliases: list[Any] = [reference() for reference in self.write_back.aliases]
        for alias in aliases:
            observer = observer_of(alias)
            if type(observer) is UnshardedAlias and not is_dtensor(alias):
                set_data(alias, alias.clone())
                computed = Computed(self.weight)
                watch(alias, computed.with_exact_shard(self.weight.local_shard().clone(), alias))
        self.write_back.aliases = []


class Computed(_FullTensorObserver):
    """Observes a tensor computed element by element from an unsharded parameter, like a clone."""

    def __init__(self, weight: ShardedWeight, origins: frozenset[int] = frozenset()) -> None:
        self._weight = weakref.ref(weight)
        self.origins = origins or frozenset([id(weight)])
        """The ids of the weights that went into it."""
        self._exact: tuple[torch.Tensor, torch.Tensor] | None = None
        """Under mixed precision, the tensor's local shard in full precision, and the same elements
        as the tensor held them at that time."""
        self._written_shard: torch.Tensor | None = None
        """The tensor's local shard, once a write has gone there and left the tensor out of date."""

    @property
    def weight(self) -> ShardedWeight | None:
        return self._weight()

    def with_exact_shard(self, local_shard: torch.Tensor | None, tensor: torch.Tensor) -> Computed:
        """Record ``local_shard`` as the full-precision shard of ``tensor``, and return self."""
        weight = self.weight
        if local_shard is not None and weight is not None:
            self._exact = (local_shard, weight.cut(tensor.detach()).clone())
        else:
            self._exact = None
        return self

    def has_exact_shard(self) -> bool:
        return self._exact is not None

    def stands_for_shard(self) -> bool:
        return self._written_shard is not None

    def local_shard_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        weight = self.weight
        if self._written_shard is not None or self._exact is None or weight is None:
            return self._written_shard
        # Elements that have changed since, as through a view or a collective, come from the tensor.
        (exact, recorded), now = self._exact, weight.cut(tensor.detach())
        return torch.where((now == recorded).to(exact.device), exact, now.to(exact))

    def to_shard(self, tensor: torch.Tensor, is_written: bool) -> torch.Tensor:
        weight = self.weight
        if weight is None:
            raise RuntimeError(
                "torch_overrides: this tensor was cloned from a gathered weight and then updated "
                "from shards, and its model is gone. Keep the model for as long as you use it."
            )
        local_shard = _local_shard_of(tensor, self, weight)
        if is_written and self._written_shard is None:
            local_shard = self._written_shard = local_shard.clone()
            self._exact = None
        return weight.as_shard(local_shard)

    def run_writing(self, operation: Operation, tensor: torch.Tensor) -> Any:
        weight, local_shard = self.weight, None
        if self._exact is not None and weight is not None and operation.is_arithmetic:
            local_shard = _repeat_in_full_precision(operation, weight)
        result = operation.run()
        self.with_exact_shard(local_shard, tensor).origins = _origins(operation)
        return result

    def notice(self, operation: Operation, tensor: torch.Tensor, result: Any) -> None:
        if operation.name in _FULL_ALIASES and not self.stands_for_shard():
            watch(result, self)


def _full_observers(operation: Operation) -> dict[int, _FullTensorObserver]:
    """Return the operands' observers that are of this file's classes, by the operand's id."""
    return {
        key: observer
        for key, observer in operation.observers.items()
        if isinstance(observer, _FullTensorObserver)
    }


def _origins(operation: Operation) -> frozenset[int]:
    """Return the ids of all weights that the operands are, or were computed from."""
    origins = [
        observer.origins if isinstance(observer, Computed) else [id(observer.weight)]
        for observer in _full_observers(operation).values()
    ]
    return frozenset().union(*origins)


def _keeps_the_positions(operation: Operation) -> bool:
    """Whether each element of the result corresponds to the same element of the operands."""
    return (
        operation.name in _CONVERSIONS or operation.name.endswith("_like") or operation.is_pointwise
    )


def _cannot_write_back(observer: Any, tensor: torch.Tensor) -> bool:
    # A tensor that the user has resized is no longer that weight.
    return (
        tensor.shape == observer.weight.shape and observer.weight.local_shard_in_unsharded() is None
    )


def _needs_shards(operation: Operation, observers: dict[int, _FullTensorObserver]) -> bool:
    """Whether the operation must run on shards.

    It must if an operand stands for its shard, if its edit could not be written back, or if it
    mixes a full tensor with a shard.
    """
    name = operation.name
    if operation.is_attribute and name not in ("data", "data=", "T", "mT"):
        return False
    if name in _IGNORE_THE_VALUES or name.endswith("_like") or name.startswith("new_"):
        return False
    if any(observer.stands_for_shard() for observer in observers.values()):
        return True
    for tensor in operation.written:
        observer = observers.get(id(tensor))
        has_shard = isinstance(observer, UnshardedAlias) and observer.weight.shard is not None
        if has_shard and _cannot_write_back(observer, tensor):
            return True  # the unsharded parameter is laid out differently from the shard
    others = [tensor for tensor in operation.tensors if id(tensor) not in observers]
    weights = [
        observer.weight for observer in observers.values() if type(observer) is not UnshardedView
    ]
    return any(weight and weight.is_sharded_alike(other) for weight in weights for other in others)


def _run_on_shards(operation: Operation, observers: dict[int, _FullTensorObserver]) -> Any:
    """Run it with shards in place of full tensors.

    See [Note: When an unsharded parameter meets a shard].
    """
    written = next((tensor for tensor in operation.written if id(tensor) in observers), None)
    weight = None if written is None else observers[id(written)].weight

    def to_shard(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in observers:
            return observers[id(tensor)].to_shard(tensor, is_written=tensor is written)
        if weight is not None and tensor.shape == weight.shape and not is_dtensor(tensor):
            return weight.as_shard(_local_shard_of(tensor, None, weight))
        return tensor

    if operation.name == "data=" and written is not None and weight is not None:
        observer = observers[id(written)]
        if isinstance(observer, UnshardedParam) and not observer.stands_for_shard():
            observer.give_aliases_their_own_memory()
        shard, value = map(to_shard, operation.args)
        if isinstance(observer, UnshardedParam):
            weight.assign_shard(value)
        else:
            local(shard).copy_(local(value).detach())
        return None
    result = operation.run_on(to_shard)
    if written is None or result is None:
        return result
    return operation.args[0] if operation.is_foreach else written


def _local_shard_of(tensor: torch.Tensor, observer: Any, weight: ShardedWeight) -> torch.Tensor:
    """Return the elements that match the weight's local shard, on its device, in its precision."""
    other = observer.weight if isinstance(observer, _FullTensorObserver) else None
    values = observer.local_shard_of(tensor) if other and other.span == weight.span else None
    own = weight.local_shard()
    if values is None:
        values = tensor.detach()
        values = weight.cut(values.expand(weight.shape)) if values.dim() else local(values)
    return values.to(own.device, own.dtype if values.is_floating_point() else values.dtype)


@torch.no_grad()
def _repeat_in_full_precision(operation: Operation, weight: ShardedWeight) -> torch.Tensor:
    """Repeat arithmetic in full precision, on the local shards alone. Changes no operand."""

    def to_local_shard(tensor: torch.Tensor) -> torch.Tensor:
        local_shard = _local_shard_of(tensor, operation.observers.get(id(tensor)), weight)
        if any(tensor is written for written in operation.written):
            local_shard = local_shard.clone()
            results.append(local_shard)
        return local_shard

    results: list[torch.Tensor] = []
    returned = operation.run_on(to_local_shard)
    return (results or tensors_in(returned))[0]


def _watch_result(
    operation: Operation, observers: dict[int, _FullTensorObserver], result: Any
) -> None:
    """Watch each result that has the weight's shape, as it may be mixed with a shard later."""
    sources = [observer for observer in observers.values() if type(observer) is not UnshardedView]
    weight = next((source.weight for source in sources if source.weight), None)
    for tensor in tensors_in(result):
        if weight is None or type(tensor) is not torch.Tensor or tensor.shape != weight.shape:
            continue
        # A result that requires grad, as in a loss, is left unwatched. A clone is the exception,
        # because many EMAs start from `p.clone().detach()`.
        if not tensor.requires_grad or operation.name == "clone":
            is_exact = any(source.has_exact_shard() for source in sources)
            local_shard = _exact_shard_of_result(operation, tensor, weight) if is_exact else None
            watch(
                tensor, Computed(weight, _origins(operation)).with_exact_shard(local_shard, tensor)
            )


def _exact_shard_of_result(
    operation: Operation, result: torch.Tensor, weight: ShardedWeight
) -> torch.Tensor | None:
    if operation.is_arithmetic:
        return _repeat_in_full_precision(operation, weight)
    source = operation.tensors[0]
    is_widened = result.device == source.device and result.element_size() > source.element_size()
    if operation.name in _CONVERSIONS and is_widened and result.is_floating_point():
        return _local_shard_of(source, operation.observers.get(id(source)), weight).clone()
    return None
