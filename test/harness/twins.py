"""A sharded model beside its unsharded twin.

Comparisons read each rank's shards directly. Going through ``state_dict()``
would touch the root, and so change the very order under test.
"""

import copy
import functools
import itertools
import re

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.testing import assert_close

from .case import device
from .models import WIDTH, Net, part_of, shard

# How a backward that does not come through a unit's outputs may end: torch's errors, and then ours.
REFUSALS = re.compile(
    r"setStorage: .* out of bounds|data is not allocated yet"
    r"|expected to be in states|Expects `BACKWARD_PRE`|Expects the handle training"
    r"|The size of tensor a .* must match"  # an unsharded gradient is added to a sharded one
    r"|would miss a gradient"
)


def whole(value):
    """Gather a DTensor or ShardedTensor."""
    if hasattr(type(value), "full_tensor"):
        return value.to(device()).full_tensor()  # it may be offloaded
    if not hasattr(type(value), "local_shards"):
        return value
    mine = [(each.metadata.shard_offsets[0], each.tensor.cpu()) for each in value.local_shards()]
    pieces = sorted(itertools.chain(*from_every_rank(mine)), key=lambda piece: piece[0])
    return torch.cat([tensor for _, tensor in pieces]).to(device())


def assert_same_state(got, wanted, tolerance=1e-5):
    assert_close(
        {key: whole(value) for key, value in got.items()},
        dict(wanted),
        atol=tolerance,
        rtol=tolerance,
    )


def through(name=""):
    return lambda model, x: part_of(model, name)(x)


def fsdp2_groups(model):
    states = {
        each._get_fsdp_state(): None
        for each in model.modules()
        if hasattr(type(each), "_get_fsdp_state")
    }
    for state in states:
        yield from filter(
            None, vars(state).get("_fsdp_param_groups") or [vars(state).get("_fsdp_param_group")]
        )


def gathered_units(model):
    """Say for each FSDP1 handle and FSDP2 group whether it holds its whole weights."""
    flat_params = [unit._handle.flat_param for unit in FSDP.fsdp_modules(model) if unit._handle]
    buffers = [getattr(each, "_full_param_padded", torch.empty(0)) for each in flat_params]
    return [
        *(buffer.untyped_storage().size() > 0 for buffer in buffers),
        *(group.is_unsharded for group in fsdp2_groups(model)),
    ]


def from_every_rank(value):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, value)
    return everyone


