"""A rank's trace: one line for each value that its program notes, and for each collective."""

import hashlib
import itertools
import sys

import torch
from torch.utils._pytree import tree_flatten

COLLECTIVE = "collective"
VALUE = "value"
ERROR = "error"

lines = []


def note(label, value):
    """Add a tensor, or anything with an exact ``repr``, to the trace. Returns it."""
    description = _describe(value) if torch.is_tensor(value) else repr(value)
    lines.append(f"{VALUE} {label}: {description}")
    return value


def note_parameters(model):
    """Note this rank's weights and gradients as they are, without gathering anything."""
    for name, parameter in model.named_parameters():
        note(name, parameter)
        note(f"{name}.grad", parameter.grad)


def _describe(tensor):
    return f"{_name_of(type(tensor))} {contents_of(tensor)}"


def contents_of(tensor):
    """The dtype, and the shape and bits of this rank's part."""
    if hasattr(tensor, "local_shards"):  # a ShardedTensor
        pieces = [shard.tensor for shard in tensor.local_shards()]
    elif hasattr(tensor, "to_local"):  # a DTensor
        pieces = [tensor.detach().to_local()]
    else:
        pieces = [tensor]
    contents = " ".join(f"{list(piece.shape)} {_hash_of_bits(piece)}" for piece in pieces)
    return f"{tensor.dtype}{getattr(tensor, 'placements', '')} {contents}"


def _hash_of_bits(tensor):
    # numpy has no bfloat16, so the bits go through as bytes.
    flat = tensor.detach().flatten().clone(memory_format=torch.contiguous_format)
    return hashlib.sha256(flat.view(torch.uint8).numpy().tobytes()).hexdigest()[:16]


def _name_of(kind):
    """Processes can compare classes only by name, so check that the name is the class's own."""
    name = f"{kind.__module__}.{kind.__qualname__}"
    is_its_own = getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is kind
    return name if is_its_own else f"a class that calls itself {name}"


_library = None


def record_collectives():
    """From now on, add each collective to the trace, with the sizes and dtypes of its tensors.

    Every collective is an operator of the c10d namespace, whichever function started it, and
    DTensor's come from C++. So this listens in the dispatcher, just ahead of the CPU kernel. A
    dispatch mode would see them too, but it changes how torch runs all other operators.
    """
    global _library  # the kernels last only as long as this object
    _library = torch.library.Library("c10d", "IMPL")
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if namespace == "c10d" and torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CPU"):
            _library.impl(name, _recording_kernel(name), "BackendSelect")


def _recording_kernel(name):
    operator = getattr(torch.ops.c10d, name).default

    def kernel(*args, **kwargs):
        tensors = filter(torch.is_tensor, tree_flatten((args, kwargs))[0])
        sizes = ", ".join(_size_of(each, name) for each in tensors)
        lines.append(f"{COLLECTIVE} {name}: {sizes}")
        # A torch function mode would send the operator here again, to be recorded twice.
        with torch._C.DisableTorchFunction():
            return operator._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)

    return kernel


def _size_of(tensor, collective):
    # Objects travel as bytes. A pickle's length depends on which equal strings happen to be one
    # object, and so can change from run to run.
    carries_objects = collective in ("broadcast_", "allgather_", "gather_", "scatter_")
    if carries_objects and tensor.dtype == torch.uint8:
        return "bytes"
    return f"{tensor.numel()} of {tensor.dtype}"


def difference(stock, ours):
    """Say what is wrong with two runs, each a list of the ranks' traces. None if they agree."""
    for side, traces in (("on stock torch", stock), ("with the overrides", ours)):
        errors = [
            f"Rank {rank} failed {side}, with this {line}"
            for rank, trace in enumerate(traces)
            for line in trace
            if line.startswith(ERROR)
        ]
        if errors:
            return "\n".join(errors)
    for rank, (expected, found) in enumerate(zip(stock, ours)):
        for kind in (VALUE, COLLECTIVE):
            if not any(line.startswith(kind) for line in expected):
                return f"Rank {rank} recorded no {kind} on stock torch, so nothing was compared."
        pairs = itertools.zip_longest(expected, found, fillvalue="(the end)")
        for index, (wanted, got) in enumerate(pairs):
            if wanted != got:
                before = "".join(f"  both:  {line}\n" for line in expected[:index][-3:])
                return (
                    f"Rank {rank} first differs at line {index + 1} of {len(expected)}:\n"
                    f"{before}  stock: {wanted}\n  ours:  {got}"
                )
    return None
