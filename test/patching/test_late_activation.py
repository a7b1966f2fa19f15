"""Activating, or reverting, around a model that exists already."""

import gc
import inspect

from torch.distributed.fsdp import _runtime_utils
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

import torch_overrides
from harness import TARGET
from harness.case import RankTest, apis, control, needs, standalone
from harness.features import FEATURES
from harness.models import Net, rootless
from harness.twins import Twins, through


def activate():
    if TARGET == "overrides":
        torch_overrides.apply()


@instantiate_parametrized_tests
class TestLateActivation(RankTest):
    @parametrize("api", apis())
    def test_after_the_early_touch(self, api):
        torch_overrides.revert()
        twins = Twins(api)
        twins.train(through("encoder"))
        activate()
        twins.infer(lambda model, x: model.generate(x))
        twins.train()
        twins.train(through("encoder"))

    @standalone
    def test_after_wrapping(self):
        torch_overrides.revert()
        twins = Twins()
        activate()
        self.assertFalse(twins.model.decoder.check_is_root())
        twins.assert_same_state("branch")
        twins.train()

    @parametrize("api", apis())
    def test_after_the_garbage_collector_was_frozen(self, api):
        torch_overrides.revert()
        twins = Twins(api)
        gc.freeze()
        activate()
        self.assertGreater(gc.get_freeze_count(), 1000)
        twins.infer(lambda model, x: model.generate(x))
        twins.train(through("encoder"))

    @standalone
    def test_after_the_crash(self):
        torch_overrides.revert()
        twins = Twins()
        twins.model.decoder.state_dict()
        if not FEATURES["first_patch"]:  # else torch has the fix itself
            with self.assertRaisesRegex(
                AssertionError, "Non-root FSDP instance's `_is_root` should not"
            ):
                twins.infer()
        activate()
        twins.train()
        self.assertEqual(twins.model._all_handles, twins.model.decoder._exec_order_data.all_handles)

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
            activate()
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
