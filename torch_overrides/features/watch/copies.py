"""What an operation on a gathered copy means.

[Note: When a copy meets a shard]
After a forward, ``parameters()`` shows a kept unit's copies beside the other units' shards, and an
EMA update mixes them: ``teacher_copy.lerp_(student_shard, 0.01)``. Torch raises there. Every rank
holds all of a copy, so it can do such an operation on its own piece instead, with no collective.
The copy is then out of date, and stands for its shard until it is gathered again. The same goes for
what was computed from a copy, as in ``k * m + q * (1 - m)``.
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
_WHOLE_ALIASES = frozenset(["data", "detach"])
# What these return or start can write to the memory without any torch function.
_ESCAPES = frozenset(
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
# These are about the tensor object and not its values, so they work on a freed copy as well.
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


class _Whole(Observer):
    """Observes a tensor that has a weight's whole shape, or a view of one."""

    runs_operations = True

    @property
    def weight(self) -> ShardedWeight | None:
        raise NotImplementedError

    def stands_for_shard(self) -> bool:
        return False

    def piece_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Return this rank's piece in full precision, if that is known."""
        return None

    def has_exact_piece(self) -> bool:
        """Whether that piece has more precision than the tensor."""
        return False

    def to_shard(self, tensor: torch.Tensor, is_written: bool) -> torch.Tensor:
        return tensor

    def run_writing(self, operation: Operation, tensor: torch.Tensor) -> Any:
        raise NotImplementedError

    def run(self, operation: Operation) -> Any:
        wholes = _wholes(operation)
        if _needs_shards(operation, wholes):
            return _run_on_shards(operation, wholes)
        for tensor in operation.written:
            if id(tensor) in wholes:
                return wholes[id(tensor)].run_writing(operation, tensor)
        result = operation.run()
        if not operation.written and _keeps_the_positions(operation):
            with bookkeeping():
                _watch_result(operation, wholes, result)
        return result


class CopyView(_Whole):
    """Observes a part of a copy, such as ``weight[0]`` or ``weight.T``."""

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
        with self._watch.editing_copy(self.write_back, operation):
            result = operation.run()
            if self.write_back.expects_edit:
                self.write_back.write_back(self._exact_result(operation))
        return result

    def _exact_result(self, operation: Operation) -> torch.Tensor | None:
        return None

    def notice(self, operation: Operation, tensor: torch.Tensor, result: Any) -> None:
        if self.stands_for_shard() or self.weight.is_resharded():
            return
        for alias in tensors_in(result) if operation.name != "__reduce_ex__" else ():
            is_new = observer_of(alias) is None and id(alias) not in operation.observers
            if is_new and shares_memory(alias, tensor):
                self.write_back.add_alias(alias)
                if operation.name != "Parameter":
                    watch(alias, self._observer_of_alias(operation))
        if operation.name in _ESCAPES and self._watch.is_on:
            if operation.name in ("numpy", "__array__"):
                self.write_back.add_alias(result)
            self._watch.expect_unseen_edit(self.write_back)

    def _observer_of_alias(self, operation: Operation) -> CopyView:
        return self