class Twins:
    def __init__(self, api=1, net=Net, sharder=shard, tolerance=1e-5, momentum=0.0, **options):
        torch.manual_seed(0)
        self.api, self.tolerance = api, tolerance
        self.make_optimizer = functools.partial(torch.optim.SGD, lr=0.1, momentum=momentum)
        self.twin = net().to(device())
        self.plain = copy.deepcopy(self.twin)
        self._twin_of = dict(zip(self.plain.modules(), self.twin.modules()))
        self.model = sharder(self.plain, api, **options)
        self.run_backward = torch.Tensor.backward
        self._seeds = itertools.count()
        self._optimizers = None

    def __iter__(self):
        return iter((self.model, self.twin))

    @property
    def optimizers(self):
        if self._optimizers is None:
            self.renew_optimizers()
        return self._optimizers

    def renew_optimizers(self, name=""):
        self._optimizers = [self.make_optimizer(part_of(each, name).parameters()) for each in self]

    def extend(self, outer, extra):
        """Put both models inside ``outer(model, extra)``."""
        extra = extra.to(device(), next(self.twin.parameters()).dtype)
        twin_extra = copy.deepcopy(extra)
        self._twin_of.update(zip(extra.modules(), twin_extra.modules()))
        self.model, self.twin = outer(self.model, extra), outer(self.twin, twin_extra)
        self._optimizers = None

    def copied(self, name=""):
        """Return deep copies of both models, or of one part of each, as twins of their own."""
        twins, ours, theirs = copy.copy(self), {}, {}
        twins.model = copy.deepcopy(part_of(self.model, name), ours)
        twins.twin = copy.deepcopy(part_of(self.twin, name), theirs)
        twins._twin_of = {
            ours[id(module)]: theirs[id(twin)]
            for module, twin in self._twin_of.items()
            if id(module) in ours and id(twin) in theirs
        }
        twins.plain, twins._optimizers = ours.get(id(self.plain)), None
        return twins

    def batches(self):
        """One batch for each rank."""
        generator = torch.Generator().manual_seed(next(self._seeds))
        batches = torch.randn(dist.get_world_size(), 3, WIDTH, generator=generator)
        return batches.to(device(), next(self.twin.parameters()).dtype)

    def losses(self, call=None):
        call, batches = call or through(), self.batches()
        mine = _loss(call(self.model, batches[dist.get_rank()].clone()))
        return mine, sum(_loss(call(self.twin, x.clone())) for x in batches) / len(batches)

    def backward(self, call=None):
        mine, twins = self.losses(call)
        self.run_backward(mine)
        twins.backward()

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def train(self, call=None, steps=2, resharded=True):
        kept = gathered_units(self.model)  # by earlier forwards; only a backward frees those
        for _ in range(steps):
            self.backward(call)
            self.assert_same()
            self.step()
        self.assert_same()
        self.assert_idle(resharded and (call is None or not any(kept)))

    def infer(self, call=None):
        call, x = call or through(), self.batches()[dist.get_rank()]
        with torch.no_grad():
            output = call(self.model, x)
            self._assert_close(output, call(self.twin, x), "output")
        return output

    def assert_same_state(self, name=""):
        assert_same_state(*(part_of(each, name).state_dict() for each in self), self.tolerance)

    def train_unless_refused(self, call):
        """Take one step. Return None if it was right, or else the error that stopped it.

        After an error the model may be unusable. A wrong number without one fails the test.
        """
        self._optimizers = self.optimizers  # a program builds them before its first forward
        try:
            self.backward(call)
            self.assert_same_or_step()
        except (RuntimeError, ValueError, AssertionError) as error:
            if not REFUSALS.search(str(error)):
                raise
            return str(error)
        self.step()
        self.assert_same()
        return None

    def assert_same_or_step(self, **options):
        """As ``assert_same``, but let an optimizer's step refuse the wrong gradients first."""
        try:
            self.assert_same(**options)
        except AssertionError:
            # As an optimizer does that was built before the forward, this holds FSDP2's shards.
            groups = fsdp2_groups(self.model)
            shards = [each.sharded_param for group in groups for each in group.fsdp_params]
            torch.optim.SGD(shards or self.model.parameters(), lr=0).step()
            raise

    def assert_same(self, gradients=True, edited_while_kept=()):
        """Check this rank's share of every weight and gradient against the twin's.

        For the twin's layers in ``edited_while_kept``, the value may still be only in the gathered
        parameter.
        """
        flattened = {
            info.module
            for unit in FSDP.fsdp_modules(self.model)
            if unit._handle is not None
            for info in unit._handle.flat_param._param_infos
        }
        for module, name, value, gradient, share in self._shares():
            wanted = getattr(self._twin_of[module], name)
            if self._twin_of[module] in edited_while_kept and self._shows(module, name, wanted):
                value = share(module._parameters[name].detach())
            self._assert_close(value, share(wanted.detach()), f"{type(module).__name__}.{name}")
            if gradients:
                # A flat parameter has one gradient for all of its weights, used or not.
                may_be_zero = wanted.grad is None and module in flattened
                assert (gradient is None) == (wanted.grad is None) or may_be_zero, (
                    f"gradient of {type(module).__name__}.{name} differs from the twin's: "
                    f"{gradient} against {wanted.grad}"
                )
                self._assert_close(
                    torch.zeros_like(value) if gradient is None else gradient,
                    share(torch.zeros_like(wanted) if wanted.grad is None else wanted.grad),
                    f"gradient of {type(module).__name__}.{name}",
                )

    def assert_idle(self, resharded=True):
        for unit in FSDP.fsdp_modules(self.model):
            assert unit.training_state.name == "IDLE", unit.training_state
            if (handle := unit._handle) is not None:
                assert handle._training_state.name == "IDLE", "a unit is left in a pass"
                assert not handle._prefetched, "a unit is left prefetched"
                gathered = getattr(handle.flat_param, "_full_param_padded", torch.empty(0))
                # No backward frees a frozen unit that keeps its weights after forward.
                if not handle.flat_param.requires_grad and _keeps_weights(unit, self.model):
                    continue
                assert not resharded or gathered.untyped_storage().size() == 0, (
                    "a unit is still gathered"
                )
        for group in fsdp2_groups(self.model):
            assert group._training_state.name == "IDLE", group._training_state
            assert group._all_gather_result is None
            is_frozen = not any(each.sharded_param.requires_grad for each in group.fsdp_params)
            if is_frozen and group.post_forward_mesh_info is None:
                continue
            assert not resharded or group.is_sharded, "a unit is still gathered"

    def assert_freed_as_set(self):
        """After a forward, only a root, or a unit that was told to, still holds its weights."""
        self.assert_idle(resharded=False)
        for unit in FSDP.fsdp_modules(self.model):
            if unit._handle is not None and not _keeps_weights(unit, self.model):
                assert not gathered_units(unit)[0], "a unit is still gathered"
        for group in fsdp2_groups(self.model):
            keeps = group.post_forward_mesh_info is None or len(group.modules) > 1
            assert keeps or not group.is_unsharded, "a unit is still gathered"

    def _shows(self, module, name, wanted):
        shown = module._parameters.get(name)
        if shown is None or hasattr(shown, "to_local") or shown.shape != wanted.shape:
            return False
        return torch.allclose(shown.detach().to(wanted), wanted, self.tolerance, self.tolerance)

    def _assert_close(self, got, wanted, what):
        got = got.detach().to(wanted.device, wanted.dtype)
        if got.shape != wanted.shape or not torch.allclose(
            got, wanted, self.tolerance, self.tolerance
        ):
            raise AssertionError(f"{what} differs from the twin's:\n{got}\n{wanted}")

    def _shares(self):
        """Yield (module, name, local value, local gradient, how to cut the twin's alike)."""
        sharded = set()
        for unit in FSDP.fsdp_modules(self.model):
            if unit._handle is not None:
                flat = unit._handle.flat_param
                sharded.update(
                    (info[1], info[0]) for info in (*flat._param_infos, *flat._shared_param_infos)
                )
                yield from _fsdp1_shares(flat)
        for group in fsdp2_groups(self.model):
            for param in group.fsdp_params:
                info, value = param._module_info, param.sharded_param
                sharded.update(
                    [
                        (info.module, info.param_name),
                        *zip(info.shared_modules, info.shared_param_names),
                    ]
                )
                gradient = None if value.grad is None else value.grad.to_local()
                yield (
                    info.module,
                    info.param_name,
                    value.to_local(),
                    gradient,
                    _rows_of(value.device_mesh),
                )
        for module in self.model.modules():
            for name, param in module._parameters.items():
                if param is not None and name != "_flat_param" and (module, name) not in sharded:
                    yield module, name, param, param.grad, lambda tensor: tensor


