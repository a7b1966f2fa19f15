"""generate() and calls of inner modules change nothing where stock torch is right."""

import copy
import inspect
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    subtest,
)

from harness.case import RankTest, apis, control, device, fault, needs, standalone
from harness.models import CONFIGS, DEFAULT, WIDTH, Block, Leaf, Net, low_precision, wide_net, wrap
from harness.recording import collectives_of, meetings_of
from harness.twins import Twins, assert_same_state, through


def generating(body, make=Net):
    def make_generating():
        net = make()
        net.__class__ = type("Net", (Net,), {"generate": body})
        return net

    return make_generating


def generate(model, x):
    return model.generate(x)


def with_head(head, make=Net):
    def make_with_head():
        net = make()
        net.head = head().to(net.head.weight.dtype)
        return net

    return make_with_head


@instantiate_parametrized_tests
class TestGenerate(RankTest):
    @control
    @needs("fsdp2")
    def test_an_idle_rank_keeps_in_step_with_plain_forwards(self):
        twins = Twins(2, generating(lambda self, x: self(self(x))), reshard_after_forward=True)
        call = generate if self.rank == 0 else lambda model, x: model(model(x))
        self.assertEqual(meetings_of(lambda: twins.infer(call)), 0)
        twins.train()

    @control
    @parametrize("api", apis())
    def test_it_reads_a_state_dict(self, api):
        models = []
        twins = Twins(api, generating(lambda self, _: models[0].state_dict()))
        models.append(twins.model)
        assert_same_state(twins.model.generate(None), twins.twin.state_dict())
        twins.train()

    @standalone
    @needs("fsdp2")
    def test_an_attribute_is_a_plain_tensor_and_parameters_are_shards(self):
        def read(self, _):
            return next(self.head.parameters()).full_tensor(), self.head.weight.data

        twins = Twins(2, generating(read))
        for weight in twins.model.generate(None):
            self.assertIs(type(weight), torch.Tensor)
            self.assertEqual(weight, twins.twin.head.weight)

    @control
    def test_it_summons_its_wrapper(self):
        def summoning(self, x):
            with FSDP.summon_full_params(twins.model, recurse=False, writeback=False):
                return self.head(x)

        twins = Twins(1, generating(summoning), use_orig_params=True)
        twins.infer(generate)
        twins.train()

    @control
    @parametrize("api", apis())
    def test_one_rank_generates_with_no_sharded_weight(self, api):
        twins = Twins(api, generating(lambda self, x: x.type_as(next(self.parameters())) * 2))
        if self.rank == 0:
            self.assertEqual(meetings_of(lambda: twins.infer(generate)), 0)

    @standalone
    @parametrize("api", apis())
    def test_one_rank_that_reads_a_sharded_weight_gets_an_error(self, api):
        twins = Twins(api, generating(lambda self, x: x.type_as(self.head.weight) * 2))
        os.environ["TORCH_OVERRIDES_TIMEOUT"] = "0.3"
        if self.rank == 0:
            with self.assertRaisesRegex(RuntimeError, r"generate\(\) .* 1 did not.* every rank"):
                twins.model.generate(torch.ones(WIDTH, device=device()))
        del os.environ["TORCH_OVERRIDES_TIMEOUT"]
        dist.barrier()
        twins.infer(generate)
        twins.train()

    @parametrize("api", apis())
    def test_it_uses_a_weight_as_a_tensor_and_meets_once(self, api):
        def decode(self, x):
            weight = self.head.weight
            x = x * weight.numel() / WIDTH**2
            for _ in range(2):
                x = self.encoder(x) @ weight.T + self.head.bias[: weight.shape[0]]
            return x

        for config in (*CONFIGS[api], low_precision(api, torch.float32)):
            twins = Twins(api, generating(decode, wide_net(api)), **config)
            self.assertLessEqual(meetings_of(lambda: twins.infer(generate)), 1)
            twins.train(steps=1)
            twins.train(generate, resharded=False)

    @parametrize("api", apis())
    def test_it_bans_a_token_by_editing_the_bias(self, api):
        @torch.no_grad()
        def ban(self, x):
            self.head.bias[0] = -9
            return self.head(x)

        for config in CONFIGS[api]:
            Twins(api, generating(ban), **config).infer(generate)

    @parametrize("api", apis())
    def test_a_nested_unit_is_gathered_once_and_freed(self, api):
        class Decoder(Block):
            def generate(self, x):
                return self.mix(self.mix(x)), self.mix.weight[0]

        def make():
            net = Net()
            net.decoder = Decoder()
            return net

        twins = Twins(api, make, by_hand=True)
        twins.train()
        log = collectives_of(lambda: twins.infer(lambda model, x: sum(model.decoder.generate(x))))
        self.assertEqual(len(log), 1)
        twins.assert_idle()


