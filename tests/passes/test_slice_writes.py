"""Writes to slices and nested concatenations become one concatenation, and its plan grows linearly."""

import random
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

from fx2trt import lower_to_trt
from fx2trt.cli.benchmarking.builds import watch_builds
from fx2trt.converters import builder
from fx2trt.engine import long_chains
from fx2trt.runtime.other_core import counts_of
from tests.lowering import long_programs
from tests.lowering.long_programs import Function
from tests.passes.test_passes import ops_left, optimized

PROGRAMS = {**long_programs.STEPS, **long_programs.OPERANDS}


@pytest.mark.parametrize("name", long_programs.STEPS)
def test_no_write_is_left(name):
    model, inputs = PROGRAMS[name](20 if "i, j" in name else 4)
    left = ops_left(model, *inputs)
    assert not left["slice_scatter"] + left["where"]


def test_nested_concatenations_are_merged():
    model, inputs = PROGRAMS["`out = cat([out, ...])`"](5)
    assert ops_left(model, *inputs)["cat"] == 1


def test_strided_writes_are_one_gather():
    def model(x):
        out = x.new_ones(2, 24)
        for start in range(3):
            out[:, start::4] = x * start
        return out

    assert ops_left(model, torch.randn(2, 6)) == Counter(new_ones=1, mul=3, cat=1, index_select=1)


def test_strided_writes_of_a_slice_of_a_dynamic_batch():
    def model(x):
        return x.new_zeros(8, 2).slice_scatter(x[:4], 0, 0, 8, 2).slice_scatter(x[:4] * 2, 0, 1, 8, 2)

    lowered = lower_to_trt(Function(model), [torch.randn(5, 2)], max_batch_size=8, device="cpu")
    assert_close(lowered(x := torch.randn(6, 2)), model(x))


def test_reads_of_everything_so_far_keep_the_graph_linear():
    def model(x):
        out = x.clone()
        for t in range(1, 24):
            out[t] = out[:t].sum(0) / t
        return out

    assert sum(len(node.all_input_nodes) for node in optimized(model, torch.randn(24, 2)).graph.nodes) < 12 * 24
    ops_left(model, torch.randn(24, 2))


def test_a_result_is_not_a_view_of_an_input():
    def model(x):
        out = torch.zeros(3, 2)
        out[0] = x
        first = out[0].clone()
        out[1] = x
        return first, out

    x = torch.randn(2)
    assert optimized(model, x)(x)[0].data_ptr() != x.data_ptr()


def random_writes(seed):
    def model(x):
        generator, out, kept = random.Random(seed), x * 2, []

        def index(count):
            if not count:
                return generator.randrange(-7, 7)
            step = generator.choice([1, 1, 1, 2])
            start = generator.randrange(7 - (count - 1) * step)
            return slice(start, start + count * step, step)

        for _ in range(7):
            before, count = [slice(None)] * (generator.random() < 0.85), generator.randrange(4)
            target, source = (*before, index(count)), (*before, index(count))
            out[target] = generator.choice([out, out, x])[source].clone() + generator.choice([0, 1])
            kept += [out.clone()] * (generator.random() < 0.1)
        return out, *kept

    return model


@pytest.mark.parametrize("seed", range(12))
def test_random_writes_and_reads(seed):
    ops_left(random_writes(seed), torch.randn(7, 7))


@pytest.fixture
def small_groups(monkeypatch):
    for module in (builder, long_chains):
        monkeypatch.setattr(module, "MOST_FUSED_OPERANDS", 2)


@pytest.mark.usefixtures("small_groups")
def test_a_recurrence_in_groups_at_any_batch_size():
    model, inputs = PROGRAMS["`out[:, t] = f(out[:, t - 1], x[:, t])`"](6)
    lowered = lower_to_trt(model, inputs, additional_inputs=[[inputs[0][:0]]], device="cpu", verify=False)
    assert sum(layer.kind == "SCATTER" for layer in lowered.engines[0].engine.graph.layers) >= 2
    for batch in (0, 1, 3):
        assert_close(lowered(inputs[0][:batch]), model(inputs[0][:batch]))


@pytest.mark.usefixtures("small_groups")
def test_groups_keep_every_bit():
    def model(x, n):
        parts = [(x * i, x.half() * i, n * i, x > i) for i in range(1, 6)]
        return [torch.cat(column) for column in zip(*parts, strict=True)]

    inputs = [torch.tensor([[-0.0, torch.nan, 3, -torch.inf]]), torch.tensor([[2**60 // 7, -1]])]
    actual, expected = lower_to_trt(Function(model), inputs, device="cpu", verify=False)(*inputs), model(*inputs)
    assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)
    assert actual[0][:, 0].signbit().all()


def test_the_plan_of_a_recurrence_grows_linearly():
    def plan_bytes(count):
        model, inputs = PROGRAMS["`stack` of a recurrence's states"](count)
        with watch_builds() as built:
            lower_to_trt(model, inputs, device="cpu", verify=False)
        return built.plan_bytes

    assert plan_bytes(120) < 2.4 * plan_bytes(60)


def writes_around_a_fallback(x):
    out = x.new_zeros(3, 4, 4)
    for t in range(3):
        out[t] = (torch.linalg.inv(out[0] + x) if t == 2 else x * (t + 2)) @ x
    return out


def test_a_split_model_knows_how_the_release_split_it():
    lowered = lower_to_trt(Function(writes_around_a_fallback), [torch.eye(4)], device="cpu", verify=False)
    assert counts_of(lowered.core) != lowered._other_core.counts == {"_run_on_acc_0": (1, 2), "_run_on_acc_2": (3, 1)}
