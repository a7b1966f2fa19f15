"""Helpers for plain torch: which mode is running, what a tensor is, and where tensors are."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.utils import _apply_to_tensors, _to_kwargs

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor
    from typing_extensions import TypeGuard

# Torch's own accessors of ``tensor.data``. They bypass those of features/kept.py.
get_data: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.data.__get__  # type: ignore[attr-defined]
set_data: Callable[[torch.Tensor, torch.Tensor], None] = torch.Tensor.data.__set__  # type: ignore[attr-defined]
is_alias_of: Callable[[torch.Tensor, torch.Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]

is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
is_tracing = getattr(torch.compiler, "is_dynamo_compiling", is_compiling)
"""Cheaper than ``is_compiling``, and true only in code that dynamo is tracing."""


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_autograd_grad() -> bool:
    """Return whether a hook is running in ``torch.autograd.grad``, or ``backward(inputs=...)``."""
    return not torch.autograd._is_checkpoint_valid()


def in_fake_mode() -> bool:
    """Return whether operations only work out shapes, as they do while torch.export traces."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _leaves(value: Any) -> Iterator[object]:
    # torch's own walkers rebuild each container, which not every output class allows.
    if isinstance(value, (dict, list, tuple, set)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif hasattr(type(value), "__dataclass_fields__"):
        for field in dataclasses.fields(value):
            yield from _leaves(getattr(value, field.name, None))
    else:
        yield value


def tensors_in(container: object) -> list[torch.Tensor]:
    """Return the tensors that FSDP would find in ``container``."""
    return [leaf for leaf in _leaves(container) if isinstance(leaf, torch.Tensor)]


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [param for param_group in optimizer.param_groups for param in param_group["params"]]


def expects_backward(output: object) -> bool:
    """Whether ``output`` needs gradients, or has an object that may hide a tensor that does."""
    return torch.is_grad_enabled() and any(
        leaf.requires_grad
        if isinstance(leaf, torch.Tensor)
        else not isinstance(leaf, (int, float, str, type(None)))
        for leaf in _leaves(output)
    )


def split_off_tensors(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], Callable[[list[Any]], tuple[list[Any], dict[str, Any]]]]:
    """Return the arguments that hold tensors, and a function that puts new ones in their place.

    FSDP rebuilds the containers it moves and casts, which would turn an argument
    such as transformers' ``LogitsProcessorList`` into a plain list.
    """
    values = dict([*enumerate(args), *kwargs.items()])
    keys = [key for key, value in values.items() if tensors_in(value)]

    def merge(replacements: list[object]) -> tuple[list[Any], dict[str, Any]]:
        merged = dict(values)
        for key, new in zip(keys, replacements):
            # If no tensor changed, keep the caller's own container, which the call may write to.
            if list(map(id, tensors_in(new))) != list(map(id, tensors_in(values[key]))):
                merged[key] = new
        return [merged[index] for index in range(len(args))], {key: merged[key] for key in kwargs}

    return [values[key] for key in keys], merge


@contextlib.contextmanager
def passing_on_writes(given: Any, cast: Any) -> Iterator[None]:
    """Repeat on the caller's dicts and lists what a call writes to their cast copies.

    ``given`` is the caller's ``(args, kwargs)``, and ``cast`` the same after FSDP's casts.
    """
    values = ([*args, *kwargs.values()] for args, kwargs in (given, cast))
    copies: list[tuple[Any, Any, Any]] = [
        (own, copy, dict(copy) if isinstance(copy, dict) else list(copy))
        for own, copy in zip(*values)
        if own is not copy and isinstance(own, (dict, list)) and type(copy) is type(own)
    ]
    yield
    for own, copy, before in copies:
        if isinstance(own, list):
            uncast = {id(new): old for new, old in zip(before, own)}
            own[:] = [uncast.get(id(item), item) for item in copy]
            continue
        own.update({key: item for key, item in copy.items() if before.get(key, own) is not item})
        for key in before.keys() - copy.keys():
            del own[key]