@instantiate_parametrized_tests
class TestInnerCalls(RankTest):
    @fault("DTensor|data is not allocated yet|storage of size 0")
    @parametrize("api", apis())
    def test_a_module_that_returns_a_view_of_its_weight(self, api):
        class Table(nn.Embedding):
            def forward(self, x):
                return self.weight[: len(x)]

        def make():
            net = Net()
            net.decoder.table = Table(4, WIDTH)
            return net

        twins = Twins(api, make)
        twins.train(steps=1)
        with torch.no_grad():
            rows = twins.model.decoder.table([0, 1])
        self.assertTrue(rows.untyped_storage().size(), "data is not allocated yet")
        self.assertEqual(rows, twins.twin.decoder.table([0, 1]))
        twins.train(through("decoder.table"))

    @control
    @needs("fsdp2")
    def test_a_head_that_keeps_its_inputs_precision(self):
        class Casting(nn.Linear):
            def forward(self, x):
                return nn.functional.linear(x, self.weight.to(x.dtype), self.bias.to(x.dtype))

        make = with_head(lambda: Casting(WIDTH, WIDTH), wide_net(2))
        twins = Twins(2, make, **low_precision(2, torch.float32))
        twins.infer()
        self.assertEqual(twins.infer(through("head")).dtype, torch.float64)

    @needs("fsdp2")
    def test_a_subclass_that_needs_the_cast_still_gets_it(self):
        class Doubling(nn.Linear):
            def forward(self, x):
                return super().forward(x) * 2

        make = with_head(lambda: Doubling(WIDTH, WIDTH), wide_net(2))
        twins = Twins(2, make, **low_precision(2, torch.float32))
        twins.train(through("head"))
        twins.infer()
        twins.infer(through("head"))

    @parametrize("casts_itself", [False, subtest(True, decorators=[control])])
    def test_a_part_writes_to_a_dict_and_a_list(self, casts_itself):
        class Counting(Leaf):
            def forward(self, x, totals=None, seen=None):
                if totals is not None:
                    totals["calls"] = totals["calls"] + 1
                    seen.append(x)
                return super().forward(x)

        precision = MixedPrecision(torch.float32)
        twins = Twins(
            net=lambda: nn.Sequential(Counting()).double(), by_hand=True, mixed_precision=precision
        )
        twins.infer()
        x, zero = twins.batches()[0], torch.zeros((), dtype=torch.float64, device=device())
        totals, seen = {"calls": zero, "other": zero}, [zero]
        for each in (x.float(), x)[: 2 - casts_itself]:
            twins.model[0](each, totals, seen=seen)
            if each is not x:
                self.assertEqual(totals["calls"].dtype, torch.float64)
        self.assertEqual((totals["calls"].item(), len(seen)), (2 - casts_itself, 3 - casts_itself))
        self.assertTrue(totals["other"] is zero is seen[0])

    def test_a_dict_that_was_left_alone_is_cast_where_it_must_be(self):
        class Adding(Leaf):
            def forward(self, x, more=None):
                return super().forward(x) + (super().forward(more["x"]) if more else 0)

        precision = MixedPrecision(torch.float32)
        twins = Twins(
            net=lambda: nn.Sequential(Adding()).double(), by_hand=True, mixed_precision=precision
        )
        twins.infer()
        twins.train(lambda model, x: model[0](x.float() if model is twins.model else x, {"x": x}))

    @control
    @parametrize("api", apis())
    def test_threads_call_the_gathered_head(self, api):
        twins = Twins(api)
        twins.renew_optimizers()
        twins.infer()
        x = twins.batches()[0]
        with ThreadPoolExecutor(4) as pool:
            outputs = list(pool.map(torch.no_grad()(twins.model.head), [x] * 500))
        self.assertEqual(torch.stack(outputs), twins.twin.head(x).expand(500, -1, -1))
        twins.train()

    @control
    @parametrize("api", apis())
    def test_one_rank_traces_a_container(self, api):
        twins = Twins(api, lambda: nn.Sequential(nn.Sequential(Leaf()), Leaf()), wrap)
        if self.rank == 0:
            self.assertEqual(meetings_of(lambda: torch.fx.symbolic_trace(twins.plain)), 0)

    @control
    @parametrize("api", apis())
    def test_forward_and_generate_pass_for_methods(self, api):
        twins = Twins(api)
        for name in ("forward", "generate"):
            ours, plain = getattr(twins.plain, name), getattr(twins.twin, name)
            self.assertTrue(inspect.ismethod(ours) and ours.__self__ is twins.plain)
            self.assertEqual(inspect.getfullargspec(ours), inspect.getfullargspec(plain))
            self.assertEqual(inspect.signature(ours), inspect.signature(plain))
            self.assertIs(weakref.WeakMethod(ours)().__self__, twins.plain)
            self.assertEqual(inspect.getargs(ours.__code__), inspect.getargs(plain.__code__))

    @control
    @parametrize("api", apis())
    def test_introspection_does_not_notice_us(self, api):
        class Streaming(Net):
            def generate(self, x):
                yield x

        def public(module):
            return {name for name in vars(module) if not name.startswith("_")}

        twins = Twins(api, Streaming, **DEFAULT[api])
        for action in (twins.assert_same, twins.infer, twins.train):
            action()
            self.assertTrue(inspect.isgeneratorfunction(twins.plain.generate))
            for module, twin in twins._twin_of.items():
                self.assertIsNone(module._compiled_call_impl)
                # FSDP1 has no hook for a direct call of the forward of a module that it wraps.
                if api == 2 or not isinstance(module, Leaf):
                    self.assertEqual(public(module) - public(twin), set(), msg=str(type(module)))

    @control
    @pytest.mark.slow
    @needs("compile")
    def test_converting_the_module_inside_a_summon(self):
        twins = Twins(1, lambda: nn.Sequential(nn.Sequential(Leaf())), wrap, use_orig_params=True)
        x = twins.batches()[0]
        converters = [
            # Older releases are strict by default, and then export no module that FSDP manages.
            lambda module: torch.export.export(module, (x,), strict=False).module(),
            lambda module: torch.compile(module, backend="eager", fullgraph=True),
            *([torch.jit.script] if hasattr(torch.jit, "script") else []),
        ]
        with FSDP.summon_full_params(twins.model, writeback=False), torch.no_grad():
            for convert in converters:
                self.assertEqual(convert(twins.plain)(x), twins.twin(x))

    @control
    @parametrize("api", apis())
    def test_a_layer_that_is_made_from_anothers_dict_runs_itself(self, api):
        class Capped(nn.Linear):
            def forward(self, x):
                return super().forward(x).tanh()

        twins = Twins(api)
        for model in (twins.plain, twins.twin):
            capped = Capped.__new__(Capped)
            capped.__dict__ = model.head.__dict__
            model.head = capped
        twins.infer()

    @control
    @needs("fsdp2")
    def test_a_shallow_copy_of_an_lstm_runs_itself(self):
        twins, outputs = Twins(2, lambda: nn.Sequential(nn.LSTM(WIDTH, WIDTH)), wrap), []
        twins.model.unshard()
        x = twins.batches()
        for model in twins:
            lstm = copy.copy(model[0])
            lstm.batch_first = True
            with torch.no_grad():
                outputs.append(lstm(x)[0])
        self.assertEqual(*outputs)

    @control
    def test_a_parts_roots_are_its_outermost_units_until_the_root_has_run(self):
        twins = Twins()
        self.assertEqual(
            FSDP.fsdp_modules(twins.model.encoder, root_only=True), list(twins.model.encoder)
        )
        twins = Twins()
        twins.train()
        self.assertEqual(FSDP.fsdp_modules(twins.model.encoder, root_only=True), [])
        self.assertEqual(FSDP.fsdp_modules(twins.model, root_only=True), [twins.model])


