"""Find on the CPU the races that only a GPU would show.

CPU streams do nothing, so they are replaced by ones that keep vector clocks. Each operation is a
*use* of its tensors' memory, at one tick of the current stream. Two uses race if one writes and no
chain of waits orders them.

Memory that is freed goes back to the stream that allocated it, as in CUDA's caching allocator,
which may hand it out at once. So a use on another stream stays a hazard for whatever that stream
allocates next, unless ``record_stream`` has named the other stream.

Not modelled: threads, copies between host and device, and the host's waits for a value such as
``item()``. An asynchronous collective counts as finished on the stream that issued it.
"""

import collections
import contextlib
import os
import sys
import weakref
from typing import NamedTuple
from unittest import mock

import torch
from torch.distributed.fsdp import _flat_param, _runtime_utils
from torch.utils._python_dispatch import TorchDispatchMode

import torch_overrides
from torch_overrides.core.tensors import order_streams

PACKAGE = os.path.dirname(torch_overrides.__file__)


class Use(NamedTuple):
    stream: "Stream"
    tick: int
    description: str


class Stream:
    checker = None

    def __init__(self, *_, **__):
        self.clock = {}
        """For each stream, its last tick that this one's next operation comes after."""

    def comes_after(self, use):
        seen = max(self.clock.get(use.stream, 0), Stream.checker.host.get(use.stream, 0))
        return use.tick <= seen

    def wait_stream(self, other):
        if not Stream.checker.is_removed():
            _merge(self.clock, other.clock)

    def wait_event(self, event):
        _merge(self.clock, event.clock if event else {})

    def record_event(self, event=None):
        return (event or Event()).record(self)

    def synchronize(self):
        _merge(Stream.checker.host, self.clock)


class Event:
    def __init__(self, *_, **__):
        self.clock = {}

    def record(self, stream=None):
        self.clock = dict((stream or torch.cpu.current_stream()).clock)
        return self

    def wait(self, stream=None):
        (stream or torch.cpu.current_stream()).wait_event(self)

    def synchronize(self):
        _merge(Stream.checker.host, self.clock)

    def query(self):
        return True


def _merge(clock, other):
    for stream, tick in other.items():
        clock[stream] = max(clock.get(stream, 0), tick)


class Memory:
    """One allocation."""

    def __init__(self, home, hazards=()):
        self.home = home
        """The stream that allocated it; None if that was not seen."""
        self.hazards = list(hazards)
        """Uses of memory that this may have been carved from."""
        self.last_write, self.reads, self.recorded = None, {}, set()


