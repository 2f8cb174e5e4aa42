import math
import operator

import pytest
import torch

from fx2trt.testing import assert_converts, assert_refuses, dynamic
from fx2trt.tracer import acc_ops

ROWS, COLUMNS = (1, 3, 5), (1, 2, 4)
EDGES = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.1, -2.5, 3.0, 100.0, math.inf, -math.inf, math.nan])
LARGE = torch.tensor([2**24 + 1, 2**53 + 1, 2**63 - 1, -(2**53) - 3, -(2**63) + 1, -7, 0, 7])
EXACTLY = 1e-30


def trunc_div(a, b):
    return torch.div(a, b, rounding_mode="trunc")


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (operator.add, acc_ops.add),
        (operator.sub, acc_ops.sub),
        (operator.mul, acc_ops.mul),
        (operator.truediv, acc_ops.div),
        (operator.floordiv, acc_ops.floor_div),
        (operator.mod, acc_ops.remainder),
        (operator.pow, acc_ops.pow),
        (trunc_div, acc_ops.trunc_div),
        (torch.fmod, acc_ops.fmod),
        (torch.maximum, acc_ops.maximum),
        (torch.minimum, acc_ops.minimum),
    ],
    ids=lambda part: part.__name__,
)
def test_operators(function, op):
    assert_converts(function, dynamic(ROWS, 1), dynamic(COLUMNS), ops={op})
    assert_converts(function, EDGES[:, None], EDGES)


@pytest.mark.parametrize(
    "name", ["atan2", "hypot", "logaddexp", "logaddexp2", "xlogy", "fmax", "fmin", "heaviside", "nextafter"]
)
def test_functions_of_two_at_special_values(name):
    assert_converts(getattr(torch, name), EDGES[:, None], EDGES)


def test_copysign_sees_negative_zero():
    assert_converts(lambda a, b: (a.copysign(b), a.copysign(-0.0), 1 / a.copysign(b)), EDGES[:, None], EDGES[:-1])


def test_numbers_on_the_left():
    assert_converts(lambda x: (2 + x, 2 - x, 2 * x, 2 / x, 7 // x, 7 % x, 2**x), dynamic(ROWS, 2))
    assert_converts(lambda x: (2 - x, 2 / x, 7 // x, 7 % x, 2**x, 2.5**x), torch.tensor([1, 3, 62]))


def test_alpha():
    assert_converts(lambda a, b: (a.add(b, alpha=3), a.sub(b, alpha=2), torch.rsub(a, b, alpha=2)), LARGE, LARGE.int())


def test_promotion():
    def model(n, flag, half, scalar):
        return n * 0.5, n / 2, n + flag, flag + flag, flag * 2, half * scalar, half + n, n * scalar, scalar + half[0]

    assert_converts(model, torch.tensor([3, 7]), torch.tensor([True, False]), torch.randn(2).half(), torch.tensor(1.5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_float_remainders_are_exact(dtype):
    span = math.log2(torch.finfo(dtype).max) - 3
    a, b = ((torch.randn(4000) * 2 ** (span * (2 * torch.rand(4000) - 1))).to(dtype) for _ in range(2))
    # In float64, since torch's vectorised float32 kernel gives NaN where the quotient overflows.
    exact = torch.fmod(a.double(), b.double()).to(dtype)
    assert_converts(lambda a, b: (a.fmod(b) == exact) | ~(a / b).isfinite(), a, b)


def test_remainders_by_numbers():
    x = torch.tensor([100.0, 1.0, -1.0, 0.3, 1e9, -123456.7, 6.0, 1e-20])
    assert_converts(lambda x: (x.fmod(3), x % 0.1, x % -2, x % 1, x // 0.1, x // 4, x % math.tau), x, tolerance=EXACTLY)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
def test_large_integers_never_pass_through_floats(dtype):
    def model(a, b):
        return a // b, a % b, a.fmod(b), trunc_div(a, b), a + b, a.maximum(b), a.clamp(-5, 2**24 + 3), a.gcd(b)

    assert_converts(model, LARGE.to(dtype)[:, None], torch.tensor([3, -7, 2**24 + 1, 2**30], dtype=dtype))


def test_integer_powers():
    base, exponent = torch.tensor([-3, -1, 0, 1, 2, 7])[:, None], torch.tensor([-3, -2, 0, 1, 5, 21, 100])
    assert_converts(lambda a, b: (a**b, a**0, a**1, a**21, a**1000001, a**0.5, a**-1.0), base, exponent)
    assert_converts(torch.pow, dynamic(ROWS, 1, dtype=torch.int32), dynamic(COLUMNS, dtype=torch.int32))


def test_powers_by_numbers():
    assert_converts(lambda x: [x**power for power in (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 1.7)], EDGES)


def test_gcd_and_lcm():
    fibonacci = torch.tensor([4660046610375530309, 7540113804746346429, 0, -12, 18])
    assert_converts(torch.gcd, fibonacci[:, None], fibonacci, ops={acc_ops.gcd})
    assert_converts(torch.lcm, dynamic(ROWS, 1, dtype=torch.int64), dynamic(COLUMNS, dtype=torch.int64))


def test_clamp():
    assert_converts(lambda x: (x.clamp(-1, 2), x.clamp(2, -1), x.clamp_min(0), x.clip(max=math.inf)), EDGES)
    assert_converts(torch.clamp, dynamic(ROWS, 1), dynamic(COLUMNS), torch.tensor(0.5), ops={acc_ops.clamp})
    assert_converts(lambda n: (n.clamp(-0.5, 2), n.clamp(max=n.shape[0] - 1)), dynamic(ROWS, dtype=torch.int32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_mantissas_and_exponents(dtype):
    limits = torch.finfo(dtype)
    x = torch.cat([EDGES, torch.randn(50) * 1000, torch.tensor([limits.max, limits.tiny, limits.tiny / 4])]).to(dtype)
    assert_converts(lambda x, y: (*x.frexp(), x.nextafter(y)), x[:, None], EDGES.to(dtype), tolerance=EXACTLY)


def test_ldexp():
    assert_converts(torch.ldexp, EDGES[:, None], torch.tensor([-20, -1, 0, 3, 100]), tolerance=EXACTLY)
    assert_converts(torch.ldexp, dynamic(ROWS), torch.tensor(0.5))


def test_blends():
    assert_converts(lambda a, b: (a.lerp(b, 0.3), a.lerp(b, b), a.addcmul(a, b), a.addcdiv(b, a)), *[dynamic(ROWS)] * 2)


def test_sizes_as_operands():
    def model(x):
        n = x.shape[0]
        return x / n, x * n**-0.5, x % n, x // n, x**n, n - x, x * (n / 3 // 1), x + n**2

    assert_converts(model, dynamic(ROWS))


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)], ids=str)
def test_rank_0_and_empty(shape):
    x, n = torch.randn(shape), torch.randint(1, 9, shape)
    assert_converts(lambda x, n: (x + n, x % n, x // 0.3, n**n, n.gcd(n + 2), x.atan2(n), n & (n + 3)), x, n)


def test_what_eager_refuses():
    assert_refuses(lambda n: n**-1, LARGE, match="negative integer powers")
    assert_refuses(lambda flag: flag - flag, LARGE > 0, match="Subtraction")
