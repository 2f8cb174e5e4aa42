import pytest
import torch

from fx2trt.testing import assert_converts, dynamic

ROWS, COLUMNS = (1, 3, 4), (1, 6, 9)
GAPPY = torch.tensor([[1.0, torch.nan, 4.0, 2.0], [3.0, 0.0, 9.0, 1.0], [torch.nan] * 4])


@pytest.mark.parametrize("interpolation", ["linear", "lower", "higher", "nearest", "midpoint"])
def test_quantile(interpolation):
    q = torch.tensor([0.0, 0.3, 0.5, 1.0])
    assert_converts(torch.quantile, dynamic(2, COLUMNS), q, 1, kwargs={"interpolation": interpolation})


def test_quantiles_with_nan():
    assert_converts(
        lambda x: (x.quantile(0.4, 1, True), x.nanquantile(0.4, 1), x.nanquantile(0.7, keepdim=True)), GAPPY
    )


def test_histc_with_too_many_values_to_compare_with_each_bin():
    assert_converts(lambda x: x.histc(1 << 13, -2, 2), torch.randn(600), implicit_batch=False)


def test_histc():
    assert_converts(lambda x: (x.histc(4), x.histc(5, -1, 1)), dynamic(ROWS, COLUMNS))
    assert_converts(lambda x: x.histc(4, 0, 4), GAPPY)


def test_histogram():
    assert_converts(lambda x: x.histogram(4, weight=x * x, density=True), torch.randn(9))
    assert_converts(torch.histogramdd, torch.randn(20, 2), [2, 3], kwargs={"range": [-1, 1, -2, 2]})
    assert_converts(torch.histogram, GAPPY, torch.tensor([0.0, 1.0, 3.0, 4.0]))


def test_diff():
    assert_converts(lambda x: (x.diff(), x.diff(2, 0, prepend=x, append=x[:1])), dynamic(ROWS, COLUMNS))
    assert_converts(torch.diff, torch.rand(2, 5) > 0.5)


@pytest.mark.parametrize("edge_order", [1, 2])
def test_gradient(edge_order):
    assert_converts(torch.gradient, dynamic(3, (3, 5, 8)), kwargs={"spacing": 0.5, "edge_order": edge_order})
    uneven = dynamic((edge_order + 1, 5, 8), values=lambda shape: (torch.rand(shape) + 0.5).cumsum(0))
    assert_converts(lambda x: torch.gradient(x.sin(), spacing=[x], edge_order=edge_order), uneven)


@pytest.mark.parametrize("integrate", [torch.trapezoid, torch.cumulative_trapezoid])
def test_trapezoid(integrate):
    assert_converts(lambda y: (integrate(y, dx=2.0), integrate(y, y * y, dim=0)), dynamic(3, (3, 4, 9)))


def test_covariance():
    assert_converts(lambda x: (x.cov(), x.corrcoef()), dynamic(3, (3, 5, 8)))
    weights = {"fweights": torch.tensor([1, 3, 0, 2]), "aweights": torch.rand(4)}
    assert_converts(torch.cov, torch.randn(2, 4), kwargs=weights)
