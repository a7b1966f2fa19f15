"""EMA updates and assignments to ``.data``, in the spellings that training code uses."""

import gc
import itertools

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    subtest,
)

from harness.case import RankTest, apis, control, device, fault, needs, standalone
from harness.models import DEFAULT, KEEP, WIDTH, Block, low_precision, wide_net
from harness.recording import collectives_so_far
from harness.twins import Twins
from torch_overrides import reshard, revert

RATE = 0.25


def each_pair(update):
    return lambda averages, weights: list(map(update, averages, weights))


def assign(average, weight):
    average.data = average.data * (1 - RATE) + weight.data * RATE


UPDATES = [
    each_pair(lambda average, weight: average.lerp_(weight, RATE)),
    each_pair(lambda average, weight: average.mul_(1 - RATE).add_(weight, alpha=RATE)),
    each_pair(lambda average, weight: average.data.mul_(1 - RATE).add_(RATE * weight.data)),
    each_pair(lambda average, weight: average.sub_(RATE * (average - weight))),
    each_pair(lambda average, weight: average.copy_((1 - RATE) * average + RATE * weight)),
    each_pair(lambda average, weight: average.copy_(average.data.double() * 0.5 + weight)),
    lambda averages, weights: torch._foreach_lerp_(averages, weights, RATE),
    each_pair(assign),
]


def student_of(api, config):
    """Its weights differ from those of a new pair of twins, and it keeps none gathered."""
    student = Twins(api, wide_net(api), **config)
    student.train(steps=1)
    return student


@torch.no_grad()
def follow(teacher, student, update):
    for average, model in zip(teacher, student):
        update(list(average.parameters()), list(model.parameters()))


def assert_in_full_precision(twins):
    tolerance, twins.tolerance = twins.tolerance, 1e-12
    twins.assert_same(gradients=False)
    twins.tolerance = tolerance


@instantiate_parametrized_tests
class TestAveraging(RankTest):
    @parametrize("api", apis())
    def test_a_teacher_follows_its_student(self, api):
        for config in (DEFAULT[api], KEEP[api]):
            teacher, student = Twins(api, wide_net(api), **config), student_of(api, config)
            for update in UPDATES:
                teacher.infer()
                before = collectives_so_far()
                if api == 2:
                    reshard(teacher.model)
                follow(teacher, student, update)
                self.assertEqual(collectives_so_far(), before)
            teacher.infer()
            teacher.train()

    @standalone
    @needs("fsdp2")
    def test_mixing_a_gathered_teacher_with_a_sharded_student_raises(self):
        student = student_of(2, {})
        for update in UPDATES:
            teacher = Twins(2, wide_net(2))
            teacher.infer()
            with self.assertRaisesRegex(RuntimeError, "mixed torch.Tensor and DTensor"):
                follow(teacher, student, update)

    @fault("differs from the twin's")
    @needs("fsdp2")
    def test_a_gathered_teacher_follows_a_gathered_student(self):
        teacher, student = Twins(2, wide_net(2), **KEEP[2]), student_of(2, KEEP[2])
        student.infer()
        for update in UPDATES:
            teacher.infer()
            follow(teacher, student, update)
        teacher.train()

    @standalone
    @parametrize("api", apis())
    @parametrize("updates", [20, subtest(2000, name="2000", decorators=[pytest.mark.slow])])
    def test_assigning_data_leaves_nothing_behind(self, api, updates):
        student = Twins(api, Block, **DEFAULT[api])
        teacher, x = student.copied(), student.batches()[0]

        def census_after(count):
            for update in range(count):
                if update < count // 2:  # and then no forward comes to tidy up
                    with torch.no_grad():
                        teacher.model(x)
                follow(teacher, student, UPDATES[-1])
            gc.collect()
            objects = gc.get_objects()
            tensors = [each for each in objects if type(each) in (torch.Tensor, nn.Parameter)]
            return len(objects), len(tensors), sum(each.numel() for each in tensors)

        census_after(5)  # fills the caches
        (objects, *tensors), (objects_later, *tensors_later) = map(census_after, (5, updates))
        self.assertEqual(tensors_later, tensors)
        self.assertLess(objects_later - objects, 10)
        teacher.infer()

    @standalone
    @parametrize("api", apis())
    def test_a_teacher_that_runs_with_gradients(self, api):
        teacher, student = Twins(api, wide_net(api), **KEEP[api]), student_of(api, KEEP[api])
        for update in UPDATES:
            outputs = teacher.losses()
            reshard(teacher.model)  # until a backward, parameters() yields whole weights
            follow(teacher, student, update)
            teacher.infer()
        del outputs

    @standalone
    @needs("fsdp2")
    def test_under_mixed_precision_the_shards_keep_every_digit(self):
        config = {**KEEP[2], **low_precision(2, torch.float32)}
        teacher, student = (Twins(2, wide_net(2), **config) for _ in range(2))
        follow(student, student, each_pair(lambda weight, _: weight.mul_(1.7)))
        for update in UPDATES:
            for twins in (teacher, student):
                twins.infer()
                reshard(twins.model)
            follow(teacher, student, update)
            assert_in_full_precision(teacher)
        teacher.infer(), student.infer()
        follow(teacher, student, UPDATES[0])
        with self.assertRaisesRegex(RuntimeError, "is lost.*round the edit.*overrides.reshard"):
            teacher.train()

    @pytest.mark.slow
    @standalone
    @needs("fsdp2")
    def test_shadows_that_are_cloned_after_a_validation(self):
        updates = UPDATES[:-1]  # torch drops what is assigned to a DTensor that is no shard
        for config, update in itertools.product(({}, low_precision(2, torch.float32)), updates):
            twins = Twins(2, wide_net(2), **config)
            twins.infer()
            reshard(twins.model)
            shadows = [[param.clone().detach() for param in each.parameters()] for each in twins]
            twins.train(steps=1)
            with torch.no_grad():
                for shadow, model in zip(shadows, twins):
                    for pair in zip(shadow, model.parameters()):
                        update(*([each] for each in pair))
                        pair[1].copy_(pair[0])
            twins.infer()

    @standalone
    @needs("fsdp2")
    def test_sums_that_start_as_zeros_like_a_copy(self):
        twins = Twins(2)
        twins.infer()
        whole = torch.zeros_like(twins.model.head.weight)
        reshard(twins.model)
        sums = [[torch.zeros_like(param) for param in model.parameters()] for model in twins]
        twins.train(steps=1)
        with torch.no_grad():
            with self.assertRaisesRegex(RuntimeError, "mixed torch.Tensor and DTensor"):
                whole.add_(twins.model.head.weight)
            for totals, model in zip(sums, twins):
                for total, param in zip(totals, model.parameters()):
                    param.copy_(total.add_(param).add_(param))
        twins.infer()

    @needs("fsdp2")
    def test_edits_that_call_no_torch_function(self):
        twins = Twins(2)
        twins.infer()
        for model in twins:
            clone = model.head.weight.detach().clone()
            with torch.no_grad():
                with torch._C.DisableTorchFunctionSubclass():  # as TorchScript or a kernel does
                    clone.neg_(), model.head.bias.neg_()
                model.head.weight.copy_(clone)
        twins.train()