@standalone
@instantiate_parametrized_tests
class TestWhatCannotBeLeftAlone(RankTest):
    @parametrize("api", apis())
    def test_a_backward_through_the_head_on_one_rank_gets_an_error(self, api):
        twins = Twins(api, **({"sharding_strategy": ShardingStrategy.NO_SHARD} if api == 1 else {}))
        twins.renew_optimizers()
        twins.infer()
        x = twins.batches()[0].requires_grad_()
        if self.rank == 0:
            os.environ["TORCH_OVERRIDES_TIMEOUT"] = "0.5"
            with self.assertRaisesRegex(
                RuntimeError, "layer of Net .* rank 1 did not.*autograd.grad"
            ):
                twins.model.head(x).sum().backward()
            twins.model.zero_grad()
        dist.barrier()
        twins.train()

    @needs("fsdp2")
    def test_an_optimizer_of_copies_and_an_edit_that_reshard_keeps_are_logged(self):
        twins = Twins(2)
        twins.infer()
        with self.our_notices() as said:
            twins.renew_optimizers("head")
            twins.model.head.bias.data.add_(1)
            twins.model.reshard()
        self.assertEqual(len(said), 2)
        self.assertIn("holds their shards", said[0])
        self.assertIn("unshard()", said[1])


if __name__ == "__main__":
    run_tests()
