"""What programs do with weights that a forward has left gathered, and stock torch gets right."""

import copy
import gc
import io
import pickle
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.utils import parametrize as parametrizations
from torch.nn.utils import prune
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

from harness.case import RankTest, apis, control, device, needs
from harness.models import DEFAULT, KEEP, WIDTH, Net, low_precision, shard, wide_net, wrap
from harness.recording import collectives_of, meetings_of, operations_of
from harness.twins import Twins


def validated(api, **options):
    twins = Twins(api, **options)
    twins.renew_optimizers()
    twins.infer()
    return twins


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    assert b"overrides" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@control
@instantiate_parametrized_tests
class TestKept(RankTest):
    @parametrize("api", apis())
    def test_one_rank_saves_copies_and_prints_the_head(self, api):
        twins = validated(api)
        weight, wanted = twins.model.head.weight, twins.twin.head.weight
        if self.rank == 0:
            for value in (weight.detach(), weight.data, weight.detach().clone()):
                for result in (saved_and_loaded(value), copy.deepcopy(value), nn.Parameter(value)):
                    self.assertIn(id(type(result)), (id(torch.Tensor), id(nn.Parameter)))
                    self.assertEqual((vars(result), result), ({}, wanted))
                self.assertEqual(repr(value), repr(wanted.data))
        self.assertEqual(meetings_of(twins.infer), 0)
        twins.train()

    @needs("fsdp2")
    def test_parameters_are_the_whole_copies(self):
        twins = validated(2)
        weight, wanted = twins.model.head.weight, twins.twin.head.weight
        self.assertIs(next(twins.model.head.parameters()), weight)
        self.assertIn(type(weight), [nn.Parameter])
        self.assertEqual(repr(weight), repr(wanted))
        for result in (
            saved_and_loaded(weight),
            copy.deepcopy(weight),
            nn.Parameter(weight),
            type(weight)(weight.data),
        ):
            self.assertIs(type(result), nn.Parameter)
            self.assertEqual((vars(result), result), ({}, wanted))

    def test_fsdp1s_parameters_keep_their_class(self):
        for config in ({}, DEFAULT[1]):
            for param in validated(1, **config).model.parameters():
                self.assertIs(type(param), nn.Parameter)

    @needs("fsdp2")
    def test_a_gradient_hook_and_autograd_grad(self):
        twins = validated(2)
        x = twins.batches()[self.rank]
        gradients = [
            torch.autograd.grad(model.head(x).square().sum(), list(model.head.parameters()))
            for model in twins
        ]
        self.assertEqual(*gradients)
        twins.infer()
        for model in twins:
            next(model.head.parameters()).register_hook(torch.triu)
        twins.train()

    @needs("fsdp2")
    def test_zero_grad_drops_a_microbatch_that_was_not_reduced(self):
        twins = Twins(2, **KEEP[2])
        twins.renew_optimizers()
        for is_on in (False, True):
            twins.model.set_requires_gradient_sync(is_on)
            twins.model.set_reshard_after_backward(is_on)
            for model in twins:
                model.zero_grad()
            twins.backward()
        twins.assert_same()

    @needs("fsdp2")
    def test_one_rank_draws_a_saliency_map_with_the_heads_weight(self):
        twins = validated(2)
        x = twins.batches()[0].requires_grad_()
        if self.rank == 0:
            backward = (x @ twins.model.head.weight.T).sum().backward
            self.assertEqual(collectives_of(backward), [])
            twins.model.zero_grad()
        twins.train()

    @parametrize("api", apis())
    def test_zeroing_and_restoring_keeps_the_full_precision(self, api):
        twins = validated(api, net=wide_net(api), **low_precision(api, torch.float32))
        for save in (torch.clone, lambda tensor: torch.tensor(tensor.tolist(), device=device())):
            saved = save(twins.model.head.weight.data)
            twins.model.head.weight.data.zero_()
            with torch.no_grad():
                self.assertEqual(meetings_of(lambda: twins.model(twins.batches()[0])), 0)
            twins.model.head.weight.data.copy_(saved)
            twins.infer()
        twins.tolerance = 1e-12
        twins.assert_same()

    @needs("fsdp2")
    def test_surgery_on_the_head(self):
        for operate in (
            lambda head: prune.l1_unstructured(head, "weight", 0.5),
            lambda head: parametrizations.register_parametrization(head, "weight", nn.Tanh()),
            lambda head: setattr(head, "bias", None),
            lambda head: setattr(head, "bias", nn.Parameter(torch.ones_like(head.bias))),
            lambda head: nn.init.constant_(head.weight, 0.5),
            lambda head: head.double().register_forward_pre_hook(lambda _, x: x[0].double()),
        ):
            twins = validated(2)
            for model in twins:
                operate(model.head)
            twins.infer()

    @parametrize("api", apis())
    def test_a_forward_that_edits_its_copy_beside_a_held_alias(self, api):
        twins = Twins(api, lambda: nn.Embedding(4, WIDTH, max_norm=0.5), wrap, **DEFAULT[api])
        held = [param.detach() for param in twins.model.parameters()]
        with torch.no_grad():
            for row in (0, 1, 2, 3):
                tokens = torch.tensor([row], device=device())
                self.assertEqual(meetings_of(lambda: twins.model(tokens)), 0)
        del held

    @parametrize("api", apis())
    def test_a_late_rank_is_not_waited_for_on_the_store(self, api):
        twins = validated(api)
        time.sleep(0.2 * self.rank)
        self.assertEqual(meetings_of(twins.infer), 0)

    @parametrize("api", apis())
    def test_threads_read_a_weight(self, api):
        twins = validated(api)
        with ThreadPoolExecutor(4) as pool:
            norms = list(pool.map(lambda _: twins.model.head.weight.norm().item(), range(500)))
        self.assertEqual(set(norms), {twins.twin.head.weight.norm().item()})

    @needs("fsdp2")
    def test_shards_and_tensors_with_attributes_are_copied_as_they_are(self):
        twins = validated(2)
        held = twins.optimizers[0].param_groups[0]["params"]
        clone = twins.model.head.weight.detach().clone()
        clone.note = "best"
        self.assertEqual(vars(pickle.loads(pickle.dumps(clone))), {"note": "best"})
        torch.testing.assert_close(clone, twins.twin.head.weight)
        for param in held:
            self.assertIs(type(param), type(param + 1))
            self.assertEqual(param.norm(), (1 - (1 - copy.deepcopy(param))).norm())
            self.assertNotIn(b"overrides", pickle.dumps(param))

    @needs("fsdp2")
    def test_foreach_in_its_other_spellings_and_a_sparse_operand(self):
        twins, results = validated(2), []
        with torch.no_grad():
            for params in (list(model.head.parameters()) for model in twins):
                torch._foreach_add_(params, other=[torch.ones_like(each) for each in params])
                torch._foreach_addcmul_(params, params, params, torch.tensor([0.1, 0.2]))
                params[0].add_(torch.eye(WIDTH, device=device()).to_sparse())
                results.append(torch._foreach_pow(2.0, params))
        self.assertEqual(*results)
        twins.infer()

    @needs("fsdp2")
    def test_a_copy_is_resized_and_then_edited(self):
        twins = validated(2)
        for param in (param for model in twins for param in model.head.parameters()):
            param.data = torch.cat([param.data, param.data])
            param.data.add_(1)
        twins.infer()

    def test_one_rank_clamps_a_view_between_forwards_with_gradients(self):
        twins = Twins(1, **KEEP[1])
        twins.losses()
        if self.rank == 0:
            twins.model.head.bias.data.clamp_(-9, 9)
        self.assertEqual(meetings_of(twins.losses), 0)

    @needs("fsdp2")
    def test_a_dispatch_mode_sees_none_of_our_operations(self):
        twins = validated(2, net=wide_net(2), **low_precision(2, torch.float32))
        self.assertEqual(
            *(operations_of(lambda: model.head.weight.detach() * 2) for model in twins)
        )

    @needs("fsdp2")
    def test_a_copy_does_not_keep_the_model_alive(self):
        twins = validated(2)
        weight, model = twins.model.head.weight, weakref.ref(twins.model)
        clone = weight.detach().clone()
        wanted = twins.twin.head.weight
        del twins
        gc.collect(), gc.collect()
        self.assertIsNone(model())
        self.assertEqual(clone.mul_(2), wanted * 2)

    @needs("fake_collectives")
    def test_a_memory_estimate_with_fake_tensors(self):
        mesh = init_device_mesh(device().type, (dist.get_world_size(),))
        with FakeTensorMode(), device():
            model = shard(Net(), 2, mesh=mesh)
            with torch.no_grad():
                model(torch.ones(3, WIDTH))
            sum(model(torch.ones(3, WIDTH)).sum() for _ in range(2)).backward()
            self.assertEqual(model.head.weight.grad.shape, (WIDTH, WIDTH))

    @pytest.mark.slow
    @needs("fsdp2")
    @needs("compile")
    def test_tracing_the_head_and_compiling_a_loss_that_takes_its_weight(self):
        twins = validated(2)
        x = twins.batches()[0]
        for convert in (
            # Older releases are strict by default, and then export no module that FSDP manages.
            lambda head: torch.export.export(head, (x,), strict=False).module(),
            torch.fx.symbolic_trace,
            lambda head: torch.compile(head, backend="aot_eager", fullgraph=True),
        ):
            twins.infer()
            with torch.no_grad():
                self.assertEqual(convert(twins.model.head)(x), twins.twin.head(x))
        project = torch.compile(
            lambda h, w: h @ w.T + w.data[0], backend="aot_eager", fullgraph=True
        )
        twins.train(lambda model, x: project(model(x), model.head.weight))

    @pytest.mark.slow
    @needs("compile")
    @parametrize("api", apis())
    @parametrize("trace_numpy", [False, True])
    def test_a_weight_that_is_left_unsharded_breaks_no_graph(self, api, trace_numpy):
        twins = validated(api)
        x, weight = twins.batches()[0], twins.model.head.weight
        is_parameter = isinstance(weight, nn.Parameter)

        def use(w):
            whole = nn.functional.linear(x, w) + x @ w.t() + torch.stack([w, w]).norm()
            return whole * w.size(1) + w[0].detach(), isinstance(w, nn.Parameter)

        torch.compiler.reset()
        with torch.no_grad(), torch._dynamo.config.patch(trace_numpy=trace_numpy):
            result = torch.compile(use, backend="aot_eager", fullgraph=True)(weight)
            self.assertEqual(result, (use(twins.twin.head.weight)[0], is_parameter))
        twins.train()

    @pytest.mark.slow
    @needs("compile")
    @needs("export_without_dynamo")
    @parametrize("api", apis())
    @parametrize("exported", ["head", "constant", "closure"])
    def test_one_rank_exports_a_weight_that_is_left_unsharded(self, api, exported):
        twins = validated(api)
        x, head = twins.batches()[0], twins.model.head
        weight, bias = head.weight, head.bias

        class Constant(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight, self.bias = weight.detach(), bias.detach()

            def forward(self, x):
                return x @ self.weight.t() + self.bias

        class Closure(nn.Module):
            def forward(self, x):
                return nn.functional.linear(x, weight, bias)

        if self.rank == 0:
            module = {"head": head, "constant": Constant(), "closure": Closure()}[exported]
            with torch.no_grad():
                program = torch.export.export(module, (x,), strict=False)
                self.assertEqual(program.module()(x), twins.twin.head(x))
        twins.train()

    @pytest.mark.slow
    @needs("compiled_parameter_subclasses")
    def test_compiling_code_that_takes_a_shard_or_a_parameter_subclass(self):
        class Tagged(nn.Parameter):
            pass

        shard = validated(2).optimizers[0].param_groups[0]["params"][-1]
        tagged = Tagged(torch.ones(2))
        double = torch.compile(lambda each: each.data * 2, backend="aot_eager", fullgraph=True)
        self.assertEqual(double(tagged), tagged * 2)
        double = torch.compile(lambda each: each * 2, backend="aot_eager", fullgraph=True)
        self.assertEqual(double(shard), shard * 2)


if __name__ == "__main__":
    run_tests()
