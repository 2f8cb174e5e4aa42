"""Arithmetic on two operands. Where both are static sizes, it is Python's."""

import operator
from collections.abc import Callable
from typing import Any

from fx2trt.backend import trt
from fx2trt.converters.builder import Builder
from fx2trt.converters.promotion import result_type
from fx2trt.converters.registry import tensorrt_converter
from fx2trt.converters.value import Op, Operand, Value
from fx2trt.tracer import acc_ops


def register_operator(op: Any, function: Callable[[Any, Any], Any], **support: Any) -> None:
    """Converts an acc_op of `input` and `other` by a Python operator, which Values and numbers share."""
    tensorrt_converter(op, **support)(lambda net, *, input, other: function(input, other))


register_operator(acc_ops.add, operator.add)
register_operator(acc_ops.sub, operator.sub)
register_operator(acc_ops.mul, operator.mul)
register_operator(acc_ops.div, operator.truediv)
register_operator(acc_ops.floor_div, operator.floordiv)
register_operator(acc_ops.remainder, operator.mod)


@tensorrt_converter(acc_ops.trunc_div)
def trunc_div(net: Builder, *, input: Operand, other: Operand) -> Value:
    quotient = net.binary(Op.DIV, input, other)
    if not result_type(input, other).is_floating_point:
        return quotient
    floor, ceil = (net.unary(op, quotient) for op in (trt.UnaryOperation.FLOOR, trt.UnaryOperation.CEIL))
    return net.where(quotient < 0, ceil, floor)


@tensorrt_converter(acc_ops.pow)
def pow(net: Builder, *, input: Operand, exponent: Operand) -> Value:
    return net.binary(Op.POW, input, exponent)


@tensorrt_converter(acc_ops.maximum)
def maximum(net: Builder, *, input: Value, other: Operand) -> Value:
    return net.maximum(input, other)


@tensorrt_converter(acc_ops.minimum)
def minimum(net: Builder, *, input: Value, other: Operand) -> Value:
    return net.minimum(input, other)