@instantiate_parametrized_tests
class TestAssigningData(RankTest):
    @parametrize("api", apis())
    def test_to_shards(self, api):
        for config in ({}, low_precision(api, torch.float32)):
            twins = Twins(api, wide_net(api), **config)
            for before in (twins.assert_same, twins.train, twins.infer):
                before()
                if "mp_policy" in config:
                    reshard(twins.model)  # an edit in low precision is refused
                for param in itertools.chain(*(model.parameters() for model in twins)):
                    param.data = param.data * 0.5
                twins.infer()
            twins.train()

    @parametrize("api", apis())
    def test_to_shards_and_back(self, api):
        for config in ({}, DEFAULT[api], KEEP[api]):
            twins = Twins(api, **config)
            twins.train()
            others = [[param.data * 0.5 for param in model.parameters()] for model in twins]
            for _ in range(2):
                if api == 2:
                    reshard(twins.model)  # the values are DTensors
                for model, values in zip(twins, others):
                    for at, param in enumerate(model.parameters()):
                        param.data, values[at] = values[at], param.data
                twins.infer()
                twins.infer()
            twins.train()

    @standalone
    @needs("fsdp2")
    def test_a_dtensor_to_a_copy_is_refused(self):
        for use in ("infer", "reshard"):
            twins = Twins(2)
            values = [param.data * 0.5 for param in twins.model.parameters()]
            twins.infer()
            gathered = [type(param) is nn.Parameter for param in twins.model.parameters()]
            for param, value in itertools.compress(zip(twins.model.parameters(), values), gathered):
                param.data = value
            with self.assertRaisesRegex(RuntimeError, "is lost.*assigned a DTensor.*reshard"):
                twins.infer() if use == "infer" else reshard(twins.model)
            twins.infer()
            twins.train()

    @needs("fsdp2")
    def test_a_whole_tensor_to_a_shard(self):
        twins = Twins(2)
        twins.train()
        for model in twins:
            vector = torch.arange(WIDTH * (WIDTH + 1.0), device=device()) / 30
            nn.utils.vector_to_parameters(vector, model.head.parameters())
        twins.train()

    @standalone
    @needs("fsdp2")
    def test_another_shape_or_dtype_is_left_to_torch(self):
        def outcomes():
            for convert in (lambda data: data.double(), lambda data: torch.cat([data, data], 1)):
                weight = Twins(2).model.head.weight
                weight.data = convert(weight.data)
                yield weight.dtype, weight.shape, weight._local_tensor

        ours = list(outcomes())
        revert()
        self.assertEqual(ours, list(outcomes()))

    @parametrize("use_orig_params", [False, True])
    def test_in_a_summon(self, use_orig_params):
        twins = Twins(use_orig_params=use_orig_params)
        with FSDP.summon_full_params(twins.model):
            for model in twins:
                model.head.weight.data = model.head.weight.data * 2
        twins.train()

    @control
    def test_a_conversion_in_a_summon_is_still_dropped(self):
        twins = Twins()
        with FSDP.summon_full_params(twins.model):
            twins.model.head.weight.data = twins.model.head.weight.data.bfloat16()
        twins.train()

    @parametrize("api", apis())
    def test_to_a_copy_and_back(self, api):
        for config in ({}, low_precision(api, torch.float32)):
            twins = Twins(api, wide_net(api), **config)
            twins.infer()
            backups = [model.head.weight.data for model in twins]
            for model in twins:
                model.head.weight.data = torch.ones_like(model.head.weight.data)
            twins.infer()
            if not config:  # in low precision, the copy must have its old values before a reshard
                twins.assert_same()
                if api == 2:
                    twins.model.reshard()
            for model, backup in zip(twins, backups):
                model.head.weight.data = backup
            twins.infer()
            assert_in_full_precision(twins)
            twins.train()


if __name__ == "__main__":
    run_tests()
