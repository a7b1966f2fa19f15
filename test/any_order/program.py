"""What one rank does for each action of a drawn program, and what must hold afterwards."""

import contextlib
import copy
import functools

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import BackwardPrefetch, ShardingStrategy, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.testing import assert_close

import torch_overrides
from harness.case import device
from harness.models import WIDTH, low_precision, part_of, wrap
from harness.twins import Twins, assert_same_state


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
        self.branches = nn.Sequential(*(Node(*child, inherit, frozen) for child in children))

    def forward(self, x):
        x = torch.tanh(self.second(self.first(x.to(self.first.weight.dtype))))
        return self.branches(x if self.gain is None else x * self.gain)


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

    wrap_below(top)
    return torch_overrides.make_root(top) if rootless else wrap(top, api, **options)


class Program:
    def __init__(self, tree, config, rootless):
        self._drawn = (tree, config, rootless)
        self.api, self.options = config["api"], _options(**config)
        self.wrappings = 0

        def make():
            *_, buffered, tied, (first, *others) = tree
            children = [(True, *first[1:]), *others]  # at least one unit, under a trainable top
            inherit = config.get("use_orig_params") is False
            return Node(False, False, buffered, tied, children, inherit).double()

        sharder = functools.partial(_shard, rootless=rootless)
        self.twins = Twins(self.api, make, sharder, tolerance=1e-4, **self.options)
        self.twins.renew_optimizers()

    def check(self):
        self.twins.assert_same()
        self.twins.assert_idle(resharded=False)
        model = self.twins.model
        assert not any(
            unit._is_root for unit in FSDP.fsdp_modules(model) if unit is not model and self._strict
        )

    # Stock torch must be caught by a crash or a wrong number, not only by this invariant.
    _strict = property(lambda self: torch_overrides.status()["fsdp1_root"].active)

    def infer(self, part, grad):
        name = self._name(part, self._can_run)
        if grad:
            self.twins.losses(lambda model, x: part_of(model, name)(x))
        else:
            self.twins.infer(lambda model, x: part_of(model, name)(x))

    def train(self, parts, step):
        names = [self._name(part, self._can_run) for part in parts]
        losses = self.twins.losses(lambda model, x: sum(part_of(model, name)(x) for name in names))
        if losses[1].requires_grad:
            for loss in losses:
                loss.backward()
        if step:
            self.check()
            self.step()

    def step(self):
        self.twins.step()

    def accumulate(self, first, last):
        config = self._drawn[1]
        if (
            config.get("strategy") == "NO_SHARD"
            and config["mixed_precision"]
            and config["use_orig_params"]
        ):
            return  # stock torch raises here for tied weights, through the root and in any order
        name = self._name(last, self._can_run)
        if any(param.requires_grad for param in part_of(self.twins.twin, name).parameters()):
            with torch_overrides.no_sync(self.twins.model):
                self.train([first], step=False)
            self.train([last], step=False)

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
        name, model = self._name(part, None if by_name else self._can_run), self.twins.model
        sharded = sharded and self.api == 1
        with (
            FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
            if sharded
            else contextlib.nullcontext()
        ):
            holds_unit = self._can_run(name) and self._units_in(name)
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
        name = self._name(part, self._can_run)
        with FSDP.summon_full_params(part_of(self.twins.model, name)):
            for model in self.twins:
                for node in part_of(model, name).modules():
                    if isinstance(node, Node):
                        node.first.bias.add_(0.125)

    def wrap_again(self):
        self.step()
        outer = Node(False, False, False, False, [])

        def enclose(model, node):
            node.branches.append(model)
            return node

        self.twins.extend(enclose, outer)
        self.twins.model = wrap(self.twins.model, self.api, **self.options)
        self.wrappings += 1
        self.twins.twin.zero_grad()
        self.twins.renew_optimizers()

    def resume(self):
        self.step()
        weights, fresh = get_model_state_dict(self.twins.model), Program(*self._drawn)
        for _ in range(self.wrappings):
            fresh.wrap_again()
        set_model_state_dict(fresh.twins.model, weights)
        fresh.twins.twin.load_state_dict(copy.deepcopy(self.twins.twin.state_dict()))
        self.twins = fresh.twins

    def _name(self, index, condition=None):
        names = [
            name
            for name, module in self.twins.twin.named_modules()
            if next(module.parameters(), None) is not None
            and (condition is None or condition(name))
        ]
        return names[index % len(names)]

    def _is_unit(self, module):
        return isinstance(module, FSDP) or hasattr(type(module), "reshard")

    def _units_in(self, name):
        return any(map(self._is_unit, part_of(self.twins.model, name).modules()))

    def _can_run(self, name):
        """Whether no unit outside the part owns weights of it."""
        part = part_of(self.twins.model, name)
        steps = name.split(".")
        if not name or self._is_unit(part):
            return True
        if not any(
            self._is_unit(part_of(self.twins.model, ".".join(steps[:n]))) for n in range(len(steps))
        ):
            return True
        return isinstance(part, nn.Sequential) and all(map(self._is_unit, part))
