"""Losses on what hooks keep of transformers' models: right or, without the logits, refused."""

import contextlib
import functools

import pytest
import torch
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)

from harness.case import RankTest, apis
from harness.libraries import shard_layers, tiny, tokens
from harness.models import wrap
from harness.twins import Twins

pytestmark = [pytest.mark.libraries, pytest.mark.standalone]


def outputs_of(layers, model, x):
    kept = []
    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(lambda *shown: kept.append(shown[2])))
        logits = model(input_ids=tokens(x)).logits
    return [each[0] if isinstance(each, tuple) else each for each in kept], logits


def tiny_mixtral():
    import transformers as hf

    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 24, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, **heads, experts_implementation="eager"))


def shard_mixtral(model, api):
    if api == 1:
        policy = ModuleWrapPolicy({type(model.model.layers[0])})
        return wrap(model, auto_wrap_policy=policy, use_orig_params=True)
    for layer in model.model.layers:
        wrap(layer, 2)
    return wrap(model, 2)


@instantiate_parametrized_tests
class TestHookedLosses(RankTest):
    @parametrize("api", apis())
    def test_feature_distillation(self, api):
        def distance(with_logits, model, x):
            (student, logits), (target, _) = (
                outputs_of([layer.mlp for layer in each.model.layers], each, x)
                for each in (model, teacher)
            )
            gaps = [ours - theirs for ours, theirs in zip(student, target)]
            return 100 * torch.cat(gaps + [logits] * with_logits, -1)

        twins = Twins(api, lambda: tiny("llama"), shard_layers, tolerance=1e-4)
        teacher = tiny("llama").to(twins.batches().device).requires_grad_(False)
        twins.train(functools.partial(distance, True), steps=1)
        twins.train_unless_refused(functools.partial(distance, False))

    @parametrize("api", apis())
    def test_a_routers_auxiliary_loss(self, api):
        from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

        def by_hooks(model, x):
            routers = [layer.mlp.gate for layer in model.model.layers]
            return load_balancing_loss_func(tuple(outputs_of(routers, model, x)[0]), 2, 1)

        def by_transformers(model, x):
            return model(input_ids=tokens(x), output_router_logits=True).router_logits[-1]

        def with_the_logits(model, x):
            output = model(input_ids=tokens(x), output_router_logits=True)
            return output.logits + output.aux_loss

        Twins(api, tiny_mixtral, shard_mixtral).train(with_the_logits)
        for loss in (by_hooks, by_transformers):
            Twins(api, tiny_mixtral, shard_mixtral).train_unless_refused(loss)


if __name__ == "__main__":
    run_tests()
