"""What stock torch runs uncast stays uncast; only an operation that refuses its dtypes is cast."""

import itertools

import torch
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

from harness.case import RankTest, apis, device, needs, standalone
from harness.models import WIDTH, low_precision, wrap
from harness.twins import Twins, through


class Layer(nn.Linear):
    """Runs ``body(layer, x)`` where it is given one."""

    def forward(self, x, body=nn.Linear.forward):
        return body(self, x)


def parts(api):
    """Yield trained twins and a layer: one that the root owns, and on FSDP1 one that is a unit.

    They compute in float32 and are called with float64. An FSDP2 unit casts its own inputs.
    """

    def sharder(net, api, **options):
        net[0] = wrap(net[0], api, **options)
        return wrap(net, api, **options)

    def make():
        return nn.Sequential(Layer(WIDTH, WIDTH), Layer(WIDTH, WIDTH)).double()

    for name, is_kept in itertools.product(("0", "1")[api - 1 :], (False, True)):
        twins = Twins(api, make, sharder, **low_precision(api, torch.float32))
        twins.train(steps=1)
        if is_kept:
            twins.infer()
        yield twins, name


@standalone
@instantiate_parametrized_tests
class TestCasting(RankTest):
    @parametrize("api", apis())
    def test_timesteps_are_not_rounded(self, api):
        def embed(layer, steps):
            return nn.Linear.forward(layer, steps.sin().to(layer.weight.dtype))

        for twins, name in parts(api):
            twins.infer(lambda model, x: model.get_submodule(name)(x + 1e9, embed))

    @parametrize("api", apis())
    def test_only_the_operation_that_refuses_is_cast_and_the_layer_runs_once(self, api):
        def embed(layer, steps):
            runs.append(steps.dtype)
            return nn.Linear.forward(layer, steps.sin())

        for twins, name in parts(api):
            runs = []
            twins.infer(lambda model, x: model.get_submodule(name)(x + 1e9, embed))
            self.assertEqual(runs, [torch.float64] * 2)  # once in each of the twins
            twins.train(through(name))

    @needs("fsdp2")
    def test_a_units_forward_in_generate_sees_no_torch_function_mode(self):
        """Torch's attention would leave its fused path, and give other bits."""

        class Generating(Layer):
            def generate(self, x):
                return self(x, note_modes)

        def note_modes(layer, x):
            has_mode.append(torch.overrides.has_torch_function([x]))
            return x

        has_mode = []
        model = wrap(Generating(WIDTH, WIDTH).double(), 2, **low_precision(2, torch.float32))
        model.generate(torch.ones(WIDTH, dtype=torch.float64, device=device()))
        self.assertEqual(has_mode, [False])

    def test_nor_does_an_fsdp1_unit_that_casts_its_own_inputs(self):
        def note_modes(layer, x):
            has_mode.append(torch.overrides.has_torch_function([x]))
            return x

        twins, name = next(parts(1))
        unit, has_mode = twins.model.get_submodule(name), []
        unit.mixed_precision.cast_forward_inputs = True
        unit(twins.batches()[0], note_modes)
        self.assertEqual(has_mode, [False])

    @parametrize("api", apis())
    def test_no_other_error_is_retried(self, api):
        def allocate(x, weight):
            if torch.overrides.has_torch_function((x, weight)):
                return torch.overrides.handle_torch_function(allocate, (x, weight), x, weight)
            attempts.append(x.dtype)
            raise torch.cuda.OutOfMemoryError("out of memory")

        for twins, name in parts(api):
            attempts, layer = [], twins.model.get_submodule(name)
            with torch.no_grad(), self.assertRaises(torch.cuda.OutOfMemoryError):
                layer(twins.batches()[0], lambda layer, x: allocate(x, layer.weight))
            self.assertEqual(attempts, [torch.float64])
            twins.train(steps=1)

    @parametrize("api", apis())
    def test_a_write_in_place_is_never_lost(self, api):
        def accumulate(layer, total):
            return total.addmm_(layer.weight, layer.weight)

        def count_and_project(layer, x):
            return nn.Linear.forward(layer, x.add_(1))

        for twins, name in parts(api):
            layer = twins.model.get_submodule(name)
            x = torch.zeros(WIDTH, WIDTH, dtype=torch.float64, device=device())
            with torch.no_grad():
                with self.assertRaisesRegex(RuntimeError, "dtype"):
                    layer(x, accumulate)
                layer(x, count_and_project)
            self.assertEqual(x, torch.ones_like(x))


if __name__ == "__main__":
    run_tests()
