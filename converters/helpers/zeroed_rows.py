"""Zeroes the fully masked rows of attention after its output projection instead of before it.

Before the projection, that takes a kernel of its own, and keeps the attention kernel from writing in the projection's
layout. After it, it joins the residual add. A matmul treats each row on its own, so the other rows never see the NaNs.
The layers of the unused form have no user, and the builder drops them.
"""

import math
from collections.abc import Sequence

from fx2trt.converters.builder import Builder
from fx2trt.converters.value import Value


def zero_rows(net: Builder, x: Value, kept: Value) -> Value:
    """Returns `where(kept, x, 0)`. `kept` has the rank of `x`, and size 1 on the last axis."""
    result = net.where(kept, x, 0)
    result.zeroed_from = x, kept
    return result


def follow_permute(net: Builder, input: Value, result: Value, order: Sequence[int]) -> Value:
    """Returns `result`, a permutation of `input`, and lets it remember the zeroed rows if they are still rows."""
    if input.zeroed_from and order[-1] % input.ndim == input.ndim - 1:
        x, kept = input.zeroed_from
        result.zeroed_from = net.permute(x, order), net.permute(kept, order)
    return result


def follow_reshape(net: Builder, input: Value, result: Value) -> Value:
    """Like `follow_permute`, for a reshape whose rows are whole rows of `input` that are all zeroed or all kept."""
    if not input.zeroed_from or result is input or result.ndim < 2:
        return result
    x, kept = input.zeroed_from
    for axis in reversed(range(x.ndim)):
        if kept.dims[axis] != 1 or x.dims[axis] <= 0:
            break
        if math.prod(x.dims[axis:]) == result.dims[-1]:
            rows = net.expand(kept, [*x.shape[:axis], *kept.dims[axis:]])
            result.zeroed_from = net.reshape(x, result.shape), net.reshape(rows, [*result.shape[:-1], 1])
            break
    return result
