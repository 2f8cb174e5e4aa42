"""The error metric, on tensors that are compared in one piece and in several."""

import math

import pytest
import torch

from fx2trt.core.tolerance import relative_error, scale_of

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize("count", [3, 300_000])
@pytest.mark.parametrize(
    ("ours", "theirs", "error"),
    [
        (1.0, 1.0, 0.0),
        (1.5, 1.0, 0.125),
        (-6.0, -8.0, 0.25),
        (-1.5e9, -1e9, 0.5),
        (NAN, NAN, 0.0),
        (-INF, -INF, 0.0),
        (NAN, 1.0, INF),
        (1.0, NAN, INF),
        (INF, 1.0, INF),
        (INF, -INF, INF),
    ],
)
def test_one_element_decides_the_error(count, ours, theirs, error):
    actual, expected = torch.full((count,), -4.0), torch.full((count,), -4.0)
    actual[-1], expected[-1] = ours, theirs
    assert relative_error(actual, expected) == error


def test_zeros_and_empty_tensors_have_no_scale():
    zeros = torch.zeros(3)
    assert (scale_of(zeros), scale_of(zeros[:0])) == (0, 0)
    assert (relative_error(zeros, zeros), relative_error(zeros[:0], zeros[:0])) == (0, 0)
    assert relative_error(zeros + 1e-30, zeros) == INF
