"""A model that was sharded while the overrides were off runs as on stock."""

import inspect

from torch.distributed.fsdp import _runtime_utils
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    subtest,
)

import torch_overrides
from harness.case import RankTest, apis, control, needs, standalone
from harness.models import DEFAULT, Net, rootless, wrap, wrap_blocks
from harness.recording import collectives_of, meetings_of
from harness.twins import Twins, through


def wholly_off(model, api, **options):
    torch_overrides.revert()
    model = wrap(wrap_blocks(model, api, **options), api, **options)
    torch_overrides.apply(strict=True)
    return model


def inner_units_off(model, api, **options):
    torch_overrides.revert()
    wrap_blocks(model, api, **options)
    torch_overrides.apply(strict=True)
    return wrap(model, api, **options)


SHARDERS = [subtest(each, name=each.__name__) for each in (wholly_off, inner_units_off)]
PUBLIC_CALLS = {
    "clip_grad_norm_": lambda function, model: function(model, 1.0),
    "diagnose": lambda function, model: function(model),
    "get_full_parameter": lambda function, model: function(model, "head.weight"),
    "get_part_state_dict": lambda function, model: function(model, "decoder"),
    "make_root": lambda function, model: function(model),
    "no_sync": lambda function, model: function(model).__enter__(),
    "register_fsdp_forward_method": lambda function, model: function(model, "score"),
    "reshard": lambda function, model: function(model),
    "set_part_state_dict": lambda function, model: function(model, "decoder", {}),
    "summon_full_params": lambda function, model: function(model).__enter__(),
}


def outcome_of(action):
    try:
        return collectives_of(action)
    except (AssertionError, RuntimeError) as error:
        return type(error), str(error)


@instantiate_parametrized_tests
class TestShardedWhileOff(RankTest):
    def history(self, api, sharder, is_on):
        """What a correct program sends and learns, and how stock's faults then show."""
        twins, history = Twins(api, sharder=sharder, **DEFAULT[api]), []
        if not is_on:
            torch_overrides.revert()

        def correct():
            history.append(collectives_of(twins.train))
            history.append(collectives_of(twins.infer))
            history.append(collectives_of(twins.assert_same_state))
            history.append([type(param) for param in twins.model.parameters()])
            history.append(twins.infer().tolist())

        self.assertEqual(meetings_of(correct), 0)
        history.append(outcome_of(lambda: twins.infer(through("decoder.mix"))))
        self.assertIs(history[-1][0], RuntimeError)
        torch_overrides.apply(strict=True)
        part_first = Twins(api, sharder=sharder, **DEFAULT[api])
        if not is_on:
            torch_overrides.revert()
        part_first.infer(through("decoder"))
        return [*history, outcome_of(part_first.infer)]

    @standalone
    @parametrize("api", apis())
    @parametrize("sharder", SHARDERS)
    def test_it_runs_as_on_stock(self, api, sharder):
        ours, stock = (self.history(api, sharder, is_on) for is_on in (True, False))
        assert ours == stock

    @standalone
    @parametrize("api", apis())
    @parametrize("sharder", SHARDERS)
    def test_our_functions_refuse_it(self, api, sharder):
        others = {"MistakeWarning", "OverrideStatus", "apply", "revert", "status"}
        twins = Twins(api, sharder=sharder, **DEFAULT[api])
        for name, call in PUBLIC_CALLS.items():
            with self.assertRaisesRegex(RuntimeError, f"{name} .* overrides were off. Import"):
                call(getattr(torch_overrides, name), twins.model)
        self.assertEqual(set(PUBLIC_CALLS), set(torch_overrides.__all__) - others)
        twins.train()

    @standalone
    @parametrize("api", apis())
    def test_a_model_beside_it_gets_the_overrides(self, api):
        early, late = Twins(api, sharder=wholly_off), Twins(api)
        late.train(through("encoder"))
        early.train()
        late.infer(lambda model, x: model.generate(x))
        late.train()

    @standalone
    def test_a_library_holds_the_original_lazy_init(self):
        original = inspect.unwrap(_runtime_utils._lazy_init)
        twins = Twins()
        for unit in (twins.model.decoder.leaf, twins.model.decoder, twins.model):
            original(unit, unit)
            self.assertEqual(unit._is_root, unit is twins.model)
        twins.train()

    @standalone
    @needs("fsdp2")
    def test_fsdp2_is_served_when_fsdp1_does_not_fit(self):
        torch_overrides.revert()
        del _runtime_utils._reshard, _runtime_utils.FlatParamHandle.init_flat_param_attributes
        with self.assertWarnsRegex(UserWarning, "left these overrides off: fsdp1"):
            torch_overrides.apply()
        twins = Twins(2, sharder=rootless)
        with torch_overrides.no_sync(twins.model):
            twins.backward()
        twins.train()
        Twins(2).infer(lambda model, x: model.generate(x))
        with self.assertRaisesRegex(RuntimeError, "make_root needs the override fsdp1_root"):
            rootless(Net())

    @control
    @parametrize("api", apis())
    def test_training_a_part_goes_on_after_revert(self, api):
        twins = Twins(api)
        twins.train(through("encoder"))
        torch_overrides.revert()
        twins.train(through("encoder"))
        self.assertNotIn("generate", vars(twins.plain))


if __name__ == "__main__":
    run_tests()
