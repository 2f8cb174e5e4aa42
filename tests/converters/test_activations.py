import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fx2trt.testing import assert_converts, assert_refuses, dynamic
from fx2trt.tracer import acc_ops

aten = torch.ops.aten
SHAPE = (1, 2, 3), 4, (1, 3, 5)
WIDE = torch.cat([torch.linspace(-8, 8, 33), torch.tensor([-200, -30, 1e-4, 15, 30, 200, math.nan])])
NATIVE = {
    nn.ReLU(): acc_ops.relu,
    nn.LeakyReLU(0.2): acc_ops.leaky_relu,
    nn.ELU(0.7): acc_ops.elu,
    nn.SELU(): acc_ops.selu,
    nn.Hardtanh(-0.5, 2): acc_ops.hardtanh,
    nn.ReLU6(): acc_ops.hardtanh,
    nn.Hardsigmoid(): acc_ops.hardsigmoid,
    nn.Softsign(): acc_ops.softsign,
    nn.Softplus(2, 1): acc_ops.softplus,
    nn.GELU(): acc_ops.gelu,
    nn.GELU("tanh"): acc_ops.gelu,
    nn.Softmax(1): acc_ops.softmax,
    nn.LogSoftmax(-1): acc_ops.log_softmax,
}
DERIVED = [
    *(nn.SiLU(), nn.Mish(), nn.Hardswish(), nn.CELU(0.5), nn.LogSigmoid(), nn.Softplus(), nn.Softplus(-1)),
    *(nn.Hardshrink(), nn.Softshrink(), nn.Tanhshrink(), nn.Threshold(0.5, 9), nn.RReLU().eval(), nn.Softmin(0)),
]


def every_activation(x):
    return [activation(x) for activation in (*NATIVE, *DERIVED)]


@pytest.mark.parametrize("activation", NATIVE, ids=str)
def test_native(activation):
    assert_converts(activation, dynamic(*SHAPE), ops={NATIVE[activation]})


def test_derived():
    assert_converts(lambda x: [F.glu(x, 1), *(activation(x) for activation in DERIVED)], dynamic(*SHAPE))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_wide_range(dtype):
    assert_converts(every_activation, WIDE.reshape(-1, 2).to(dtype))


def test_empty():
    assert_converts(every_activation, torch.empty(0, 3))
    assert_converts(every_activation, torch.empty(3, 0))


def test_in_place():
    assert_converts(lambda x: F.silu(F.hardtanh_(F.elu_(F.leaky_relu_(x * 2))), inplace=True), torch.randn(9))


def test_integers():
    assert_converts(lambda n: (n.relu(), F.relu6(n), F.hardtanh(n, -1.5, 2.5), F.softsign(n)), torch.arange(-4, 9))
    assert_refuses(F.gelu, torch.arange(3), match="not implemented for 'Long'")


@pytest.mark.parametrize(("shape", "slopes"), [(SHAPE, 4), (SHAPE, 1), ((5,), 1), ((), 1)], ids=str)
def test_prelu(shape, slopes):
    assert_converts(F.prelu, dynamic(*shape), torch.randn(slopes), ops={acc_ops.prelu})


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_softmax_forms(function):
    assert_converts(lambda x, y: (function(x, 0), function(y, -1)), torch.tensor(2.0), dynamic((1, 3, 5)))
    assert_converts(lambda x: function(x, 1, dtype=torch.float32), dynamic(*SHAPE, dtype=torch.float16))
    assert_converts(lambda n: function(n, 0, dtype=torch.float16), torch.arange(4))
    assert_converts(function, torch.tensor([[0, -math.inf, -500], [-math.inf] * 3, [1e4, 1e4, 0]]), 1)


@pytest.mark.parametrize(("op", "meaning"), [(aten._softmax, torch.softmax), (aten._log_softmax, torch.log_softmax)])
def test_half_to_float(op, meaning):
    def model(x):
        # Only CUDA has a kernel for it, so real tensors take the equivalent path.
        return op(x, 1, True) if torch.compiler.is_exporting() else meaning(x, 1, dtype=torch.float32)

    assert_converts(model, dynamic(*SHAPE, dtype=torch.float16), ops={getattr(acc_ops, meaning.__name__)})
