"""Linear systems and determinants, by a loop with one trip for each column. TensorRT has no solver."""

from typing import NamedTuple

import torch

from fx2trt.backend import trt
from fx2trt.converters.builder import Builder
from fx2trt.converters.loops import repeat
from fx2trt.converters.reductions import Reduce, first_extreme
from fx2trt.converters.registry import tensorrt_converter
from fx2trt.converters.value import Value
from fx2trt.tracer import acc_ops

Unary = trt.UnaryOperation
_FLOAT32 = {torch.float32}
_FEWEST_TRIPS = 8
"""The builder unrolls a shorter loop, and then takes minutes over an elimination."""


class Eliminated(NamedTuple):
    rows: Value
    pivots: Value
    """Their product is the determinant. Those after a zero are NaN."""


def _line(net: Builder, x: Value, axis: int, index: Value) -> Value:
    return net.take(x, axis, net.unsqueeze(index, 0))


def _eliminate(net: Builder, rows: Value) -> Eliminated:
    """Gauss-Jordan with row pivoting, which solves for the columns beyond the leading square of `rows`."""
    order, width = rows.shape[-2:]
    index, columns = net.unsqueeze(net.iota(order), 1), net.iota(width)

    def clear_column(trip: Value, rows: Value) -> tuple[Value, Value]:
        step = net.minimum(trip, order - 1)
        candidates = net.where(index < step, -1, net.unary(Unary.ABS, _line(net, rows, -1, step)))
        best = first_extreme(net, Reduce.MAX, candidates, -2, keepdim=True)[1]
        is_best = net.equal(index, best)
        chosen = net.reduce(Reduce.SUM, net.tensor(net.where(is_best, rows, 0)), [-2], keepdim=True)
        swapped = net.where(is_best, _line(net, rows, -2, step), rows)
        pivot = _line(net, chosen, -1, step)
        cleared = net.where(
            net.equal(index, step), chosen / pivot, swapped - _line(net, swapped, -1, step) * (chosen / pivot)
        )
        # The finished column keeps the pivot.
        finished = net.where((columns < step) | (trip >= order), rows, net.where(best > step, -pivot, pivot))
        return trip + 1, net.where((columns > step) & (trip < order), cleared, finished)

    if 0 in rows.dims:
        return Eliminated(rows, net.full(rows.shape[:-1], 1, rows.dtype))
    rows = repeat(net, net.maximum(order, _FEWEST_TRIPS), clear_column, net.tensor(0), rows)[1]
    return Eliminated(rows, net.narrow(net.take(rows, -2, 0), -1, 0, order))


def _determinant_factors(net: Builder, matrix: Value) -> Value:
    pivots = _eliminate(net, matrix).pivots
    return net.where(net.reduce(Reduce.MAX, net.tensor(net.equal(pivots, 0)), [-1], keepdim=True), 0, pivots)


@tensorrt_converter(acc_ops.solve, dtypes=_FLOAT32)
def solve(net: Builder, *, input: Value, other: Value) -> tuple[Value, Value]:
    order, (rows, pivots) = input.shape[-1], _eliminate(net, net.concat([input, other], -1))
    solution = net.narrow(rows, -1, order, other.shape[-1])
    zeros = net.where(net.equal(pivots, 0), net.iota(order) + 1, 0)
    return solution, net.reduce(Reduce.SUM, net.tensor(zeros), [-1]).to(torch.int32)


@tensorrt_converter(acc_ops.det, dtypes=_FLOAT32)
def det(net: Builder, *, input: Value) -> Value:
    return net.reduce(Reduce.PROD, _determinant_factors(net, input), [-1])


@tensorrt_converter(acc_ops.slogdet, dtypes=_FLOAT32)
def slogdet(net: Builder, *, input: Value) -> tuple[Value, Value]:
    factors = _determinant_factors(net, input)
    signs, logarithms = net.unary(Unary.SIGN, factors), net.unary(Unary.LOG, net.unary(Unary.ABS, factors))
    return net.reduce(Reduce.PROD, signs, [-1]), net.reduce(Reduce.SUM, logarithms, [-1])


@tensorrt_converter(acc_ops.cholesky, dtypes=_FLOAT32)
def cholesky(net: Builder, *, input: Value) -> Value:
    if 0 in input.dims:
        return input
    columns = net.iota(input.shape[-1])

    def finish_column(step: Value, x: Value) -> tuple[Value, Value]:
        column = _line(net, x, -1, step)
        column = column / net.unary(Unary.SQRT, _line(net, column, -2, step))
        rest = x - column * net.reshape(column, [*x.shape[:-2], 1, x.shape[-1]])
        return step + 1, net.where(columns < step, x, net.where(columns > step, rest, column))

    factor = repeat(net, input.shape[-1], finish_column, net.tensor(0), input)[1]
    return net.where(net.unsqueeze(columns, 1) < columns, 0, factor)
