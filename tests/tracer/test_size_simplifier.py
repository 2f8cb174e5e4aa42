"""Simplification of the sizes that a model computes, and which conditions on them become guards."""

import gc
import math

import pytest
import sympy
import torch
import torch.nn.functional as F
from torch import nn

from fx2trt import InputTensorSpec, UnsupportedError
from fx2trt.passes.node_selection import select_nodes
from fx2trt.testing import as_module, assert_converts, dynamic
from fx2trt.tracer.eager.example import Example
from fx2trt.tracer.export.capture import Captured
from fx2trt.tracer.export.size_simplifier import size_simplifier
from fx2trt.tracer.torch_compat.api import FakeTensorMode, FloorDiv
from fx2trt.tracer.torch_compat.elementwise import elementwise_result
from fx2trt.tracer.trace import trace_example

n = sympy.Symbol("n", positive=True, integer=True)


def traced(function, length, low=3, high=40):
    """Traces `function` for inputs of shape (2, length, 3)."""
    spec = InputTensorSpec.from_ranges([tuple((2, size, 3) for size in (low, length, high))], torch.float32)
    return trace_example(Example(as_module(function), [torch.randn(2, length, 3)]), [spec])


def padded(x):
    return F.pad(x, (0, 0, 0, -x.shape[1] % 4))


def by_windows(x):
    windows = padded(x).view(2, -1, 4, 3)
    return windows.softmax(2).flatten(1, 2)[:, : x.shape[1]].contiguous().view(-1, 3) + 1


