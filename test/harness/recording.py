"""Observe real collectives and meetings, changing neither."""

from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

_KINDS = ("allgather", "reduce_scatter", "allreduce", "broadcast")


class Collectives(TorchDispatchMode):
    """Lists (kind, elements) for each collective, in order."""

    def __init__(self, log=None):
        super().__init__()
        self.log = [] if log is None else log

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(hasattr(each, "to_local") or hasattr(each, "local_shards") for each in types):
            return NotImplemented  # let the subclass unwrap first
        if "c10d" in func.namespace:
            name = str(func).replace("all_", "all")
            kind = next((kind for kind in _KINDS if kind in name), None)
            if kind is not None:
                sizes = [leaf.numel() for leaf in tree_flatten(args)[0] if torch.is_tensor(leaf)]
                self.log.append((kind, max(sizes)))
        return func(*args, **(kwargs or {}))


def collectives_of(action):
    with Collectives() as recorder:
        action()
    return recorder.log


def operations_of(action):
    """Name each tensor operation of ``action``, in order."""
    names = []

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(str(func))
            return func(*args, **(kwargs or {}))

    with Operations():
        action()
    return names


def collectives_so_far():
    """The default group's own count, which unlike ``Collectives`` slows nothing down."""
    return dist.group.WORLD._get_sequence_number_for_group()


def meetings_of(action):
    """Count the times that ``action`` waits for other ranks on the store."""
    name = "_get_process_group_store"
    with mock.patch.object(
        dist.distributed_c10d, name, wraps=getattr(dist.distributed_c10d, name)
    ) as spy:
        action()
    return spy.call_count
