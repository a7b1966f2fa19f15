"""Merging PEFT's adapters into a sharded model."""

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

from harness.case import RankTest, apis, control, fault
from harness.libraries import layers, logits, shard_layers, tiny
from harness.models import wrap
from harness.recording import collectives_of
from harness.twins import Twins

pytestmark = pytest.mark.libraries


def with_adapters_as_units(model, _):
    from peft.utils.other import fsdp_auto_wrap_policy

    return wrap(model, auto_wrap_policy=fsdp_auto_wrap_policy(model))


def lora(api=1, sharder=shard_layers):
    return Twins(api, lambda: tiny("lora"), sharder, tolerance=1e-4)


@instantiate_parametrized_tests
class TestMerging(RankTest):
    def merge_and_unmerge(self, twins):
        for options in ({}, {"safe_merge": True}):
            twins.train(logits, steps=1)
            twins.infer(logits)
            for model in twins:
                model.merge_adapter(**options)
            twins.assert_same()
            twins.infer(logits)
            for model in twins:
                model.unmerge_adapter()
            twins.assert_same()

    @parametrize("api", apis(fsdp2=[control]))
    def test_merge_and_unmerge(self, api):
        self.merge_and_unmerge(lora(api))

    @fault("data is not allocated|setStorage|is a view|differs from the twin's")
    def test_with_pefts_own_wrapping_policy(self):
        self.merge_and_unmerge(lora(sharder=with_adapters_as_units))

    @fault("Lists differ|mismatch|differs")
    def test_one_unit_is_gathered_at_a_time(self):
        def is_whole(layer):
            return layer.self_attn.q_proj.base_layer.weight.ndim == 2

        twins, counts = lora(), []
        for layer in twins.plain.modules():
            if hasattr(layer, "get_delta_weight"):

                def spy(*args, original=layer.get_delta_weight):
                    counts.append(sum(is_whole(each) for each in layers(twins.model)))
                    return original(*args)

                layer.get_delta_weight = spy
        twins.model.merge_adapter()
        self.assertEqual(set(counts), {1})

    @control
    def test_inside_a_summon(self):
        twins = lora()
        with FSDP.summon_full_params(twins.model):
            self.assertEqual(collectives_of(twins.model.merge_adapter), [])
        twins.twin.merge_adapter()
        twins.assert_same()

    @fault("RuntimeError not raised")
    def test_merge_and_unload_is_refused_on_fsdp1(self):
        twins = lora()
        with self.assertRaisesRegex(RuntimeError, r"merge_and_unload\(\) .* Call merge_adapter"):
            twins.model.merge_and_unload()
        twins.train(logits)

    @control
    def test_merge_and_unload_on_fsdp2(self):
        twins = lora(2)
        twins.infer(logits)
        x = twins.batches()[0]
        with torch.no_grad():
            self.assertEqual(
                *(logits(model.merge_and_unload(), x) for model in twins), atol=1e-4, rtol=0
            )


if __name__ == "__main__":
    run_tests()
