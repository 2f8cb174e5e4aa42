import pytest
import torch

from fx2trt.testing import assert_converts, dynamic

aten = torch.ops.aten


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_arithmetic_and_data_movement(dtype):
    def model(g, y):
        rows, mask = g.shape[0], y.real > 0
        return (
            aten.tanh_backward(g, y),
            aten.sigmoid_backward(g, y),
            aten.slice_backward(g, [rows, 9], 1, 1, 8, 2),
            aten.select_backward(g, [rows, 3, 4], 1, -1),
            aten.diagonal_backward(g, [rows, 4, 5], 1, 1, 2),
            aten.masked_scatter_backward(g, mask, [rows, 5]),
        )

    assert_converts(model, *(torch.randn(2, 3, 4, dtype=dtype) if dtype.is_complex else [dynamic((1, 3, 5), 4)] * 2))


@pytest.mark.parametrize(
    "options",
    [
        ([2], [], [0], False, True, None),
        ([3], [2], [1], True, True, None),
        ([4], [3], [1], True, False, None),
        ([2], [3], [1], False, False, 5),
    ],
    ids=str,
)
def test_average_pooling(options):
    def model(x):
        planes = aten.avg_pool2d_backward(aten.avg_pool2d(x[0], *options), x[0], *options)
        return planes, aten.avg_pool3d_backward(aten.avg_pool3d(x, *options), x, *options)

    assert_converts(model, torch.randn(2, 4, 7, 8))


def test_average_pooling_of_dynamic_sizes():
    def model(x):
        options = [3, 2], [2, 1], [1, 0], False, False, None
        return aten.avg_pool2d_backward(x[..., ::2, 1:], x, *options)

    assert_converts(model, dynamic((1, 2, 3), 2, (4, 7, 10), 5))


def test_adaptive_average_pooling():
    def model(g, x):
        return aten._adaptive_avg_pool2d_backward(g[:, 0], x[:, 0]), aten._adaptive_avg_pool3d_backward(g, x)

    assert_converts(model, torch.randn(2, 2, 3, 7), dynamic(2, 4, (2, 7, 9), 3))
