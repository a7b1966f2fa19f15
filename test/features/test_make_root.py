"""make_root: a plain module as the root of its units."""

import copy
import dataclasses
import itertools

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils.checkpoint import checkpoint

from harness.case import RankTest, apis, device, fault, needs, standalone
from harness.models import (
    CONFIGS,
    WIDTH,
    Block,
    Leaf,
    Net,
    hybrid_sharding,
    low_precision,
    part_of,
    rootless,
    tied_net,
    wide_net,
    wrap,
    wrap_blocks,
)
from harness.recording import collectives_of
from harness.twins import Twins, from_every_rank, through
from torch_overrides import clip_grad_norm_, make_root, no_sync, revert
from torch_overrides.core.registry import UNITS
from torch_overrides.features import reducer


@instantiate_parametrized_tests
class TestMakeRoot(RankTest):
    @parametrize("api", apis())
    def test_the_model_stays_what_it_is(self, api):
        twins = Twins(api, sharder=wrap_blocks)
        twins.train(through("encoder"))
        model, keys = twins.model, list(twins.model.state_dict())
        for _ in range(2):
            self.assertIs(make_root(model), model)
        self.assertIs(type(model), Net)
        self.assertEqual(list(model.state_dict()), keys)
        twins.train()

    @parametrize("api", apis())
    def test_any_entry(self, api):
        for config in CONFIGS[api]:
            twins = Twins(api, sharder=rootless, **config)
            for name in ("branch", "head", "", "encoder", "decoder.leaf", ""):
                twins.train(through(name), steps=1)
                twins.infer(through(name))
            twins.train(lambda model, x: model.score(x) + model(x))
            twins.infer(lambda model, x: model.generate(x))

    @fault("sequences mismatch")
    @parametrize("api", apis())
    def test_units_behave_as_under_a_real_root(self, api):
        def stack():
            return nn.Sequential(Block(), Block(), Block())

        options = {"forward_prefetch": True} if api == 1 else {}
        made, real = (
            Twins(api, stack, rootless, **options),
            Twins(api, stack, by_hand=True, **options),
        )
        for _ in range(2):
            self.assertEqual(collectives_of(made.backward), collectives_of(real.backward))
        made.losses()
        made.assert_idle()
        streams = {
            id(unit._unshard_stream if api == 1 else unit._get_fsdp_state()._comm_ctx)
            for unit in made.model
        }
        self.assertEqual(len(streams), 1)

    @fault(r"Expected 7 but got 8")
    @parametrize("api", apis())
    def test_parameters_and_buffers_start_from_rank_0(self, api):
        model = wrap_blocks(Net().to(device()), api)
        model.register_buffer("count", torch.tensor(self.rank + 7, device=device()))
        for module in (model.head, model.branch[1]):
            nn.init.constant_(module.weight, self.rank + 1)
        make_root(model, ignored_params=[model.branch[1]])
        self.assertEqual((model.count.item(), model.head.weight.mean().item()), (7, 1))
        self.assertEqual(model.branch[1].weight.mean().item(), self.rank + 1)

    @parametrize("api", apis())
    def test_frozen_unused_and_tied_parameters(self, api):
        def make():
            net = tied_net()
            net.head.bias.requires_grad_(False)
            net.spare = nn.Linear(2, 2)
            return net

        twins = Twins(api, make, rootless)
        twins.backward()
        self.assertIsNone(twins.model.spare.weight.grad)
        self.assertIsNone(twins.model.head.bias.grad)
        twins.train()
        for model in twins:
            model.head.bias.requires_grad_(True)
        twins.train()

    @parametrize("api", apis())
    def test_parameters_that_one_rank_alone_uses(self, api):
        twins = Twins(api, sharder=rootless)
        for _ in range(2):
            batches = twins.batches()
            (twins.model.score if self.rank == 0 else twins.model.encoder)(
                batches[self.rank]
            ).sum().backward()
            (
                (twins.twin.score(batches[0]).sum() + twins.twin.encoder(batches[1]).sum()) / 2
            ).backward()
            twins.assert_same()
            twins.step()

    @parametrize("api", apis())
    def test_one_parameter_in_several_reentrant_checkpoints(self, api):
        def call(model, x):
            for _ in range(2):
                x = checkpoint(model.head, x.requires_grad_(), use_reentrant=True)
            return model(x)

        Twins(api, sharder=rootless).train(call)

    @standalone
    def test_every_rank_sends_its_buckets_after_fsdps_collectives(self):
        reducer.BUCKET_BYTES = 64
        twins = Twins(sharder=rootless)
        entry = twins.model.score if self.rank == 0 else twins.model.encoder
        loss = entry(twins.batches()[self.rank]).sum()
        first, second = from_every_rank([kind for kind, _ in collectives_of(loss.backward)])
        self.assertEqual(first, second)
        self.assertGreater(first.count("allreduce"), 1)
        self.assertEqual(set(first[first.index("allreduce") :]), {"allreduce"})

    @parametrize("api", apis())
    def test_a_reentrant_checkpoint_on_one_rank(self, api):
        def call(model, x, rank):
            hidden = model.decoder(model.branch(x))
            return checkpoint(model.head, hidden, use_reentrant=True) if rank == 0 else hidden

        twins = Twins(api, sharder=rootless)
        for _ in range(2):
            batches = twins.batches()
            call(twins.model, batches[self.rank], self.rank).mean().backward()
            (sum(call(twins.twin, x, at).mean() for at, x in enumerate(batches)) / 2).backward()
            twins.assert_same()
            twins.step()

    @fault(r"Expected 6 but got 0")
    def test_buffers_of_any_dtype_are_broadcast(self):
        model = wrap_blocks(Net().to(device()))
        names = [
            name for name in ("int16", "uint16", "float8_e4m3fn", "bool") if hasattr(torch, name)
        ]
        for name in names:
            values = torch.full((2, 3), 1 - self.rank, device=device()).to(getattr(torch, name))
            model.register_buffer(f"as_{name}", values.t())
        make_root(model)
        for name in names:
            self.assertEqual(getattr(model, f"as_{name}").float().sum().item(), 6)

    @fault(r"(?s)head\.bias\.grad, first.*are not close")
    def test_ranks_repeat_a_checkpoint_unequally(self):
        model = rootless(Net().to(device()))
        x = torch.ones(WIDTH, device=device(), requires_grad=True)
        model.decoder(
            sum(checkpoint(model.head, x, use_reentrant=True) for _ in range(self.rank + 1))
        ).sum().backward()
        first = model.head.bias.grad.clone()
        dist.broadcast(first, 0)
        self.assertEqual(model.head.bias.grad, first)

    @parametrize("api", apis())
    def test_the_output_is_the_models_own_object(self, api):
        @dataclasses.dataclass
        class Output:
            value: torch.Tensor
            extra: int = dataclasses.field(init=False, default=0)

        class Boxing(Net):
            def forward(self, x):
                self.last = Output(super().forward(x))
                return self.last

        twins = Twins(api, Boxing, rootless)
        twins.train(lambda model, x: model(x).value)
        self.assertIs(twins.model(twins.batches()), twins.model.last)

    @standalone
    def test_what_is_added_later_warns_until_make_root_is_repeated(self):
        changes = [
            ("", "head", Leaf(), "head.weight"),
            (
                "head",
                "weight",
                nn.Parameter(torch.ones(WIDTH, WIDTH, device=device())),
                "head.weight",
            ),
            ("", "scale", nn.Parameter(torch.ones(WIDTH, device=device())), "scale"),
        ]
        for (holder, attribute, value, name), entry in itertools.product(changes, ("", "decoder")):
            model = rootless(Net().to(device()))
            setattr(part_of(model, holder), attribute, copy.deepcopy(value.to(device())))
            new = model.get_parameter(name)
            new.data.add_(self.rank)
            x = torch.full((WIDTH,), self.rank + 1.0, device=device())
            with self.our_warnings() as warned:
                part_of(model, entry)(x)
                make_root(model)
                (model(x) * getattr(model, "scale", 1)).square().sum().backward()
            self.assertEqual(
                [each.split(" after")[0] for each in warned],
                [f"torch_overrides: {name} was added to Net"],
            )
            self.assertEqual(*from_every_rank((new.data.cpu(), new.grad.cpu())))

    @standalone
    @parametrize("api", apis())
    def test_revert_undoes_it(self, api):
        twins = Twins(api, sharder=rootless)
        twins.train()
        with self.assertWarnsRegex(UserWarning, "no longer synchronised"):
            revert()
        self.assertEqual(UNITS.listeners, [])
        twins.train(through("encoder"))

    @fault(r"Expected 0\.5 but got [01]\.0")
    def test_sparse_gradients(self):
        model = make_root(
            nn.Sequential(nn.Embedding(4, WIDTH, sparse=True), wrap(Leaf())).to(device())
        )
        model[0](torch.tensor([self.rank], device=device())).sum().backward()
        self.assertTrue(model[0].weight.grad.is_sparse)
        self.assertEqual(model[0].weight.grad.to_dense()[:, 0].tolist(), [0.5, 0.5, 0, 0])

    @parametrize("api", apis())
    def test_units_still_cast_their_own_inputs(self, api):
        def call(model, x):
            return model.decoder(model.head(model.encoder(x).double()))

        class Mixed(Net):
            forward = call

        def make():
            net = wide_net(api)()
            net.__class__ = Mixed
            return net

        twins = Twins(api, make, rootless, **low_precision(api, torch.float32))
        twins.train()
        twins.train(call)

    @fault("Booleans mismatch")
    @parametrize("api", apis(fsdp2=[needs("fsdp2_ignored_params")]))
    def test_what_fsdp_ignores_stays_local(self, api):
        net = Net().to(device())
        local = {net.head.weight, net.decoder.mix.weight}
        make_root(
            wrap_blocks(net, api, **{"ignored_states" if api == 1 else "ignored_params": local})
        )
        net(torch.full((2, WIDTH), float(self.rank), device=device())).square().sum().backward()
        for param, alike in (
            (net.head.bias, True),
            (net.head.weight, False),
            (net.decoder.mix.weight, False),
        ):
            first = param.grad.clone()
            dist.broadcast(first, 0)
            self.assertEqual(torch.equal(first, param.grad), alike or self.rank == 0)

    def test_a_unit_keeps_its_root_only_calls(self):
        twins = Twins(sharder=rootless)
        twins.train()
        with twins.model.decoder.no_sync():
            twins.backward()
        twins.backward()
        self.assertEqual(
            twins.model.decoder.clip_grad_norm_(9), clip_grad_norm_(twins.twin.decoder, 9)
        )

    @parametrize("api", apis())
    def test_a_later_root_takes_over(self, api):
        for outer in (make_root, lambda model: wrap(model, api)):
            twins = Twins(api, sharder=rootless)
            twins.train()
            twins.extend(nn.Sequential, nn.Linear(WIDTH, WIDTH))
            twins.model = outer(twins.model)
            twins.train()

    @parametrize("api", apis())
    def test_no_sync(self, api):
        for config, options in itertools.product(CONFIGS[api], ({"sharder": rootless}, {})):
            twins = Twins(api, **options, **config)
            for last in ("", "decoder"):
                with no_sync(twins.model):
                    log = collectives_of(twins.backward)
                self.assertLessEqual({kind for kind, _ in log}, {"allgather"})
                twins.train(through(last), steps=1)

    def refusal(self, model, **options):
        before = dict(vars(model))
        with self.assertRaises(ValueError) as raised:
            make_root(model, **options)
        self.assertEqual(vars(model).keys(), before.keys())
        return str(raised.exception)

    @standalone
    def test_refusals(self):
        first, tied = Leaf().to(device()), Leaf().to(device())
        tied.weight = first.weight
        alone = [dist.new_group([rank]) for rank in range(self.world_size)][self.rank]
        ambiguous = nn.Sequential(
            wrap(Leaf()), wrap(Leaf(), process_group=alone), Leaf().to(device())
        )
        rooted = Twins().model
        models = [
            Net(),
            nn.Sequential(wrap(Leaf()), Leaf().to("meta" if self.rank else device())),
            nn.Sequential(wrap(first), tied),
            nn.Sequential(wrap(Leaf()), wrap(Leaf(), use_orig_params=True)),
            rooted.encoder,
        ]
        self.assertExpectedInline(
            "\n".join(map(self.refusal, models)),
            """\
make_root cannot take this Net: it holds no FSDP unit. Shard its blocks first.
make_root cannot take this Sequential: 1.weight is on the meta device. Materialise the model first. (seen on rank 1)
make_root cannot take this Sequential: 1.weight is outside every unit but tied to a weight that FSDP has sharded. Put the modules that share it in one unit, or leave them all unwrapped. (seen on rank 0)
make_root cannot take this Sequential: its units differ in use_orig_params. Give them all one value. (seen on rank 0)
make_root cannot take this Sequential: it is part of a model that has a root. Pass the outermost module.""",  # noqa: E501
        )
        self.assertIn("ambiguous. Pass process_group.", self.refusal(ambiguous))
        make_root(ambiguous, process_group=dist.group.WORLD)
        self.assertEqual([each.check_is_root() for each in ambiguous[:2]], [False, False])

    @standalone
    @needs("fsdp2")
    def test_both_apis_in_one_model_are_refused(self):
        self.assertIn("mixes", self.refusal(nn.Sequential(wrap(Leaf()), wrap(Leaf(), 2))))


@instantiate_parametrized_tests
class TestFourRanks(RankTest):
    @property
    def world_size(self):
        return 4

    @fault(r"(?s)clip_grad_norm_\(model.*(Scalars are not close|mixed torch\.Tensor and DTensor)")
    @parametrize("api", apis())
    def test_hybrid_sharding(self, api):
        twins = Twins(api, sharder=rootless, **hybrid_sharding(api))
        twins.backward()
        self.assertEqual(*(clip_grad_norm_(model, 0.1) for model in twins))
        twins.train()

    @fault(r"Expected [02]\.5 but got")
    def test_averaging_stays_within_the_units_group(self):
        group, _ = dist.new_subgroups(2)
        model = make_root(nn.Sequential(wrap(Leaf(), process_group=group), Leaf().to(device())))
        (model(torch.ones(WIDTH, device=device())).sum() * self.rank).backward()
        self.assertEqual(model[1].bias.grad[0].item(), 0.5 if self.rank < 2 else 2.5)


if __name__ == "__main__":
    run_tests()
