"""What is particular to fully_shard: grouped units, explicit prefetching and adoption."""

import itertools

import pytest
from torch import nn
from torch.testing._internal.common_utils import run_tests

from harness.case import RankTest, control, fault, needs
from harness.features import FEATURES
from harness.models import FSDP2_CONFIGS, Leaf, wrap, wrap_blocks
from harness.recording import collectives_of
from harness.twins import Twins, through


def with_grouped_ends(net, api, **options):
    wrap_blocks(net, api, **options)
    wrap([net.branch[1], net.head], api, **options)
    return wrap(net, api, **options)


@needs("fsdp2")
class TestFullyShard(RankTest):
    @pytest.mark.slow
    def test_one_module_of_a_grouped_unit(self):
        for config, name in itertools.product(FSDP2_CONFIGS, ("head", "branch", "branch.1")):
            for first in ("infer", "train"):
                twins = Twins(2, sharder=with_grouped_ends, **config)
                for _ in range(2):
                    getattr(twins, first)(through(name))
                    # Newer releases leave the unit in its forward, until a backward or its root's.
                    if first == "train" or not FEATURES["fsdp2_open_groups"]:
                        twins.assert_freed_as_set()
                    twins.train(steps=1)
                twins.train(lambda model, x: through(name)(model, x) + model(x))
                twins.train(lambda model, x: model(x) + through(name)(model, x))

    def test_a_model_that_has_run_is_wrapped_again(self):
        twins, clean = Twins(2), Twins(2)
        twins.train()
        twins.infer()
        for each in (twins, clean):
            each.extend(nn.Sequential, Leaf())
            wrap(each.model, 2)
        twins.train()
        self.assertEqual(collectives_of(twins.backward), collectives_of(clean.backward))

    def test_an_optimizer_built_after_a_forward_holds_the_shards(self):
        for name in ("", "encoder"):
            twins = Twins(2)
            twins.losses(through(name))
            twins.renew_optimizers()
            twins.train()

    @control
    def test_a_part_trained_alone_shows_its_weights_after_forward(self):
        Twins(2).train(lambda model, x: model.decoder.mix(model.decoder(x)))

    @fault("no attribute .all_gather_copy_in_stream")
    def test_explicit_prefetching_stays_inside_the_part(self):
        twins = Twins(2)
        blocks = [*twins.model.encoder, twins.model.decoder]
        for block, following in zip(blocks, blocks[1:]):
            block.set_modules_to_forward_prefetch([following])
            following.set_modules_to_backward_prefetch([block])
        for _ in range(2):
            twins.train(through("encoder.1"))
            twins.infer(through("encoder.0"))
            twins.assert_freed_as_set()
            twins.train()

    def test_initialisation_that_raises_is_repeated(self):
        twins = Twins(2)
        twins.train(through("encoder"))
        state = {key: value.clone() for key, value in twins.model.head.state_dict().items()}
        twins.model.head.weight = nn.Parameter(twins.model.head.weight.double())
        for _ in range(2):
            with self.assertRaisesRegex(AssertionError, "uniform original parameter dtype"):
                twins.infer()
        twins.train(through("encoder"))
        twins.model.float()
        twins.model.head.load_state_dict(state)
        twins.renew_optimizers()
        twins.train()

    def test_conversion_after_a_part_ran(self):
        twins = Twins(2)
        twins.infer(through("encoder"))
        for model in twins:
            model.double()
        twins.train()

    @control
    def test_a_part_trained_alone_gathers_its_own_weights_once_a_step(self):
        twins = Twins(2)
        log = collectives_of(lambda: twins.backward(through("decoder.leaf")))
        self.assertEqual([kind for kind, _ in log], ["allgather", "reduce_scatter"])

    @control
    def test_a_group_with_nothing_above_it_is_still_refused(self):
        model = nn.Sequential(Leaf(), Leaf())
        wrap(list(model), 2)
        with self.assertRaisesRegex(RuntimeError, "requires a single root module"):
            model(Twins(2).batches())


@needs("fsdp2")
class TestFourRanks(RankTest):
    @property
    def world_size(self):
        return 4

    def test_an_optimizer_built_after_resharding_to_a_smaller_mesh(self):
        twins = Twins(2, reshard_after_forward=2)
        twins.infer()
        twins.renew_optimizers()
        twins.train()


if __name__ == "__main__":
    run_tests()
