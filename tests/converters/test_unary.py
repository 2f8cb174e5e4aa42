import math

import pytest
import torch

from fx2trt.testing import assert_converts, dynamic
from fx2trt.tracer import acc_ops

SHAPE = (1, 3, 5), 2
EDGES = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.7, 1e-6, 60.0, math.inf, -math.inf, math.nan])
NATIVE = [
    *("abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "erf", "exp", "floor"),
    *("isinf", "isnan", "log", "neg", "reciprocal", "round", "sigmoid", "sign", "sin", "sinh", "sqrt", "tan"),
    *("tanh", "trunc"),
]
DERIVED = [
    *("angle", "deg2rad", "exp2", "expm1", "isfinite", "isneginf", "isposinf", "log10", "log1p", "log2"),
    *("nan_to_num", "rad2deg", "rsqrt", "sgn", "square"),
]


def each_of(names):
    return lambda x: {name: getattr(torch, name)(x) for name in names}


def test_native_functions():
    assert_converts(each_of(NATIVE), dynamic(*SHAPE), ops={getattr(acc_ops, name) for name in NATIVE})


def test_derived_functions():
    assert_converts(each_of(DERIVED), dynamic(*SHAPE))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_special_values(dtype):
    assert_converts(each_of([*NATIVE, *DERIVED, "frac"]), EDGES.to(dtype))


@pytest.mark.parametrize("x", [torch.arange(-3, 4), torch.tensor(2, dtype=torch.int32), torch.empty(0, 2)], ids=str)
def test_integers_rank_0_and_empty(x):
    assert_converts(each_of(NATIVE + DERIVED), x)


def test_large_integers_stay_exact():
    assert_converts(each_of(["abs", "neg", "sign", "floor", "round", "trunc"]), torch.tensor([2**53 + 1, -(2**62) - 1]))


def test_logarithms_of_exact_powers():
    assert_converts(lambda x: (x.log2().floor(), x.log2().ceil()), 2.0 ** torch.arange(-60, 60))
    assert_converts(lambda x: (x.log10().floor(), x.log10().ceil()), 10.0 ** torch.arange(10))


def test_signbit():
    assert_converts(torch.signbit, EDGES[:-1])


def test_round_to_decimals():
    assert_converts(lambda x: (x.round(decimals=2), x.round(decimals=-1)), torch.randn(20) * 50)


def test_nan_to_num():
    assert_converts(lambda x: x.nan_to_num(1.0, 2.0, -3.0), EDGES)
