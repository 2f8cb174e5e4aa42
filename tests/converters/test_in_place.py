"""Writes, as a model spells them and as core ATen does."""

import pytest
import torch
from torch import nn

from fx2trt.testing import assert_converts, dynamic
from fx2trt.tracer import acc_ops, acc_tracer
from tests.helpers.whole import lower_whole


def chained(x):
    return (x + 1).mul_(2).relu_().unsqueeze_(0).transpose_(0, 1)


def into_slices(x):
    y = x.clone()
    y[:, 1::2] = 0
    y[:, :1] += x[:, -1:]
    return y


def into_a_row(x):
    y = x.clone()
    y[-1] = x[0] * 2
    return y


def through_a_reshape(x):
    y = x * 2
    flat = y.view(-1)
    y.t()[1].zero_()
    return flat


def through_pieces(x):
    y = x * 2
    left, right = y.chunk(2, 1)
    left.mul_(right)
    return y


def into_the_diagonal(x):
    y = x * 2
    y.diagonal().add_(1)
    return y.fill_diagonal_(3) + y


def by_index(x):
    y = x.clone()
    y[:, [0, 2]] += 1
    y[y < 0] = 5
    return y


def by_scatter(x):
    return torch.zeros_like(x).scatter_add_(1, (x > 0).long(), x)


def into_the_input(x):
    x[:, 1:3].neg_()
    return x.sum()


WRITES = {
    chained: acc_ops.mul,
    into_slices: acc_ops.slice_scatter,
    into_a_row: acc_ops.unsqueeze,  # For slice_scatter on a static axis, and for where on a dynamic one.
    through_a_reshape: acc_ops.slice_scatter,
    through_pieces: acc_ops.slice_scatter,
    into_the_diagonal: acc_ops.where,
    by_index: acc_ops.index_put,
    by_scatter: acc_ops.scatter_reduce,
    into_the_input: acc_ops.slice_scatter,
}


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("function", WRITES)
def test_writes(function):
    assert_converts(function, dynamic((5, 6, 8), 4), ops={WRITES[function]})


@pytest.mark.parametrize("function", WRITES)
def test_writes_in_core_aten(function, engine_device):
    x = torch.randn(5, 4, device=engine_device)
    program = torch.export.export(Calls(function), (x.clone(),)).run_decompositions()
    lowered = lower_whole(program, [x.clone()], device=engine_device)
    ours, theirs = x.clone(), x.clone()
    torch.testing.assert_close((lowered(ours), ours), (function(theirs), theirs))


def test_aliases_and_copies_leave_no_op():
    traced = acc_tracer.trace(Calls(lambda x: torch.ops.aten.alias(x[:].clone().detach()).relu_()), [torch.randn(2)])
    assert [node.target for node in traced.graph.nodes if node.op == "call_function"] == [acc_ops.relu]