def call_with_tensors_apart(
    handler: Callable[..., Any],
    module: nn.Module,
    method: Callable[..., Any],
    args: Any,
    kwargs: Any,
) -> object:
    """Return ``handler(module, body, tensors)``.

    ``tensors`` are the arguments that hold tensors. ``body`` takes replacements for them, and
    calls ``method`` with those and the other arguments.
    """
    tensors, merge = split_off_tensors(args, kwargs)

    def body(prepared: list[object]) -> object:
        merged_args, merged_kwargs = merge(prepared)
        with passing_on_writes((args, kwargs), (merged_args, merged_kwargs)):
            return method(*merged_args, **merged_kwargs)

    return handler(module, body, tensors)


def full_tensor(value: Any) -> torch.Tensor:
    """All-gather a ShardedTensor or a DTensor; return other tensors as they are."""
    if hasattr(value, "full_tensor"):
        if value.device.type != (mesh_device_type := value.device_mesh.device_type):
            value = value.to(mesh_device_type)  # it is offloaded, and NCCL needs it on the GPU
        return value.full_tensor()
    if not is_sharded_tensor(value):
        return value
    process_group = value._process_group
    device = dist.distributed_c10d._get_pg_default_device(process_group)
    # ShardedTensor.gather() serves one rank only. The shards are disjoint, so a sum is exact.
    full = torch.zeros(value.size(), dtype=value.dtype, device=device)
    for shard in value.local_shards():
        spans = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes)
        full[tuple(slice(start, start + size) for start, size in spans)] = shard.tensor
    dist.all_reduce(full, group=process_group)
    return full


def version_of(tensor: torch.Tensor) -> int:
    """Return the version counter, or 0 for an inference tensor, which has none."""
    return 0 if tensor.is_inference() else tensor._version


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return the local shard of a DTensor, and other tensors as they are."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    first, second = local(first), local(second)
    has_storage = torch._C._has_storage  # sparse tensors and functorch's have none
    return has_storage(first) and has_storage(second) and is_alias_of(first, second)


def copy_views_of(output: object, weights: list[torch.Tensor]) -> object:
    """Return ``output`` with clones in place of the tensors that share memory with ``weights``.

    Resharding frees a weight's memory under any view of it, and reading that crashes the process.
    """

    def memory(tensor: torch.Tensor) -> int | None:
        tensor = local(tensor)
        return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else None

    to_be_freed = {memory(weight) for weight in weights if weight is not None} - {None}
    if not any(memory(tensor) in to_be_freed for tensor in tensors_in(output)):
        return output
    return _apply_to_tensors(
        lambda tensor: tensor.clone() if memory(tensor) in to_be_freed else tensor, output
    )


def is_sharded_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(type(value), "local_shards")


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    return isinstance(value, torch.Tensor) and hasattr(type(value), "to_local")


def on_device(args: Any, kwargs: Any, device: torch.device) -> tuple[Any, Any]:
    """Move a forward's inputs to ``device``, as a root does."""
    if all(tensor.device == device for tensor in tensors_in((args, kwargs))):
        return args, kwargs
    (args,), (kwargs,) = _to_kwargs(args, kwargs, device, False)
    return tuple(args), kwargs


def sharded_over(tensor: DTensor) -> tuple[dist.ProcessGroup, ...]:
    """Return the process groups whose ranks hold the other shards of a DTensor."""
    split = [dim for dim, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    return tuple(tensor.device_mesh.get_group(dim) for dim in split)


def order_streams(*, first: Iterable[torch.Stream], then: Iterable[torch.Stream]) -> None:
    """Have future work on the streams ``then`` wait for the work now queued on ``first``.

    For each use, a test has a race that fails without it.
    """
    earlier = list(first)
    for later in then:
        for stream in earlier:
            if stream is not later:
                later.wait_stream(stream)