class CopyAlias(CopyView):
    """Observes ``weight.data`` or ``weight.detach()``."""

    def stands_for_shard(self) -> bool:
        is_useless = self.write_back.is_outdated or self.weight.is_resharded()
        return is_useless and self.weight.shard is not None

    def piece_of(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.weight.local_shard()

    def has_exact_piece(self) -> bool:
        in_copy = self.weight.local_shard_in_unsharded()
        return in_copy is not None and in_copy.dtype != self.weight.parameter.dtype

    def to_shard(self, tensor: torch.Tensor, is_written: bool) -> torch.Tensor:
        if is_written:
            self._watch.outdate(self.write_back)
        return self._shard()

    def _shard(self) -> torch.Tensor:
        return self.weight.as_shard(self.weight.local_shard())

    def _exact_result(self, operation: Operation) -> torch.Tensor | None:
        # The copy may have less precision than the shard, or be older.
        exact = _run_on_pieces(operation, self.weight) if operation.is_arithmetic else None
        if self.has_exact_piece() and len(_origins(operation)) > 1:
            self._watch.note_edit()  # an EMA's small steps would never move the copy
        return exact

    def _observer_of_alias(self, operation: Operation) -> CopyView:
        kind = CopyAlias if operation.name in _WHOLE_ALIASES else CopyView
        return kind(self._watch, self.write_back)


class Copy(CopyAlias):
    """Observes the tensor that a module shows."""

    def _shard(self) -> torch.Tensor:
        return self.weight.parameter

    def run(self, operation: Operation) -> Any:
        shard = self.weight.shard
        if operation.name not in ("requires_grad_", "requires_grad=") or shard is None:
            return super().run(operation)
        operation.run_on(lambda _: shard)  # or the next gather would undo it
        copy = operation.args[0]
        return operation.run() if copy.is_leaf else copy

    def run_writing(self, operation: Operation, tensor: torch.Tensor) -> Any:
        if operation.name != "data=" or self.weight.is_resharded() or not self._watch.is_on:
            return super().run_writing(operation, tensor)
        value = operation.args[1]
        is_same = shares_memory(value, tensor) and local(value).is_set_to(local(tensor))
        if is_same or value.shape != tensor.shape or is_dtensor(value) != is_dtensor(tensor):
            return operation.run()
        exact = _piece_of(value, operation.observers.get(id(value)), self.weight)
        self.give_aliases_their_own_memory()
        with self._watch.editing_copy(self.write_back, operation):
            self.weight.assign_unsharded(tensor, value)
            self.write_back.add_alias(value)
            self.write_back.write_back(exact)
        return None

    @torch.no_grad()
    def give_aliases_their_own_memory(self) -> None:
        """After ``backup = w.data; w.data = other``, FSDP must not overwrite or free the backup."""
        aliases: list[Any] = [each() for each in self.write_back.aliases]
        for alias in aliases:
            observer = observer_of(alias)
            if type(observer) is CopyAlias and not is_dtensor(alias):
                set_data(alias, alias.clone())
                watch(
                    alias, Computed(self.weight).keeping(self.weight.local_shard().clone(), alias)
                )
        self.write_back.aliases = []


class Computed(_Whole):
    """Observes what was computed from a copy element by element, such as a clone."""

    def __init__(self, weight: ShardedWeight, origins: frozenset[int] = frozenset()) -> None:
        self._weight = weakref.ref(weight)
        self.origins = origins or frozenset([id(weight)])
        """The ids of the weights that went into it."""
        self._exact: tuple[torch.Tensor, torch.Tensor] | None = None
        """Under mixed precision, its piece in full precision, and what the tensor showed then."""
        self._shard_piece: torch.Tensor | None = None
        """Its piece, once an operation has gone there and left the tensor out of date."""

    @property
    def weight(self) -> ShardedWeight | None:
        return self._weight()

    def keeping(self, piece: torch.Tensor | None, tensor: torch.Tensor) -> Computed:
        weight = self.weight
        is_kept = piece is not None and weight is not None
        self._exact = (piece, weight.cut(tensor.detach()).clone()) if is_kept else None  # type: ignore[assignment, union-attr]
        return self

    def has_exact_piece(self) -> bool:
        return self._exact is not None

    def stands_for_shard(self) -> bool:
        return self._shard_piece is not None

    def piece_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        weight = self.weight
        if self._shard_piece is not None or self._exact is None or weight is None:
            return self._shard_piece
        # Not where the tensor has changed since, as through a view or a collective.
        (piece, shown), now = self._exact, weight.cut(tensor.detach())
        return torch.where((now == shown).to(piece.device), piece, now.to(piece))

    def to_shard(self, tensor: torch.Tensor, is_written: bool) -> torch.Tensor:
        weight = self.weight
        if weight is None:
            raise RuntimeError(
                "torch_overrides: this tensor was cloned from a gathered weight and then updated "
                "from shards, and its model is gone. Keep the model for as long as you use it."
            )
        piece = _piece_of(tensor, self, weight)
        if is_written and self._shard_piece is None:
            piece = self._shard_piece = piece.clone()
            self._exact = None
        return weight.as_shard(piece)

    def run_writing(self, operation: Operation, tensor: torch.Tensor) -> Any:
        weight, piece = self.weight, None
        if self._exact is not None and weight is not None and operation.is_arithmetic:
            piece = _run_on_pieces(operation, weight)
        result = operation.run()
        self.keeping(piece, tensor).origins = _origins(operation)
        return result

    def notice(self, operation: Operation, tensor: torch.Tensor, result: Any) -> None:
        if operation.name in _WHOLE_ALIASES and not self.stands_for_shard():
            watch(result, self)


def _wholes(operation: Operation) -> dict[int, _Whole]:
    return {key: each for key, each in operation.observers.items() if isinstance(each, _Whole)}


def _origins(operation: Operation) -> frozenset[int]:
    return frozenset().union(
        *(
            each.origins if isinstance(each, Computed) else [id(each.weight)]
            for each in _wholes(operation).values()
        )
    )


def _keeps_the_positions(operation: Operation) -> bool:
    return (
        operation.name in _CONVERSIONS or operation.name.endswith("_like") or operation.is_pointwise
    )


def _cannot_write_back(observer: Any, tensor: torch.Tensor) -> bool:
    # One that the user has resized is no longer that weight.
    return (
        tensor.shape == observer.weight.shape and observer.weight.local_shard_in_unsharded() is None
    )


def _needs_shards(operation: Operation, wholes: dict[int, _Whole]) -> bool:
    name = operation.name
    if operation.is_attribute and name not in ("data", "data=", "T", "mT"):
        return False
    if name in _IGNORE_THE_VALUES or name.endswith("_like") or name.startswith("new_"):
        return False
    if any(each.stands_for_shard() for each in wholes.values()):
        return True
    for tensor in operation.written:
        observer = wholes.get(id(tensor))
        has_shard = isinstance(observer, CopyAlias) and observer.weight.shard is not None
        if has_shard and _cannot_write_back(observer, tensor):
            return True  # the copy is laid out so that nothing could be written back
    others = [each for each in operation.tensors if id(each) not in wholes]
    weights = [each.weight for each in wholes.values() if type(each) is not CopyView]
    return any(weight and weight.is_sharded_alike(other) for weight in weights for other in others)


def _run_on_shards(operation: Operation, wholes: dict[int, _Whole]) -> Any:
    """See [Note: When a copy meets a shard]."""
    written = next((each for each in operation.written if id(each) in wholes), None)
    weight = None if written is None else wholes[id(written)].weight

    def to_shard(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in wholes:
            return wholes[id(tensor)].to_shard(tensor, is_written=tensor is written)
        if weight is not None and tensor.shape == weight.shape and not is_dtensor(tensor):
            return weight.as_shard(_piece_of(tensor, None, weight))
        return tensor

    if operation.name == "data=" and written is not None and weight is not None:
        observer = wholes[id(written)]
        if isinstance(observer, Copy) and not observer.stands_for_shard():
            observer.give_aliases_their_own_memory()
        shard, value = map(to_shard, operation.args)
        if isinstance(observer, Copy):
            return weight.assign_shard(value)
        local(shard).copy_(local(value).detach())
        return None
    result = operation.run_on(to_shard)
    if written is None or result is None:
        return result
    return operation.args[0] if operation.is_foreach else written


def _piece_of(tensor: torch.Tensor, observer: Any, weight: ShardedWeight) -> torch.Tensor:
    """Return the elements that go with the weight's piece, on its device and in its precision."""
    other = observer.weight if isinstance(observer, _Whole) else None
    piece = observer.piece_of(tensor) if other and other.span == weight.span else None
    own = weight.local_shard()
    if piece is None:
        piece = tensor.detach()
        piece = weight.cut(piece.expand(weight.shape)) if piece.dim() else local(piece)
    return piece.to(own.device, own.dtype if piece.is_floating_point() else piece.dtype)


@torch.no_grad()
def _run_on_pieces(operation: Operation, weight: ShardedWeight) -> torch.Tensor:
    """Repeat arithmetic in full precision, on this rank's piece alone. Changes no operand."""

    def to_piece(tensor: torch.Tensor) -> torch.Tensor:
        piece = _piece_of(tensor, operation.observers.get(id(tensor)), weight)
        if any(tensor is each for each in operation.written):
            results.append(piece := piece.clone())
        return piece

    results: list[torch.Tensor] = []
    returned = operation.run_on(to_piece)
    return (results or tensors_in(returned))[0]


def _watch_result(operation: Operation, wholes: dict[int, _Whole], result: Any) -> None:
    sources = [each for each in wholes.values() if type(each) is not CopyView]
    weight = next((each.weight for each in sources if each.weight), None)
    for tensor in tensors_in(result):
        if weight is None or type(tensor) is not torch.Tensor or tensor.shape != weight.shape:
            continue
        # Arithmetic in a loss stays as it is; `p.clone().detach()` is how many EMAs start.
        if not tensor.requires_grad or operation.name == "clone":
            is_exact = any(each.has_exact_piece() for each in sources)
            piece = _exact_piece_of_result(operation, tensor, weight) if is_exact else None
            watch(tensor, Computed(weight, _origins(operation)).keeping(piece, tensor))


def _exact_piece_of_result(
    operation: Operation, result: torch.Tensor, weight: ShardedWeight
) -> torch.Tensor | None:
    if operation.is_arithmetic:
        return _run_on_pieces(operation, weight)
    source = operation.tensors[0]
    is_widened = result.device == source.device and result.element_size() > source.element_size()
    if operation.name in _CONVERSIONS and is_widened and result.is_floating_point():
        return _piece_of(source, operation.observers.get(id(source)), weight).clone()
    return None
