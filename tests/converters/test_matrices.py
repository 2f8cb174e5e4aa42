import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fx2trt import trt
from fx2trt.testing import assert_converts, assert_refuses, dynamic
from fx2trt.tracer import acc_ops
from tests.converters.layers import layers_of

N, M = (1, 2, 3), (1, 4, 6)


@pytest.mark.parametrize(
    "shapes", [[(M,), (M,)], [(N, M), (M,)], [(M,), (N, M, 3)], [(N, 1, 2, M), (3, M, 5)]], ids=str
)
def test_matmul(shapes):
    assert_converts(torch.matmul, *(dynamic(*shape) for shape in shapes), ops={acc_ops.matmul})


def test_linear_and_bilinear():
    assert_converts(nn.Linear(5, 3), dynamic(N, M, 5), ops={acc_ops.linear})
    assert_converts(nn.Bilinear(5, 2, 3), dynamic(N, 5), dynamic(N, 2))


@pytest.mark.parametrize(
    ("product", "expected"),
    [
        (lambda a, b: a.mT @ b, ["TRANSPOSE", "NONE"]),
        (lambda a, b: a @ b.permute(0, 2, 1), ["NONE", "TRANSPOSE"]),
        (lambda a, b: F.linear(a.transpose(1, 2), b[0]), ["TRANSPOSE", "TRANSPOSE"]),
    ],
)
def test_a_transposed_operand_is_read_in_place(product, expected, networks):
    assert_converts(product, dynamic(N, 4, 4), dynamic(N, 4, 4))
    (layer,) = layers_of(networks[-1], trt.LayerType.MATRIX_MULTIPLY)
    layer.__class__ = trt.IMatrixMultiplyLayer
    assert [layer.op0.name, layer.op1.name] == expected
    assert layer.get_input(0).is_network_input


def test_beta_0_leaves_out_even_nan():
    bias, a, b = torch.full((3,), torch.nan), dynamic(N, 4), torch.randn(4, 3)
    assert_converts(lambda *operands: torch.addmm(*operands, beta=0, alpha=2), bias, a, b, ops={acc_ops.matmul})


def test_a_product_over_nothing_is_zero():
    assert_converts(torch.matmul, dynamic(2, (0, 2, 3)), dynamic((0, 2, 3), 4))


EQUATIONS = {
    "bqhd,bkhd->bhqk": [(N, M, 2, 3), (N, 5, 2, 3)],
    "...ij,...jK": [(N, 1, 2, M), (3, M, 2)],
    "iji->j": [(M, 2, M)],
    "i,j,ij->": [(N,), (M,), (N, M)],
    "ij,jk->ki": [(N, 1), (M, 3)],
    "ab, cb -> cba": [(N, M), (2, M)],
}


@pytest.mark.parametrize("equation", EQUATIONS)
def test_einsum(equation):
    operands = (dynamic(*shape) for shape in EQUATIONS[equation])
    assert_converts(lambda *tensors: torch.einsum(equation, *tensors), *operands, ops={acc_ops.einsum})


def test_integer_products_are_refused():
    assert_refuses(torch.matmul, *torch.ones(2, 3, 3, dtype=torch.int64), match="int64")
