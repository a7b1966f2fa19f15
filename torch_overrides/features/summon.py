"""``summon_full_params``: a sharded model as a plain one, for a while."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from ..core.entry import WATCHERS, Watcher, is_between_passes, pause_watching, resume_watching
from ..core.interception import FORWARD_TABLES, sharding_hooks
from ..core.meeting import Excuse, meet, raise_together
from ..core.registry import UNITS, require_for, walk
from ..core.tensors import in_backward, is_dtensor, local
from ..core.tracing import recorded
from ..core.units import DataParallel, ParamInfo, Unit
from ..patching.patcher import do_nothing, temporarily


@contextlib.contextmanager
def summon_full_params(module: nn.Module, *, writeback: bool = True) -> Iterator[None]:
    """Give ``module`` plain, whole weights in full precision, under their unwrapped names.

    Every rank must enter and leave this. Inside, any one rank may read, save and edit the weights,
    and run forwards; a backward raises. Edits are kept unless ``writeback`` is False. It does
    nothing if ``module`` is not sharded.

    - Edits last after an exception too, and the optimizer stays valid. If several ranks edit a
      weight, the lowest rank's version counts. One rank's edit of a buffer, or of a parameter
      outside every unit, stays that rank's, as under DDP.
    - Finding edits takes a second all-gather. With ``writeback=False``, leaving does not
      communicate; a merged adapter is dropped although PEFT takes it as merged, so unmerge first.
    - A forward runs as the unsharded model's does: nothing is cast or moved. ``zero_grad()``,
      clipping and a new optimizer see plain weights without gradients, so do those outside.
    - Resizing a weight, or an optimizer step, raises ``ValueError`` on all ranks on leaving.
    - A weight that cannot be made plain, such as torchao's NF4, raises ``NotImplementedError`` on
      entering. So does tensor parallelism on FSDP1; on FSDP2 only a forward raises.
    """
    require_for(module, "summon_full_params", "fsdp1_entry", "fsdp2_entry")
    caller = f"summon_full_params({UNITS.path(module)})"
    units = [unit for unit in _units_of(module) if not unit.is_summoned_as_plain]
    with contextlib.ExitStack() as stack:
        if not writeback and (_units_of(module) or UNITS.around(module)):
            stack.enter_context(_restoring_other_tensors(module, units))
        if units:
            stack.enter_context(_summoned(units, caller, writeback))
            why = "transformers' generate() would wait for the other ranks after each token"
            for inner in walk(module):
                if "_is_fsdp_managed_module" in vars(inner):
                    stack.enter_context(temporarily(inner, why=why, _is_fsdp_managed_module=False))
        yield


@contextlib.contextmanager
def _summoned(units: list[Unit], caller: str, writeback: bool) -> Iterator[None]:
    data_parallel = _meet(units, caller, override="")
    weights = [PlainWeights.all_gather(unit) for unit in units]
    edits = [Edits(unit_weights) for unit_weights in weights] if writeback else []
    try:
        with _shown_as_plain(weights, caller):
            yield
    except Exception:  # the other ranks are waiting to leave, and may have edits
        _leave(edits, data_parallel, caller)
        raise
    _leave(edits, data_parallel, caller)


def _leave(edits: list[Edits], data_parallel: DataParallel | None, caller: str) -> None:
    """Meet the other ranks, and write the edits to the shards. Without writeback, do nothing."""
    if edits and data_parallel is not None:
        meeting_key = f"summoned/{edits[0].unit.meeting_key}"
        advice = " The edits that were made inside are dropped."
        meet(data_parallel, meeting_key, f"Leaving {caller}", "", advice)
        _keep_edits(edits, data_parallel, caller)


def has_flat_shards(module: nn.Module) -> bool:
    """Whether computing with the weights of ``module`` would now use FSDP1's flat local shards."""
    return any(
        unit.has_flat_shards() and not unit.is_unsharded_by_user and unit.is_idle()
        for unit, _ in UNITS.owners(module)
    )


