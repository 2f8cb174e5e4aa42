import operator

import pytest
import torch

from fx2trt.testing import assert_converts, assert_refuses, dynamic
from fx2trt.tracer import acc_ops

INTEGERS = [torch.int32, torch.int64]


def any_bits(dtype):
    limits = torch.iinfo(dtype)
    ends = torch.tensor([limits.min, -1, 0, 1, 2, limits.max], dtype=dtype)
    return torch.cat([ends, torch.randint(limits.min, limits.max, (20,), dtype=dtype)])


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64], ids=str)
def test_dynamic_shapes(dtype):
    inputs = dynamic((1, 3, 5), 1, dtype=dtype), dynamic((1, 2, 4), dtype=dtype)
    ops = {acc_ops.bitwise_and, acc_ops.bitwise_or, acc_ops.bitwise_xor, acc_ops.bitwise_not}
    assert_converts(lambda a, b: (a & b, a | b, a ^ b, ~a), *inputs, ops=ops)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_every_bit(dtype):
    assert_converts(lambda a, b: (a & b, a | b, a ^ b, ~a), any_bits(dtype)[:, None], any_bits(dtype))


def test_numbers_and_booleans_as_operands():
    def model(x, flag):
        return x & 255, x & 0, x | 2, 5 ^ x, x & -16, x | flag, flag & True, flag | 2, flag ^ False

    assert_converts(model, any_bits(torch.int64), torch.rand(26) > 0.5)


def test_highest_rank():
    assert_converts(operator.xor, *torch.randint(99, (2, 2, 1, 1, 1, 1, 1, 1, 3)))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_shifts(dtype):
    def model(x, n):
        return x << n, x >> n, x << 3, x >> 3, x << 70, x >> 70, x << 0, 1 << n, 1000 >> n

    counts = torch.tensor([-1, 0, 1, 7, 30, 31, 32, 62, 63, 64], dtype=dtype)
    assert_converts(model, any_bits(dtype)[:, None], counts, ops={acc_ops.bitwise_left_shift})


def test_shift_by_a_size():
    assert_converts(lambda x: (x << x.shape[0], x >> x.shape[0]), dynamic((1, 2, 4), dtype=torch.int32))


def test_in_place():
    def model(x):
        y = x + 1
        y &= 13
        y <<= 2
        y |= x
        return y

    assert_converts(model, any_bits(torch.int64))


def test_floats_are_refused():
    assert_refuses(operator.and_, torch.randn(2), torch.randn(2), match="not implemented for 'Float'")
