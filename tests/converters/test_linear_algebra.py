import pytest
import torch

from fx2trt.testing import assert_converts, dynamic


def shuffled(shape):
    """Well conditioned, with zeros where an elimination without pivoting would divide."""
    return (torch.randn(shape).tril() * 0.3 + 2 * torch.eye(shape[-1])).roll(1, -2)


MATRICES = dynamic((1, 2, 3), 4, 4, values=shuffled)


@pytest.mark.parametrize("function", [torch.inverse, torch.det, torch.slogdet, lambda a: torch.matrix_power(a, -2)])
def test_functions_of_a_matrix(function):
    assert_converts(function, MATRICES)


def test_solve():
    assert_converts(
        lambda a, b: (torch.linalg.solve(a, b), torch.linalg.solve(a, b[:, 0])), MATRICES, torch.randn(4, 5)
    )


def test_cholesky():
    def solve(a, b):
        factor = torch.linalg.cholesky(a @ a.mT, upper=True)
        return factor, torch.cholesky_solve(b, factor, upper=True)

    assert_converts(solve, MATRICES, torch.randn(4, 2))


def test_a_singular_matrix_has_determinant_0():
    assert_converts(lambda a: (a.det(), *a.slogdet()), torch.tensor([[0.0, 1, 2], [0, 3, 4], [0, 5, 7]]))


def test_a_dynamic_order():
    assert_converts(torch.inverse, dynamic(*[(2, 5, 20)] * 2, values=shuffled))
