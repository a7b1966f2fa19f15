"""What one rank does for each action of a drawn program, and what must hold afterwards."""

import contextlib
import copy
import functools
import itertools
import pickle
import sys
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import BackwardPrefetch, ShardingStrategy, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

import torch_overrides
from harness.case import device
from harness.features import FEATURES
from harness.models import WIDTH, low_precision, part_of, wrap
from harness.recording import collectives_so_far, meetings_of
from harness.stock import torchs_reshard
from harness.twins import Twins, assert_same_state, from_every_rank, fsdp2_groups, gathered_units
from torch_overrides.features.summon import full_on_the_cpu


class Node(nn.Module):
    def __init__(self, is_unit, frozen, buffered, tied, children, inherit=False, above=False):
        """With ``inherit``, a plain node is frozen only if its unit is, as flat parameters need."""
        super().__init__()
        self.is_unit = is_unit
        frozen = above if inherit and not is_unit else frozen
        self.first = nn.Linear(WIDTH, WIDTH).requires_grad_(not frozen)
        self.second = nn.Linear(WIDTH, WIDTH) if tied else nn.Identity()
        if tied:
            self.second.weight = self.first.weight
            self.second.bias.requires_grad_(self.first.bias.requires_grad)
        self.register_buffer("gain", torch.rand(WIDTH) + 0.5 if buffered else None)
        self.head = None
        self.branches = nn.Sequential(*(Node(*child, inherit, frozen) for child in children))

    # Outside every unit, nothing else would cast what a unit before it returned.
    casts_input = False

    def forward(self, x, returns=lambda output: output):
        x = x.to(self.first.weight.dtype) if self.casts_input else x
        x = torch.tanh(self.second(self.first(x)))
        x = x if self.head is None else x + torch.tanh(self.head(x))
        return returns(self.branches(x if self.gain is None else x * self.gain.to(x.dtype)))

    def score(self, x):
        return Node.forward(self, x) / 2

    def generate(self, x, directly=False, keep=False):
        if keep:
            self.kept = self(x)
            return None
        with torch.no_grad():
            if directly:
                x = x + self.first.bias
                x = x.to(self.first.bias.dtype)
            return x + self(x) / 4


def _kept_by_generate(part, x):
    part.generate(x, keep=True)
    return vars(part).pop("kept")  # no model can be deep-copied while it holds a graph


def _with_its_slope(part, x):
    with torch.enable_grad():
        output = part(x.requires_grad_())
        return output + torch.autograd.grad(output.sum(), x, create_graph=True)[0]


def _last_hooked_activation(part, x):
    layer, kept = [each for each in part.modules() if isinstance(each, Node)][-1].first, []
    with layer.register_forward_hook(lambda _layer, _args, output: kept.append(output)):
        part(x)
    return kept[0]


class Box:
    def __init__(self, value):
        self.value = value


WAYS = {
    "double_backward": _with_its_slope,
    "hooked": _last_hooked_activation,
    "view_in_place": lambda part, x: part(x, lambda output: (output * 2)[:]).mul_(0.75),
    "boxed": lambda part, x: part(x, Box).value,
    "forward": lambda part, x: part(x),
    "generate": lambda part, x: part.generate(x),
    "generate_directly": lambda part, x: part.generate(x, directly=True),
    "registered": lambda part, x: part.score(x),
    "kept_by_generate": _kept_by_generate,
    "checkpoint": lambda part, x: checkpoint(part, x, use_reentrant=False),
    "reentrant_checkpoint": lambda part, x: checkpoint(
        part, x.requires_grad_(), use_reentrant=True
    ),
}
# These may end in an error, in the backward or at the step, but never in a wrong number.
PAST_THE_OUTPUTS = ("double_backward", "hooked")