def halved_as_in_tensorflow(x):
    for _ in range(4):
        missing = max((math.ceil(x.shape[1] / 2) - 1) * 2 + 3 - x.shape[1], 0)
        x = F.conv1d(F.pad(x.mT, (missing // 2, missing - missing // 2)), torch.ones(3, 3, 3) / 9, stride=2).mT
    return x


@pytest.mark.parametrize(
    ("formula", "short"),
    [
        (n + sympy.Mod(-n, 7), 7 * FloorDiv(n + 6, 7)),
        (FloorDiv(FloorDiv(n - 1, 2) + 2, 3), FloorDiv(n + 3, 6)),
        (n - FloorDiv(n, 2), FloorDiv(n + 1, 2)),
        (sympy.Min(n, 7 * FloorDiv(n + 6, 7)), n),
        (sympy.Max(n - 4, 0), n - 4),
        (sympy.Min(n, 3), 3),
    ],
)
def test_step_functions_are_simplified(formula, short):
    assert size_simplifier({n: (4, 100)})(formula) == short


@pytest.mark.parametrize(
    "formula",
    [sympy.Mod(n, 7), sympy.Max(n - 5, 0), sympy.Min(n, 4999), FloorDiv(3 * n, 7), FloorDiv(100, n - 4)],
)
def test_other_formulas_are_unchanged(formula):
    assert size_simplifier({n: (4, 5000)})(formula) == formula


@pytest.mark.parametrize("length", [8, 9])
@pytest.mark.parametrize("function", [by_windows, halved_as_in_tensorflow])
def test_padding_by_a_size_needs_no_guard(function, length):
    module = traced(function, length, low=5)
    for other in range(5, 41):
        x = torch.randn(2, other, 3)
        torch.testing.assert_close(module(x), function(x))


def test_windows_in_an_engine(engine_device):
    assert_converts(by_windows, dynamic(2, (5, 8, 23), 3))


@pytest.mark.parametrize("length", [8, 9])
@pytest.mark.parametrize(
    "maybe_copy", [lambda x: x.contiguous(), torch.ops.aten.contiguous, torch.flatten, lambda x: x.reshape(-1, 3)]
)
def test_the_layout_is_guarded_if_a_write_can_expose_it(maybe_copy, length):
    def function(x):
        whole = padded(x)
        maybe_copy(whole[:, : x.shape[1]]).add_(1)  # This reaches `whole` only if nothing was padded.
        return whole

    sizes = traced(function, length).sizes
    assert [sizes.rejection_reason([(2, other, 3)]) is None for other in (12, 13)] == [length == 8, length == 9]


def test_the_layout_is_guarded_if_strides_are_read():
    sizes = traced(lambda x: x * padded(x)[:, : x.shape[1]].reshape(-1, 3).view(x.shape).stride(0), 8).sizes
    assert sizes.rejection_reason([(2, 9, 3)])


def test_a_branch_of_the_model_stays_a_guard():
    sizes = traced(lambda x: by_windows(x) * (2 if padded(x).shape[1] == x.shape[1] else 3), 9).sizes
    assert sizes.rejection_reason([(2, 13, 3)]) is None
    assert "test_size_simplifier.py" in sizes.rejection_reason([(2, 12, 3)])


def test_an_inner_size_may_shrink_to_1_but_not_to_0():
    sizes = traced(lambda x: F.interpolate(x[:, 3:].mT, size=4, mode="linear"), 8).sizes
    assert sizes.rejection_reason([(2, 4, 3)]) is None
    assert traced(lambda x: F.adaptive_avg_pool1d(x[:, 3:].mT, 2), 8).sizes.rejection_reason([(2, 3, 3)])


def test_writes_to_slices_need_no_second_trace(monkeypatch):
    def function(x):
        y = x * 2
        y.relu_()[1:, ::2, 0] += 1
        y[0, -2:] = y[1, :2]
        y[:, 1][1].neg_().add_(3)
        return y

    monkeypatch.delattr(Captured, "functionalized")
    x = torch.randn(2, 7, 3)
    torch.testing.assert_close(traced(function, 8)(x), function(x))


def test_writes_to_inputs_need_no_second_trace(monkeypatch):
    def function(first, unchanged, second):
        second[:, 1:] = unchanged[:, 1:] * first[:, :2]
        before = first + 0
        first.index_copy_(1, torch.tensor([2]), second[:, :1]).relu_()
        return before + first

    monkeypatch.delattr(Captured, "functionalized")
    ours = [torch.randn(2, 3) for _ in range(3)]
    theirs = [tensor.clone() for tensor in ours]
    module = trace_example(Example(function, ours))
    assert module.signature.writes == (0, 2)
    torch.testing.assert_close([module(*ours), *ours], [function(*theirs), *theirs])
    assert select_nodes(module.graph, module, ["aten.index_copy"], "keep_in_torch")


@pytest.mark.parametrize("other", [(2, 3, 4), (4,), (2, 1, 4), (1, 1), (5, 1, 1, 1), None])
@pytest.mark.parametrize("op", [torch.ops.aten.add.Tensor, torch.ops.aten.div.Tensor], ids=str)
def test_fast_elementwise_shapes_are_those_of_torch(op, other):
    answered = []
    with FakeTensorMode():
        given = [torch.empty(2, 3, 4), torch.empty(2, 3, 4).half(), torch.empty(2, 4, 3).mT, torch.empty(2, 3, 4).int()]
        for first in given:
            args = (first, 2) if other is None else (torch.empty(other), first)
            if (ours := elementwise_result(op, args, {})) is not None:
                theirs = op(*args)
                assert all(getattr(ours, name) == getattr(theirs, name) for name in ("shape", "dtype", "device"))
                assert ours.stride() == theirs.stride()
                answered.append(first)
    assert len(answered) == {None: 2, (5, 1, 1, 1): 0}.get(other, 1)


@pytest.mark.parametrize("layer", [nn.Linear(4, 2), nn.LayerNorm(4), nn.BatchNorm1d(4)])
def test_a_layer_that_does_not_fit_is_refused_even_without_data(layer):
    with pytest.raises(UnsupportedError, match="can't capture"):
        trace_example(Example(layer.eval().to("meta"), [torch.empty(2, 5, 3, device="meta")]))


def test_torch_is_restored_after_tracing():
    traced(by_windows, 8)
    program = torch.export.export(nn.Linear(2, 2), (torch.randn(2),))
    (linear,) = [node for node in program.graph.nodes if node.op == "call_function"]
    assert linear.meta["tensor_meta"].shape == (2,)
    assert linear.stack_trace
    assert gc.isenabled()
