import math

import pytest
import torch

from fx2trt.testing import assert_converts, dynamic
from fx2trt.tracer import acc_ops

ROWS, COLUMNS = (1, 3, 5), (1, 2, 4)
EDGES = torch.tensor([0.0, -0.0, 1.0, 1.00001, -1.0, 0.5, math.inf, -math.inf, math.nan])
NAMES = ["eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor"]


def compare(a, b):
    return {"not": a.logical_not(), **{name: getattr(torch, name)(a, b) for name in NAMES}}


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64, torch.bool], ids=str)
def test_comparisons(dtype):
    ops = {acc_ops.logical_not, *(getattr(acc_ops, name) for name in NAMES)}
    assert_converts(compare, dynamic(ROWS, 1, dtype=dtype), dynamic(COLUMNS, dtype=dtype), ops=ops)


def test_special_values():
    assert_converts(compare, EDGES[:, None], EDGES)


def test_large_integers():
    n = torch.tensor([2**24, 2**24 + 1, 2**53, 2**53 + 1])
    assert_converts(lambda a, b: (compare(a, b), a == 2**53 + 1, a.isclose(b)), n[:, None], n)


def test_promotion():
    assert_converts(lambda n, x: (n >= 1.5, n == x, x < n, (n > 0) == 1, x == 0.1), torch.arange(3), torch.randn(3))


def test_isclose():
    assert_converts(torch.isclose, EDGES[:, None], EDGES)
    assert_converts(lambda a, b: a.isclose(b, 0.1, 0.5, equal_nan=True), EDGES[:, None].repeat(1, len(EDGES)), EDGES)


def test_where():
    def model(keep, x, n):
        return x.where(keep, n), torch.where(keep, n, 0.5), torch.where(keep, 1, 2), torch.where(keep, keep, False)

    inputs = dynamic(ROWS, 1, dtype=torch.bool), dynamic(COLUMNS), torch.tensor(3)
    assert_converts(model, *inputs, ops={acc_ops.where})


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64, torch.bool], ids=str)
def test_masked_fill(dtype):
    def model(x, mask, value):
        return x.masked_fill(mask, 2.5), x.masked_fill(mask, value), x.masked_fill(mask, x.shape[0])

    inputs = dynamic(ROWS, 4, dtype=dtype), torch.tensor([True, False, False, True]), torch.tensor(3)
    assert_converts(model, *inputs, ops={acc_ops.masked_fill})