class Observation(NamedTuple):
    """What an action did on one rank, to compare with stock torch."""

    dtypes: list
    collectives: int
    meetings: int
    """The times that it went to the store."""
    gathered: list
    parameters: list
    """For each that ``parameters()`` yields: a number for the object, its type, and its shape."""
    is_whole_forward: bool
    """False if it called a method, or a module that is no unit."""
    calls_around_units: bool
    """Whether that method's module, or that module, has units in it."""
    records_gradients: bool
    """Whether a layer or method that it called, not a unit, returned a tensor with a graph."""
    summons_a_layer: bool
    """Whether it summoned a module that is no unit, and whose weights a unit around it owns."""
    follows_a_dropped_graph: bool
    """Whether a forward since the last backward recorded a graph that nothing will use."""
    edited: list
    """For each unit: whether it was edited while kept, and had not been used before this action."""
    used: list
    """For each unit: whether it owns a weight of a part that this action ran, saved or summoned."""


def identity_of(kind):
    """Describe a class for another process, so that one with a borrowed name does not pass."""
    name = f"{kind.__module__}.{kind.__qualname__}"
    is_genuine = getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is kind
    return name if is_genuine else f"another class than {name}"


class BadBatch(Exception):
    pass


def _options(api, mixed_precision, **config):
    options = {name: value for name, value in config.items() if value is not None}
    if api == 1:
        options["sharding_strategy"] = ShardingStrategy[options.pop("strategy")]
        options["backward_prefetch"] = getattr(
            BackwardPrefetch, config["backward_prefetch"] or "", None
        )
    else:
        options["mesh"] = init_device_mesh(device().type, (torch.distributed.get_world_size(),))
    return {**options, **(low_precision(api, torch.float32) if mixed_precision else {})}


def _shard(top, api, rootless, **options):
    def wrap_below(node):
        for index, child in enumerate(node.branches):
            wrap_below(child)
            if child.is_unit:
                node.branches[index] = wrap(child, api, **options)

    def leave_outside(node):
        node.casts_input = True
        for child in node.branches:
            if not child.is_unit:
                leave_outside(child)

    if rootless:
        leave_outside(top)
    wrap_below(top)
    return torch_overrides.make_root(top) if rootless else wrap(top, api, **options)


def _reshard_on_stock(model):
    """FSDP1 has no public call for this, but both sides must run the same program."""
    torchs_reshard(model)
    for unit in FSDP.fsdp_modules(model):
        if unit._handle is not None and gathered_units(unit)[0]:
            fsdp._runtime_utils._reshard(unit, unit._handle, True)


