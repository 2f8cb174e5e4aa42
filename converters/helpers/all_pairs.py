"""Looks up a few indices by comparing all pairs. That is one fused kernel, where a sort and a scatter are several."""

import torch

from fx2trt.backend import trt
from fx2trt.converters.builder import Builder
from fx2trt.converters.value import Op, Size, Value

MOST_PAIRS = 1 << 20


def can_compare(count: Size, size: Size) -> bool:
    return isinstance(count, int) and isinstance(size, int) and 0 < count * size <= MOST_PAIRS


def last_occurrences(net: Builder, index: Value, size: Size) -> Value:
    """Returns, for each number below `size`, its last position in the vector `index`, or -1."""
    is_match = net.binary(Op.EQUAL, net.unsqueeze(net.iota(size), 1), index)
    positions = net.iota(index.shape[0]).to(torch.int32)
    return net.reduce(trt.ReduceOperation.MAX, net.where(is_match, positions, -1), [1])