def _keeps_weights(unit, model):
    """Whether an FSDP1 unit is set to keep them, or no unit around it has been initialised."""
    return unit.sharding_strategy.name != "FULL_SHARD" or not any(
        outer._exec_order_data is unit._exec_order_data and unit in FSDP.fsdp_modules(outer)[1:]
        for outer in FSDP.fsdp_modules(model)
    )


def _loss(output):
    return (output.to(torch.promote_types(output.dtype, torch.float32)) - 0.5).square().mean()


def _fsdp1_shares(flat):
    for at, (info, place) in enumerate(zip(flat._param_infos, flat._shard_param_infos)):
        if not place.in_shard:
            continue
        here = slice(place.offset_in_shard, place.offset_in_shard + place.numel_in_shard)
        there = slice(place.intra_param_start_idx, place.intra_param_end_idx + 1)
        if flat._params is not None:
            gradient = flat._params[at].grad
        else:
            assert flat.grad is None or flat.grad.shape == flat.shape, "a gradient was not reduced"
            gradient = None if flat.grad is None else flat.grad[here]
        gradient = None if gradient is None else gradient.flatten()
        yield (
            info.module,
            info.param_name,
            flat.detach()[here],
            gradient,
            lambda t, s=there: t.flatten()[s],
        )


def _rows_of(mesh):
    index, count = mesh.get_coordinate()[-1], mesh.shape[-1]

    def share(tensor):
        rows = -(-len(tensor) // count)
        return tensor[index * rows : (index + 1) * rows]

    return share