class Program:
    def __init__(
        self,
        tree,
        config,
        rootless,
        late=False,
        head=False,
        adam=False,
        units_only=False,
        skips_early_saves=False,
    ):
        """With ``late``, the optimizer begins with the first unit's parameters alone.

        With ``head``, the top has a layer of one row, which leaves all ranks but one empty.

        With ``units_only``, a part must hold all its own weights. With ``skips_early_saves``, an
        FSDP1 part is not saved until it has initialised.
        """
        self._units_only, self._skips_early_saves = units_only, skips_early_saves
        self._drawn = (tree, config, rootless, False, head, adam)
        self._numbers, self._counter = WeakIdKeyDictionary(), itertools.count()
        self.api, self.options = config["api"], _options(**config)
        self.wrappings, self._has_dropped_a_graph = 0, False
        # Both hold layers of the twin, which outlast wrapping and have the same weights throughout.
        self._edited_layers, self._used_layers = set(), set()
        # The layers of the units that have been kept ever since an `edit`, and since a `step`.
        self._kept_since_edit, self._kept_since_step = set(), set()

        def make():
            *_, buffered, tied, (first, *others) = tree
            children = [(True, *first[1:]), *others]  # at least one unit, under a trainable top
            inherit = config.get("use_orig_params") is False
            top = Node(False, False, buffered, tied, children, inherit)
            top.head = nn.Linear(WIDTH, 1) if head else None
            return top.double()

        sharder = functools.partial(_shard, rootless=rootless)
        self.twins = Twins(self.api, make, sharder, tolerance=1e-4, **self.options)
        if adam:
            # With no memory, since a flat parameter's unused weights get zeros where the twin's get
            # None.
            options = {"lr": 0.1, "betas": (0.0, 0.0), "eps": 1.0, "foreach": True}
            self.twins.make_optimizer = functools.partial(torch.optim.Adam, **options)
        self.twins.renew_optimizers("branches.0" if late else "")

    def observe(self, action, arguments):
        self._dtypes, self._is_whole_forward, before = [], True, collectives_so_far()
        self._calls_around_units = self._records_gradients = self._summons_a_layer = False
        self._used_layers, follows_a_dropped_graph = set(), self._has_dropped_a_graph
        self._has_dropped_a_graph |= arguments.get("grad", False)
        self._has_dropped_a_graph &= action != "train"
        meetings = meetings_of(lambda: action == "build" or getattr(self, action)(**arguments))
        collectives = 0 if action == "build" else collectives_so_far() - before
        self.check(may_be_refused=arguments.get("how") in PAST_THE_OUTPUTS)
        parameters = [
            (self._numbers.setdefault(p, next(self._counter)), identity_of(type(p)), p.shape)
            for p in self.twins.model.parameters()
        ]
        units, gathered = self._layers_of_each_unit(), gathered_units(self.twins.model)
        edited = [bool(layers & self._edited_layers) for layers in units]
        used = [bool(layers & self._used_layers) for layers in units]
        for layers, is_used, is_kept in zip(units, used, gathered):
            if is_used or not is_kept:
                self._edited_layers -= layers
                self._kept_since_step -= layers
        return Observation(
            self._dtypes,
            collectives,
            meetings,
            gathered,
            parameters,
            self._is_whole_forward,
            self._calls_around_units,
            self._records_gradients,
            self._summons_a_layer,
            follows_a_dropped_graph,
            edited,
            used,
        )

    def _layers_of_each_unit(self):
        """List the twin's layers whose weights each unit owns, in ``gathered_units``' order."""
        model = self.twins.model
        handles = [unit._handle for unit in FSDP.fsdp_modules(model) if unit._handle]
        infos = [
            *(handle.flat_param._param_infos for handle in handles),
            *([each._module_info for each in group.fsdp_params] for group in fsdp2_groups(model)),
        ]
        return [{self.twins._twin_of[info.module] for info in unit} for unit in infos]

    def _note_an_edit(self, twin_params):
        """Remember the kept units that own any of these weights, until their next use."""
        edited, kept = set(twin_params), set()
        for layers, is_kept in zip(self._layers_of_each_unit(), gathered_units(self.twins.model)):
            if is_kept and any(param in edited for each in layers for param in each.parameters()):
                kept |= layers
        self._edited_layers |= kept
        return kept

    def _note_a_use(self, name):
        self._used_layers.update(part_of(self.twins.twin, name).modules())

    def check(self, may_be_refused):
        for layers, is_kept in zip(self._layers_of_each_unit(), gathered_units(self.twins.model)):
            if not is_kept:
                self._kept_since_edit -= layers
        compare = self.twins.assert_same_or_step if may_be_refused else self.twins.assert_same
        compare(edited_while_kept=self._kept_since_edit)
        self.twins.assert_idle(resharded=False)
        if self._strict:
            model = self.twins.model
            assert not any(unit._is_root for unit in FSDP.fsdp_modules(model) if unit is not model)

    # Stock torch must be caught by a crash or a wrong number, not only by our own invariants.
    _strict = property(lambda self: torch_overrides.status()["fsdp1_root"].active)

    def infer(self, part, grad, how="forward"):
        name, call = self._call(part, how)
        waiting, before = self._awaiting_prefetch(), collectives_so_far()
        if grad:
            self.twins.losses(call)
            return
        self.twins.infer(call)
        is_part = (
            name
            and self._is_unit(self.twins.model)
            and self._is_unit(part_of(self.twins.model, name))
        )
        # One rank may have run it alone. A part that all-gathers is prefetched, as on stock.
        if self._strict and is_part and collectives_so_far() == before:
            assert self._awaiting_prefetch() <= waiting, (
                "the next backward would prefetch this part"
            )

    def infer_once_more(self, part, how):
        """One more batch on all ranks and then, if that needed no other rank, on the first."""
        before, (_, call) = collectives_so_far(), self._call(part, how)
        self.twins.infer(call)
        x = self.twins.batches()[0]
        if collectives_so_far() == before and dist.get_rank() == 0:
            with torch.no_grad():
                assert_close(*(call(each, x).double() for each in self.twins), atol=1e-4, rtol=1e-4)

    def fail_on_one_rank(self, part, grad):
        """The first rank raises after its last gather. It skips the batch, or repeats it alone."""

        def fail(*_):
            if dist.get_rank() == 0:
                raise BadBatch

        name = self._name(part)
        self._note_a_use(name)
        part = part_of(self.twins.model, name)
        x = self.twins.batches()[dist.get_rank()]
        self._is_whole_forward = self._is_unit(part)
        self._calls_around_units = not self._is_unit(part) and self._units_in(name)
        inner = part.module if isinstance(part, FSDP) else part
        with torch.set_grad_enabled(grad):
            with inner.register_forward_hook(fail, prepend=True), contextlib.suppress(BadBatch):
                part(x)
            first, *others = from_every_rank(gathered_units(self.twins.model))
            if any(other != first for other in others):
                is_local = from_every_rank(all(gathered_units(part)))[0]
                keeps_more = all(mine >= theirs for mine, theirs in zip(first, others[0]))
                assert is_local and keeps_more, "the ranks hold different weights gathered"
                if dist.get_rank() == 0:
                    part(x)

    def train(self, parts, how="forward"):
        calls = [self._call(part, how)[1] for part in parts]
        before = gathered_units(self.twins.model)
        losses = self.twins.losses(lambda model, x: sum(call(model, x) for call in calls))
        if losses[1].requires_grad:
            for loss in losses:
                loss.backward()
            reaches_all = how not in PAST_THE_OUTPUTS and self._all_trainable()
            if self._strict and not self._accumulating and reaches_all:
                after = gathered_units(self.twins.model)
                assert not any(now > was for now, was in zip(after, before)), "still gathered"

    _accumulating = False

    def step(self):
        groups = self.twins.optimizers[1].param_groups
        params = (param for group in groups for param in group["params"])
        self._kept_since_step |= self._note_an_edit(params)
        self.twins.step()

    @torch.no_grad()
    def edit(self, how, only_head=False):
        """Change every weight a little, as an EMA does."""
        is_flat = self._drawn[1].get("use_orig_params") is False  # then the head has no parameter
        word = "head." if only_head and self._drawn[4] and not is_flat else ""
        # FSDP1 shows plain views after a forward with gradients that did not reshard.
        has_views = any(type(param) is torch.Tensor for param in self.twins.model.parameters())
        # An edit of a gathered parameter is refused if it is rounded, or its shard is newer.
        is_refused = (self.api == 2 or has_views) and (
            self._drawn[1]["mixed_precision"] or self._kept_since_step
        )
        # No counter shows an edit through such a view's `.data`, as docs/limits.md says.
        if is_refused or (has_views and how == "data"):
            (torch_overrides.reshard if self._strict else _reshard_on_stock)(self.twins.model)
        edited = (p for name, p in self.twins.twin.named_parameters() if word in name)
        self._kept_since_edit |= self._note_an_edit(edited)
        for model in self.twins:
            params = [param for name, param in model.named_parameters() if word in name]
            if how == "foreach":
                for kind in dict.fromkeys(map(type, params)):
                    torch._foreach_mul_([param for param in params if type(param) is kind], 0.875)
            for param in params if how != "foreach" else ():
                (param.data if how == "data" else param).mul_(0.875)

    def read_on_one_rank(self):
        """Log the weights and save them, as far as the first rank has them."""
        for param in self.twins.model.parameters() if dist.get_rank() == 0 else ():
            local = getattr(param, "_local_tensor", param)
            local.data.norm().item()
            assert b"overrides" not in pickle.dumps(local.detach().clone())

    def accumulate_gathered(self):
        """Two micro-batches, between which as much stays gathered as torch allows."""
        model = self.twins.model
        if self._cannot_accumulate() or not self._is_unit(model):
            return
        self._note_a_use("")
        with contextlib.ExitStack() as stack:
            if self.api == 1:
                stack.enter_context(model.no_sync())
            else:
                for setting in (model.set_requires_gradient_sync, model.set_reshard_after_backward):
                    setting(False)
                    stack.callback(setting, True)
            self.twins.backward()
        self.twins.backward()

    def complete_the_optimizer(self, anew):
        if anew:
            self.twins.renew_optimizers()
        for model, optimizer in zip(self.twins, self.twins.optimizers):
            held = {id(param) for group in optimizer.param_groups for param in group["params"]}
            if rest := [param for param in model.parameters() if id(param) not in held]:
                optimizer.add_param_group({"params": rest})

    def accumulate(self, first, last):
        if self._cannot_accumulate():
            return
        name = self._name(last)
        if any(param.requires_grad for param in part_of(self.twins.twin, name).parameters()):
            with torch_overrides.no_sync(self.twins.model):
                self._accumulating = True
                self.train([first])
                self._accumulating = False
            self.train([last])

    def clip(self, part):
        model, twin = (part_of(each, self._name(part)) for each in self.twins)
        wanted = nn.utils.clip_grad_norm_(twin.parameters(), 0.05)
        assert_close(
            torch_overrides.clip_grad_norm_(model, 0.05),
            wanted,
            atol=1e-4,
            rtol=1e-4,
            check_dtype=False,
            check_device=False,
        )

    def save(self, part, sharded, by_name):
        name, model = self._name(part, None if by_name else self._units_in), self.twins.model
        sharded = sharded and self.api == 1
        is_early = any(unit._is_root is None for unit in FSDP.fsdp_modules(part_of(model, name)))
        if self._skips_early_saves and name and is_early:
            return
        self._note_a_use(name)
        with (
            FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
            if sharded
            else contextlib.nullcontext()
        ):
            holds_unit = self._units_in(name)
            state = (
                part_of(model, name).state_dict()
                if holds_unit
                else torch_overrides.get_part_state_dict(model, name)
            )
        wanted = part_of(self.twins.twin, name).state_dict()
        assert_same_state(state, wanted, 1e-4)

    def load(self, part):
        name = self._name(part)
        twin = part_of(self.twins.twin, name)
        state = {key: value * 0.75 for key, value in twin.state_dict().items()}
        twin.load_state_dict(state)
        torch_overrides.set_part_state_dict(self.twins.model, name, state)

    @torch.no_grad()
    def summon(self, part):
        if self.api == 2:
            return
        name = self._name(part)
        self._note_a_use(name)
        self._summons_a_layer = not self._holds_its_weights(part_of(self.twins.model, name))
        with FSDP.summon_full_params(part_of(self.twins.model, name)):
            for model in self.twins:
                for node in part_of(model, name).modules():
                    if isinstance(node, nn.Linear):
                        # Torch 2.2 summons no nested unit, and adding to shards would hide that.
                        assert self._summons_a_layer or node.weight.dim() == 2, "not summoned"
                        node.bias.add_(0.125)

    def deepcopy(self, keep_the_original):
        """Train a copy, and go on with that or with the original."""
        before, copies = collectives_so_far(), self.twins.copied()
        assert collectives_so_far() == before, "copying has communicated"
        copies.backward()
        copies.assert_same()
        copies.step()
        if not keep_the_original:
            self.twins = copies

    def load_whole(self, part, assign):
        if self.api == 1:
            return
        model, twin = (part_of(each, self._name(part)) for each in self.twins)
        state = {key: value * 0.75 for key, value in twin.state_dict().items()}
        twin.load_state_dict(state)
        model.load_state_dict(state, assign=assign and self._is_unit(self.twins.model))

    def save_on_one_rank(self, part):
        """As save_pretrained does."""
        model, twin = (part_of(each, self._name(part)) for each in self.twins)
        with full_on_the_cpu(model, dist.get_rank() == 0, "save", ""):
            if dist.get_rank() == 0:
                state = {key: value.to(device()) for key, value in model.state_dict().items()}
                assert_same_state(state, twin.state_dict(), 1e-4)

    @torch.no_grad()
    def edit_in_a_summon(self, part, writeback, alone):
        model, twin = (part_of(each, self._name(part)) for each in self.twins)
        # Parameters outside every unit are each rank's own, as under DDP.
        edits = dist.get_rank() == 0 or not (alone and self._is_unit(self.twins.model))
        with torch_overrides.summon_full_params(model, writeback=writeback):
            x = self.twins.batches()[0]
            assert_close(model(x), twin(x), atol=1e-4, rtol=1e-4)
            for each in [model] * edits + [twin] * writeback:
                for param in each.parameters():
                    param[-1] += 0.125

    def wrap_again(self):
        self._drop_gradients()
        outer = Node(False, False, False, False, [])

        def enclose(model, node):
            node.branches.append(model)
            return node

        self.twins.extend(enclose, outer)
        self.twins.model = wrap(self.twins.model, self.api, **self.options)
        self.wrappings += 1
        self.twins.renew_optimizers()

    def resume(self):
        self.step()
        has_empty_sharded_tensors = self.api == 1 and self._drawn[4]  # the head is that small
        if has_empty_sharded_tensors and not FEATURES["checkpoints_of_empty_shards"]:
            return
        weights, fresh = get_model_state_dict(self.twins.model), Program(*self._drawn)
        for _ in range(self.wrappings):
            fresh.wrap_again()
        set_model_state_dict(fresh.twins.model, weights)
        fresh.twins.twin.load_state_dict(copy.deepcopy(self.twins.twin.state_dict()))
        self.twins = fresh.twins

    def _cannot_accumulate(self):
        """Stock torch raises here for tied weights, through the root and in any order."""
        config = self._drawn[1]
        return (
            config.get("strategy") == "NO_SHARD"
            and config["mixed_precision"]
            and config["use_orig_params"]
        )

    def _drop_gradients(self):
        self.complete_the_optimizer(anew=False)
        for optimizer in self.twins.optimizers:
            optimizer.zero_grad()

    def _call(self, index, how):
        """Return a part's name, and a function that runs it in the way ``how``."""
        is_method = "generate" in how or how == "registered"
        needs_a_node = is_method or how in ("hooked", "view_in_place", "boxed")
        name = self._name(index, self._has_methods if needs_a_node else None)
        self._note_a_use(name)
        is_whole_forward = not is_method and self._is_unit(part_of(self.twins.model, name))
        self._is_whole_forward &= is_whole_forward
        self._calls_around_units |= not is_whole_forward and self._units_in(name)
        if how == "kept_by_generate" and self.api == 1:
            how = "forward"  # FSDP1 refuses a backward that comes through none of a unit's outputs
        if how == "registered":
            source = fsdp if hasattr(fsdp, "register_fsdp_forward_method") else torch_overrides
            if "score" not in vars(part := part_of(self.twins.model, name)):
                source.register_fsdp_forward_method(part, "score")

        def call(model, x):
            output = WAYS[how](part_of(model, name), x)
            if model is self.twins.model and output.dtype not in self._dtypes:
                self._dtypes.append(output.dtype)
            self._records_gradients |= output.requires_grad and not is_whole_forward
            return output

        return name, call

    def _has_methods(self, name):
        return isinstance(part_of(self.twins.twin, name), Node)

    def _all_trainable(self):
        return all(param.requires_grad for param in self.twins.twin.parameters())

    def _awaiting_prefetch(self):
        """Count the finished forwards that torch has on its lists for the next backward."""
        model = self.twins.model
        orders = [
            *(
                unit._exec_order_data.handles_post_forward_order
                for unit in FSDP.fsdp_modules(model)
            ),
            *(getattr(group.comm_ctx, "post_forward_order", []) for group in fsdp2_groups(model)),
        ]
        return max(map(len, orders))

    def _name(self, index, condition=None):
        names = [
            name
            for name, module in self.twins.twin.named_modules()
            if next(module.parameters(), None) is not None
            and (condition is None or condition(name))
            and (not self._units_only or self._holds_its_weights(part_of(self.twins.model, name)))
        ]
        return names[index % len(names)]

    def _is_unit(self, module):
        return isinstance(module, FSDP) or hasattr(type(module), "reshard")

    def _holds_its_weights(self, module):
        is_container = isinstance(module, nn.Sequential)
        return self._is_unit(module) or (is_container and all(map(self._is_unit, module)))

    def _units_in(self, name):
        return any(map(self._is_unit, part_of(self.twins.model, name).modules()))