def editable_weights(layer: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Let code that knows nothing of FSDP compute with the weights of ``layer``, and edit them."""
    if has_flat_shards(layer):
        return summon_full_params(layer)
    # DTensors compute as full weights do, but not together with unsharded parameters.
    for unit, _ in UNITS.owners(layer):
        if unit.is_idle() and not unit.is_unsharded_by_user:
            unit.reshard()
    return contextlib.nullcontext()


def lacks_full_weights(module: nn.Module) -> bool:
    """Whether a state dict of ``module`` would now lack whole, plain weights on stock torch."""
    outside = [unit for unit, _ in UNITS.owners_outside(module)]
    return any(
        unit.has_dtensors
        or (unit in outside and unit.has_flat_shards() and not unit.is_unsharded_by_user)
        for unit, _ in UNITS.owners(module)
        if not unit.is_summoned_as_plain
    )


@contextlib.contextmanager
def full_on_the_cpu(
    module: nn.Module, here: bool, name: str, override: str, unless: Excuse | None = None
) -> Iterator[None]:
    """Summon ``module`` without writeback, on the CPU of only the ranks that pass ``here=True``.

    Every rank must enter this. The devices hold one unsharded unit at a time. ``name`` is the
    method of ``module`` to name in errors. ``override`` and ``unless`` are passed to ``meet``.
    """
    caller = f"{UNITS.path(module)}.{name}()"
    units = [unit for unit in _units_of(module) if not unit.is_summoned_as_plain]
    _meet(units, caller, override, unless)
    weights = []
    for unit in units:
        on_device = PlainWeights.all_gather(unit)
        if here:
            weights.append(on_device.on_the_cpu())
        del on_device  # free its memory before the next all-gather
    with _shown_as_plain(weights, caller):
        yield


def _units_of(module: nn.Module) -> list[Unit]:
    """Return the enclosing units that own weights of ``module``, and all units inside it."""
    return [*(unit for unit, _ in UNITS.owners_outside(module)), *UNITS.within(module)]


def _meet(
    units: list[Unit], caller: str, override: str, unless: Excuse | None = None
) -> DataParallel | None:
    """Wait for all ranks that hold shards of ``units``, and return their process groups.

    Return None if the units have no weights. Raise if a pass through one of them is running.
    """
    for unit in units:
        unit.recover()
        if not (unit.is_unsharded_by_user or is_between_passes(unit)):
            raise RuntimeError(
                f"torch_overrides: {caller} cannot run during a forward or a backward through "
                f"{unit.path}. There, use torch_overrides.get_full_parameter."
            )
    process_groups: dict[dist.ProcessGroup, None] = {}
    for unit in units:
        for data_parallel in unit.data_parallel():
            process_groups.update(dict.fromkeys(data_parallel.process_groups))
        for shard in filter(is_dtensor, unit.sharded_params()):  # for tensor parallelism
            process_groups.update(dict.fromkeys(shard.device_mesh.get_all_groups()))
    if not process_groups:
        return None
    device = next(data_parallel.device for unit in units for data_parallel in unit.data_parallel())
    ranks = DataParallel(tuple(process_groups), device)
    meet(ranks, f"{caller}/{units[0].meeting_key}", caller, override, unless=unless)
    return ranks


@contextlib.contextmanager
def _restoring_other_tensors(module: nn.Module, units: list[Unit]) -> Iterator[None]:
    """On leaving, undo the edits of the tensors that summoning ``units`` does not replace.

    These are buffers, and parameters that are in an outer summon or outside every unit.
    """
    summoned = {(id(info.module), info.name) for unit in units for info in unit.param_infos()}
    shard_ids = {id(param) for unit in units for param in unit.sharded_params()}
    saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {
        id(param): (param, local(param).detach().clone())
        for inner in walk(module)
        for name, param in inner._parameters.items()
        if param is not None and (id(inner), name) not in summoned and id(param) not in shard_ids
    }
    buffers = [(inner._buffers, dict(inner._buffers)) for inner in walk(module)]
    for _, before in buffers:
        for buffer in before.values():
            if buffer is not None:
                saved[id(buffer)] = (buffer, local(buffer).detach().clone())
    try:
        yield
    finally:
        for table, before in buffers:
            table.update(before)  # a cast puts a new tensor in a buffer's place
        for param, value in saved.values():
            # Write through .data, since a backward that is yet to come may have saved the tensor.
            data = local(param).data
            if data.shape == value.shape:
                with torch.inference_mode(data.is_inference()):
                    data.copy_(value)


class PlainWeights:
    """The full weights of one unit, as plain parameters that FSDP does not know."""

    def __init__(self, unit: Unit, values: list[torch.Tensor]) -> None:
        self.unit = unit
        self.params: list[Any] = [
            nn.Parameter(value, weight.parameter.requires_grad)
            for value, weight in zip(values, unit.weights)
        ]
        """One for each of ``unit.weights``. After ``shown`` has ended, this holds whatever
        the user assigned instead, which is None for a weight that was removed."""

    @classmethod
    def all_gather(cls, unit: Unit) -> PlainWeights:
        unit.write_back()
        with recorded("all_gather", unit.path), torch.inference_mode(False), torch.no_grad():
            return cls(unit, unit.all_gather())

    def on_the_cpu(self) -> PlainWeights:
        return PlainWeights(self.unit, [param.detach().cpu() for param in self.params])

    @contextlib.contextmanager
    def shown(self, caller: str) -> Iterator[None]:
        """Put the plain parameters on their modules, with the unit and its watch switched off."""
        unit = self.unit
        infos = [
            info
            for info, shown in zip(unit.param_infos(), unit.params_on_modules())
            if shown is not None and unit.still_owns(info)
        ]
        with contextlib.ExitStack() as stack:
            stack.callback(resume_watching, [unit])
            pause_watching([unit])
            stack.enter_context(_switched_off(unit))
            for info in infos:
                stack.enter_context(self._put_on_module(info))
            # A tied weight has several names, and the error gives the first.
            first_infos = {info.position: info for info in reversed(infos)}
            for info in first_infos.values():
                name = f"{UNITS.path(info.module)}.{info.name}"
                _refuse_gradients(self.params[info.position], name, caller)
            yield

    @contextlib.contextmanager
    def _put_on_module(self, info: ParamInfo) -> Iterator[None]:
        """Register one plain parameter on its module, and afterwards restore what was there.

        FSDP1 keeps its views in the module's ``__dict__``, where they would hide a parameter.
        """
        name, param = info.name, self.params[info.position]
        attributes, registered = vars(info.module), info.module._parameters
        view, shard = attributes.pop(name, None), registered.get(name)
        registered[name] = param
        try:
            yield
        finally:
            if (now := registered.get(name)) is not param:
                self.params[info.position] = now
            if shard is None:
                registered.pop(name, None)
            else:
                registered[name] = shard
            if view is not None:
                attributes[name] = view


@contextlib.contextmanager
def _shown_as_plain(weights: list[PlainWeights], caller: str) -> Iterator[None]:
    """Make the units of ``weights`` run as plain modules, and refuse a backward through them."""
    units = [unit_weights.unit for unit_weights in weights]
    hidden_roots = {outer for unit in units for outer in unit.ancestors() if outer.is_hidden_root}
    with contextlib.ExitStack() as stack:
        for unit_weights in weights:
            stack.enter_context(unit_weights.shown(caller))
        for hidden_root in hidden_roots:
            stack.enter_context(
                temporarily(hidden_root, why="some of its units are", is_summoned_as_plain=True)
            )
        refusal = _RefuseBackward(caller)
        WATCHERS.insert(0, refusal)
        stack.callback(WATCHERS.remove, refusal)
        yield


@contextlib.contextmanager
def _switched_off(unit: Unit) -> Iterator[None]:
    """Mark ``unit`` as summoned, and disable FSDP's forward hooks on its modules."""
    hooks = [
        (table, key, table[key])
        for module in unit.modules
        for table, key in sharding_hooks(module, FORWARD_TABLES)
    ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(temporarily(unit, why="it is summoned", is_summoned_as_plain=True))
        stack.enter_context(temporarily(unit, why="it is summoned", is_unsharded_by_user=True))
        stack.enter_context(unit.bypassing_fsdp())
        for table, key, _ in hooks:
            table[key] = do_nothing  # replaced, not removed: the user may add and remove others
        try:
            yield
        finally:
            for table, key, hook in hooks:
                if key in table:
                    table[key] = hook


def _refuse_gradients(param: nn.Parameter, name: str, caller: str) -> None:
    if param.is_floating_point() or param.is_complex():
        trainable = param.requires_grad  # a frozen parameter takes no hook, but may be unfrozen
        hook = functools.partial(_refuse, name, caller)
        param.requires_grad_(True).register_hook(torch.utils.hooks.unserializable_hook(hook))
        param.requires_grad_(trainable)


def _refuse(name: str, caller: str, *_: object) -> NoReturn:
    raise RuntimeError(
        f"torch_overrides: a backward reached {name}, which {caller} has made a plain copy of. "
        "Its gradient would never reach the shards. Run the forward and its backward outside "
        "summon_full_params."
    )


class _RefuseBackward(Watcher):
    """Raises if the backward of a forward from before the summon reaches a summoned unit."""

    def __init__(self, caller: str) -> None:
        self._caller = caller

    def pause(self, units: Sequence[Unit]) -> None:
        if not in_backward():
            return
        for unit in units:
            if unit.is_summoned_as_plain and not unit.is_hidden_root:
                _refuse(unit.path, self._caller)


class Edits:
    """Finds and keeps the edits of one unit. Make it before the plain weights go on the modules.

    A rank cannot tell from its own shard whether it changed another rank's rows, and a second full
    model to compare with would double the memory. So the unit is all-gathered once more.
    """

    def __init__(self, weights: PlainWeights) -> None:
        self.unit, self.weights = weights.unit, weights
        self._shards_before = [weight.local_shard().clone() for weight in self.unit.weights]
        self._was_trainable = [param.requires_grad for param in weights.params]

    def problem(self, uses: Counter[int]) -> str | None:
        """Return why the edits cannot be kept, or None if they can.

        ``uses`` counts, by the id of each plain parameter, the weights that it now stands for.
        """
        for info in self.unit.param_infos():
            position = info.position
            weight, param = self.unit.weights[position], self.weights.params[position]
            if param is None or param.shape != weight.shape or param.is_meta:
                what = "was removed or resized. Do that before sharding"
            elif uses[id(param)] > 1:
                what = "was tied to another weight. Do that before sharding"
            elif _differ(weight.local_shard(), self._shards_before[position]):
                what = "was changed through its shard, as by an optimizer. Do that outside"
            elif param.requires_grad != self._was_trainable[position] and weight.shard is None:
                what = "was frozen or unfrozen, but is in a flat parameter. Pass use_orig_params"
            else:
                continue
            return f"{UNITS.path(info.module)}.{info.name} {what}"
        return None

    def keep(self, data_parallel: DataParallel) -> None:
        """Write what any rank edited to this rank's local shards. Every rank must call this."""
        unit, params = self.unit, self.weights.params
        if not params:
            return
        with recorded("all_gather_to_find_edits", unit.path):
            values = unit.all_gather()
        edited = [_differ(value, param) for value, param in zip(values, params)]
        for position, param in enumerate(params):
            if edited[position]:
                values[position].copy_(param)
        for process_group in data_parallel.process_groups:
            edited = _broadcast_edited(values, edited, process_group, data_parallel.device)
        has_requires_grad_changed = [param.requires_grad for param in params] != self._was_trainable
        if not (any(edited) or has_requires_grad_changed):
            return
        pause_watching([unit])
        if any(edited):
            unit.reshard()  # a kept unit's unsharded parameters are out of date
        for position, weight in enumerate(unit.weights):
            if edited[position]:
                weight.load(values[position])
            if params[position].requires_grad != self._was_trainable[position]:
                weight.parameter.requires_grad_(params[position].requires_grad)
        resume_watching([unit])


def _keep_edits(edits: list[Edits], data_parallel: DataParallel, caller: str) -> None:
    """Keep the edits of all units, or keep none and raise. Every rank must call this."""
    with torch.inference_mode(False), torch.no_grad():
        uses = Counter(id(param) for unit_edits in edits for param in unit_edits.weights.params)
        problem = next(filter(None, (unit_edits.problem(uses) for unit_edits in edits)), None)
        dropped = f"torch_overrides: no edit inside {caller} was kept, because "
        raise_together(problem and f"{dropped}{problem}.", data_parallel)
        for unit_edits in edits:
            unit_edits.keep(data_parallel)


def _differ(before: torch.Tensor, after: torch.Tensor) -> bool:
    """Compare values only: moving a weight to the CPU, or casting it for an export, is no edit."""
    return not before.to(after).isclose(after, 0, 0, equal_nan=True).all()


def _broadcast_edited(
    values: list[torch.Tensor],
    edited: list[bool],
    process_group: dist.ProcessGroup,
    device: torch.device,
) -> list[bool]:
    """Broadcast each edited value from the first rank that edited it.

    Return, for each value, whether any rank of the process group edited it.
    """
    nobody = process_group.size()  # higher than every rank, so that MIN prefers any editor
    editors = torch.tensor(
        [process_group.rank() if is_edited else nobody for is_edited in edited], device=device
    )
    dist.all_reduce(editors, dist.ReduceOp.MIN, group=process_group)
    first_editors = editors.tolist()
    for position, editor in enumerate(first_editors):
        if editor != nobody:
            values[position] = values[position].contiguous()
            as_bytes = values[position].view(-1).view(torch.uint8)  # no backend takes every dtype
            dist.broadcast(
                as_bytes, dist.get_global_rank(process_group, editor), group=process_group
            )
    return [editor != nobody for editor in first_editors]
