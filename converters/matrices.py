"""Converters for `matmul` and `linear`."""

import torch

from fx2trt.converters.builder import Builder
from fx2trt.converters.registry import FLOATS, tensorrt_converter
from fx2trt.converters.value import Value
from fx2trt.tracer import acc_ops


def _matmul(net: Builder, a: Value, b: Value, *, transpose_b: bool = False) -> Value:
    """Multiplies like torch.matmul, treating a vector as a matrix with one row or column."""
    if a.zeroed_from and b.is_weight and b.ndim == 2:
        x, kept = a.zeroed_from
        return net.where(kept, _matmul(net, x, b, transpose_b=transpose_b), 0)
    matrix = b if b.ndim > 1 else net.unsqueeze(b, 0 if transpose_b else 1)
    product = net.matmul(net.tensor(a, rank=2), matrix, transpose_b=transpose_b)
    return net.squeeze(product, *(axis for axis, operand in ((-2, a), (-1, b)) if operand.ndim == 1))


@tensorrt_converter(acc_ops.matmul, dtypes=FLOATS)
def matmul(net: Builder, *, input: Value, other: Value) -> Value:
    return _matmul(net, input, other)


@tensorrt_converter(acc_ops.linear, dtypes=FLOATS)
def linear(net: Builder, *, input: Value, weight: Value, bias: Value | None) -> Value:
    is_plain = weight.constant is not None and weight.ndim == 2
    if is_plain and input.ndim > 3 and bias is not None and bias.ndim == 1 and not input.zeroed_from:
        # Above rank 3, the builder would fuse neither the bias nor an activation into the matmul.
        *leading, width = input.shape
        rows = linear(net, input=net.reshape(input, [net.numel(leading), width]), weight=weight, bias=bias)
        return net.reshape(rows, [*leading, rows.shape[1]])
    product = _matmul(net, input, weight, transpose_b=True)
    if is_plain and bias is None and weight.dims[0] % 2 and weight.dtype.itemsize == 2:
        # The builder pads an odd width. Only with a bias does the slice that undoes this join the next kernel.
        bias = net.constant(torch.zeros(weight.dims[0], dtype=product.dtype))
    return product if bias is None else product + bias
