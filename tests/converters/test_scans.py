import pytest
import torch

from fx2trt import trt
from fx2trt.testing import assert_converts, dynamic
from fx2trt.tracer import acc_ops

NAN, INF = torch.nan, torch.inf
ROWS, COLUMNS = (1, 3, 4), (1, 5, 17)
SCANS = ["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"]
SPECIAL = torch.tensor([[1.0, NAN, INF, NAN, 0.0], [-INF, -INF, 2.0, -INF, 2.0], [2.0, INF, 0.0, INF, -INF]])


def layer_types(network):
    return {trt.ILayer.type.fget(network.definition.get_layer(i)) for i in range(network.definition.num_layers)}


@pytest.mark.parametrize("name", SCANS)
def test_either_axis(name):
    scan = getattr(torch, name)
    assert_converts(lambda x: (scan(x, 0), scan(x, -1)), dynamic(ROWS, COLUMNS), ops={getattr(acc_ops, name)})


@pytest.mark.parametrize("name", SCANS)
def test_nan_infinity_and_odd_shapes(name):
    scan = getattr(torch, name)
    assert_converts(lambda *xs: [scan(x, -1) for x in xs], SPECIAL, torch.tensor(2.0), torch.randn(3), torch.ones(2, 0))


@pytest.mark.parametrize("name", SCANS)
def test_a_length_that_may_be_zero(name):
    assert_converts(getattr(torch, name), dynamic(2, (0, 3, 4)), 1)


def test_cumsum_is_the_native_layer_or_a_loop(networks):
    assert_converts(torch.cumsum, torch.randn(2, 9), 1)
    assert trt.LayerType.CUMULATIVE in layer_types(networks[0])
    assert trt.LayerType.CUMULATIVE not in layer_types(networks[-1])
    assert trt.LayerType.RECURRENCE in layer_types(networks[-1])


def test_integers_widen_and_stay_exact():
    assert_converts(lambda x: (x.cumsum(0), x[:2].cumprod(0)), torch.full((5,), 2**31 - 1, dtype=torch.int32))
    assert_converts(lambda x: (x.cumsum(1), x.cumprod(1), x.cummax(1)), torch.rand(3, 6) > 0.3)


def test_dtype_is_not_dropped():
    assert_converts(lambda x: (x.cumsum(0, dtype=torch.int32), x.cumprod(0, dtype=torch.int64)), torch.rand(5) * 3 + 1)


def test_halves_accumulate_in_float32():
    assert_converts(torch.cumsum, torch.ones(3000).half(), 0)


def test_a_product_stays_zero():
    assert_converts(torch.cumprod, torch.tensor([0.0, 1e30, 1e30, 1e30]), 0)


def test_the_last_of_tied_extremes_wins():
    assert_converts(lambda x: (x.cummax(1)[1] + 1, x.cummin(1)[1] + 1), torch.randint(3, (3, 9)))
    assert_converts(lambda x: (x.cummax(1)[1] + 1, x.cummin(1)[1] + 1), SPECIAL)


def test_logcumsumexp_over_a_wide_range():
    assert_converts(torch.logcumsumexp, torch.tensor([-900.0, -899.0, 0.0, 900.0, 901.0]), 0)
