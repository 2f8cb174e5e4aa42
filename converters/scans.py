"""Converters for cumulative ops (prefix scans)."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fx2trt.backend import Feature, trt
from fx2trt.converters.builder import Builder
from fx2trt.converters.helpers.loops import Loop, ceil_log2, repeat
from fx2trt.converters.reductions import is_nan, positions, total_type, widened
from fx2trt.converters.registry import FLOATS, tensorrt_converter
from fx2trt.converters.value import Op, Value
from fx2trt.tracer import acc_ops

Unary = trt.UnaryOperation
Combine = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]
_LONGEST_UNROLLED = 16


def scan(net: Builder, combine: Combine, parts: Sequence[Value], axis: int) -> list[Value]:
    """Computes the inclusive scan of the associative `combine(earlier, later)` over tensors of the same shape.

    Each iteration doubles the span that an element covers, so n elements take log2(n) iterations.
    """
    if not parts[0].ndim:
        return list(parts)
    count = parts[0].shape[axis]
    index, spread_index = net.iota(count).to(torch.int32), positions(net, parts[0], axis)

    def step(covered: Value, *later: Value) -> list[Value]:
        sources, is_complete = net.maximum(index - covered, 0), spread_index < covered
        combined = combine([net.take(part, axis, sources) for part in later], later)
        return [covered * 2, *(net.where(is_complete, old, new) for old, new in zip(later, combined, strict=True))]

    return repeat(net, ceil_log2(net, count), step, net.tensor(1, torch.int32), *parts)[1:]


def _terms(x: Value, dtype: torch.dtype) -> Value:
    return x.to(dtype).to(torch.int32) if dtype == torch.bool else widened(x.to(dtype))


def _short_cumsum(net: Builder, x: Value) -> Value:
    """Unrolls `scan` for a short vector. Unlike the cumulative layer, that fuses into the kernel that reads it."""
    index = torch.arange(x.dims[0])
    for step in range((x.dims[0] - 1).bit_length()):
        sources = index - 2**step
        x = x + net.where(net.constant(sources >= 0), net.take(x, 0, net.constant(sources.clamp(min=0))), 0)
    return x


@tensorrt_converter(acc_ops.cumsum)
def cumsum(net: Builder, *, input: Value, dim: int, dtype: torch.dtype | None) -> Value:
    dtype = total_type(input, dtype)
    x = _terms(input, dtype)
    if x.ndim == 1 and 0 < x.dims[0] <= _LONGEST_UNROLLED and not x.dtype.is_floating_point:
        return _short_cumsum(net, x).to(dtype)
    if x.ndim and net.has(Feature.CUMULATIVE):
        axis = net.tensor(dim % x.ndim, torch.int32)
        layer = net.network.add_cumulative(x.trt, axis.trt, trt.CumulativeOperation.SUM, False, False)
        return net.output(layer).to(dtype)
    return scan(net, lambda earlier, later: [earlier[0] + later[0]], [x], dim)[0].to(dtype)


@tensorrt_converter(acc_ops.cumprod)
def cumprod(net: Builder, *, input: Value, dim: int, dtype: torch.dtype | None) -> Value:
    dtype = total_type(input, dtype)
    x = _terms(input, dtype)
    if not x.ndim or 0 in x.dims:
        return x.to(dtype)
    # Scan sequentially: a partial product in `scan` can overflow where no prefix product does, as after a zero.
    loop = Loop(net, x.shape[dim])
    product = loop.carry(net.full([size for axis, size in enumerate(x.shape) if axis != dim % x.ndim], 1, x.dtype))
    updated = product * loop.iterate(x, dim)
    loop.update(product, updated)
    return loop.stack(updated, dim).to(dtype)


def _register_running_extreme(op: Any, is_as_good: Callable[[Value, Value], Value]) -> None:
    @tensorrt_converter(op)
    def convert(net: Builder, *, input: Value, dim: int) -> tuple[Value, Value]:
        def better(earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
            wins = is_as_good(later[0], earlier[0])
            if input.dtype.is_floating_point:
                wins = wins | is_nan(net, later[0])
            return [net.where(wins, new, old) for old, new in zip(earlier, later, strict=True)]

        x = input.to(torch.int32) if input.dtype == torch.bool else input
        index = net.expand(positions(net, x, dim), x.shape) if x.ndim else net.tensor(0)
        values, indices = scan(net, better, [x, index], dim)
        return values.to(input.dtype), indices.to(torch.int64)


_register_running_extreme(acc_ops.cummax, operator.ge)
_register_running_extreme(acc_ops.cummin, operator.le)


@tensorrt_converter(acc_ops.logcumsumexp, dtypes=FLOATS)
def logcumsumexp(net: Builder, *, input: Value, dim: int) -> Value:
    def merge(earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
        """Merges two spans, each represented by its maximum and the sum of its exponentials relative to that."""
        peak = net.maximum(earlier[0], later[0])
        # Avoid inf - inf, which is NaN.
        gaps = [net.where(net.binary(Op.EQUAL, own, peak), 0, own - peak) for own in (earlier[0], later[0])]
        return [peak, earlier[1] * net.unary(Unary.EXP, gaps[0]) + later[1] * net.unary(Unary.EXP, gaps[1])]

    x = widened(input)
    peak, total = scan(net, merge, [x, net.full(x.shape, 1, x.dtype)], dim)
    return (peak + net.unary(Unary.LOG, total)).to(input.dtype)
