"""Ops that reduce over axes."""

from collections.abc import Sequence

import torch

from fx2trt.backend import trt
from fx2trt.converters.builder import Builder
from fx2trt.converters.registry import tensorrt_converter
from fx2trt.converters.value import Value
from fx2trt.tracer import acc_ops

Reduce = trt.ReduceOperation
Axes = int | Sequence[int] | None


def reduced_axes(x: Value, dim: Axes) -> Sequence[int]:
    """For torch, no axes means all of them."""
    return [dim] if isinstance(dim, int) else dim or range(x.ndim)


@tensorrt_converter(acc_ops.sum)
def sum(net: Builder, *, input: Value, dim: Axes, keepdim: bool, dtype: torch.dtype | None) -> Value:
    dtype = dtype or (input.dtype if input.dtype.is_floating_point else torch.int64)
    return net.reduce(Reduce.SUM, input.to(dtype), reduced_axes(input, dim), keepdim)


@tensorrt_converter(acc_ops.mean)
def mean(net: Builder, *, input: Value, dim: Axes, keepdim: bool, dtype: torch.dtype | None) -> Value:
    return net.reduce(Reduce.AVG, input.to(dtype), reduced_axes(input, dim), keepdim)