class Checker(TorchDispatchMode):
    def __init__(self, removed=None):
        """``removed`` is the (file, line) of a wait or record_stream of ours to leave out."""
        super().__init__()
        self.races, self.collectives, self.host = collections.Counter(), [], {}
        self._removed, self._memory, self._living = removed, {}, set()
        self._hazards = collections.defaultdict(list)
        self._ticks = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(hasattr(each, "to_local") or hasattr(each, "local_shards") for each in types):
            return NotImplemented  # let the subclass unwrap first
        result = func(*args, **(kwargs or {}))
        name = func._schema.name
        if func.is_view or name.endswith(("_unsafe_view", "::set_", "::detach")):
            return result
        if "::_foreach_" in name and name.endswith("_"):
            for tensor in args[0]:  # the CPU's kernels leave this out under a dispatch mode
                torch.autograd.graph.increment_version(tensor)
        stream = torch.cpu.current_stream()
        self._ticks[stream] += 1
        stream.clock[stream] = self._ticks[stream]
        use = Use(stream, self._ticks[stream], f"{name} in {_callers()}")
        if name.startswith("c10d::"):
            self.collectives.append((name, sum(each.numel() for each in _tensors(args[:1]))))
        reads_shapes_only = "_like" in name or "::new_" in name
        for tensor, writes in () if reads_shapes_only else _operands(func, args, kwargs or {}):
            self._use(self._memory_of(tensor.untyped_storage(), None), use, writes)
        for storage in (tensor.untyped_storage() for tensor in _tensors([result])):
            if storage._cdata not in self._memory:
                memory = self._memory_of(storage, stream)
                if "empty" not in name:
                    self._use(memory, use, writes=True)
        return result

    def _use(self, memory, use, writes):
        earlier = [
            memory.last_write,
            *((*memory.reads.values(), *memory.hazards) if writes else ()),
        ]
        for other in earlier:
            if other is not None and not use.stream.comes_after(other):
                self.races[use.description, other.description] += 1
        if writes:
            memory.last_write, memory.reads, memory.hazards = use, {}, []
        else:
            memory.reads[use.stream] = use

    def _memory_of(self, storage, home):
        if storage._cdata not in self._memory:
            hazards = self._hazards[home]
            hazards[:] = [use for use in hazards if not home.comes_after(use)]
            self._memory[storage._cdata] = Memory(home, hazards)
        if storage._cdata not in self._living:  # a storage outlives its memory when it is resized
            self._living.add(storage._cdata)
            weakref.finalize(storage, self._forget, storage._cdata).atexit = False
        return self._memory[storage._cdata]

    def _forget(self, key):
        self._living.remove(key)
        self.free(key)

    def free(self, key):
        memory = self._memory.pop(key, None)
        if memory is not None and memory.home is not None:
            self._hazards[memory.home] += [
                use._replace(description=f"{use.description}, freed in {_callers()}")
                for use in (memory.last_write, *memory.reads.values())
                if use and use.stream is not memory.home and use.stream not in memory.recorded
            ]

    def resize(self, storage, size):
        self.free(storage._cdata)
        if size:
            self._memory_of(storage, torch.cpu.current_stream())

    def record_stream(self, tensor, stream):
        memory = self._memory.get(tensor.untyped_storage()._cdata)
        if memory is not None and not self.is_removed():
            memory.recorded.add(stream)

    def synchronize(self, *_):
        self.host.update(self._ticks)

    def is_removed(self):
        frame = sys._getframe(2)
        if frame.f_code is order_streams.__code__:
            frame = frame.f_back
        return (frame.f_code.co_filename, frame.f_lineno) == self._removed

    def assert_no_race(self):
        found = [f"{first}\n  races with {second}" for first, second in self.races]
        assert not found, "\n".join(["On a GPU:", *found[:3]])


def _tensors(values):
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor) and value.layout is torch.strided and value.numel():
            yield value


def _operands(func, args, kwargs):
    """Yield each tensor argument, and whether the operation writes it."""
    name, parameters = func._schema.name, func._schema.arguments
    # The schemas of these two kinds do not declare what they write.
    output_at = 0 if name.startswith("c10d::") else 1 if name.endswith("gather_copy_in") else None
    for at, parameter in enumerate(parameters):
        value = args[at] if at < len(args) else kwargs.get(parameter.name)
        writes = at == output_at or bool(parameter.alias_info and parameter.alias_info.is_write)
        yield from ((tensor, writes) for tensor in _tensors([value]))


def _callers():
    """Name the innermost functions of FSDP and of this package that are running."""
    names, frame = [], sys._getframe(2)
    while frame is not None and len(names) < 4:
        file = frame.f_code.co_filename
        if file.startswith(PACKAGE) or "/distributed/fsdp/" in file:
            names.append(frame.f_code.co_name)
        frame = frame.f_back
    return " < ".join(names) or "the user's code"


@contextlib.contextmanager
def simulated_streams(removed=None):
    """Build and run models in this context. Yields the checker."""
    checker, default = Checker(removed), Stream()
    resize = torch.UntypedStorage.resize_

    def resize_(storage, size):
        checker.resize(storage, size)
        return resize(storage, size)

    replacements = [
        (Stream, {"checker": checker}),
        (torch.cpu, {"Stream": Stream, "Event": Event, "synchronize": checker.synchronize}),
        (torch.cpu, {"_current_stream": default, "_default_cpu_stream": default}),
        (torch.UntypedStorage, {"resize_": resize_}),
        (getattr(torch, "accelerator", torch.cpu), {"current_stream": torch.cpu.current_stream}),
        (torch.cuda, {"current_stream": torch.cpu.current_stream}),  # torch 2.6 asks this one
        (_flat_param, {"_no_dispatch_record_stream": checker.record_stream}),
        (_runtime_utils, {"_no_dispatch_record_stream": checker.record_stream}),
    ]
    with contextlib.ExitStack() as stack:
        for owner, attributes in replacements:
            stack.enter_context(mock.patch.multiple(owner, create=True, **attributes))
        yield stack.enter_context(checker)


@contextlib.contextmanager
def no_races():
    with simulated_streams() as checker:
        yield
    checker.assert_no_race()
