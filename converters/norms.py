"""Normalisation layers."""

from collections.abc import Sequence

import torch

from fx2trt.backend import Feature, trt
from fx2trt.converters.builder import Builder, axes_mask
from fx2trt.converters.registry import FLOATS, tensorrt_converter
from fx2trt.converters.value import Size, Value
from fx2trt.tracer import acc_ops


@tensorrt_converter(acc_ops.batch_norm, dtypes=FLOATS)
def batch_norm(
    net: Builder,
    *,
    input: Value,
    running_mean: Value | None,
    running_var: Value | None,
    weight: Value | None,
    bias: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Value:
    others = [0, *range(2, input.ndim)]

    def per_channel(vector: Value) -> Value:
        return net.unsqueeze(vector.to(torch.float32), *others)

    x = input.to(torch.float32)
    if training or running_mean is None or running_var is None:
        x = x - net.reduce(trt.ReduceOperation.AVG, x, others, keepdim=True)
        variance = net.reduce(trt.ReduceOperation.AVG, x * x, others, keepdim=True)
    else:
        x, variance = x - per_channel(running_mean), per_channel(running_var)
    scale = (1.0 if weight is None else per_channel(weight)) / net.unary(trt.UnaryOperation.SQRT, variance + eps)
    return (x * scale if bias is None else x * scale + per_channel(bias)).to(input.dtype)


@tensorrt_converter(acc_ops.layer_norm, dtypes=FLOATS)
def layer_norm(
    net: Builder,
    *,
    input: Value,
    normalized_shape: Sequence[Size],
    weight: Value | None,
    bias: Value | None,
    eps: float,
) -> Value:
    scale, shift = (
        net.tensor(
            net.full(normalized_shape, default, input.dtype) if part is None else part,
            input.dtype,
            input.ndim,
        )
        for part, default in ((weight, 1.0), (bias, 0.0))
    )
    add = net.network.add_normalization_v2 if net.has(Feature.NORMALIZATION_V2) else net.network.add_normalization
    axes = range(input.ndim - len(normalized_shape), input.ndim)
    layer = net.layer(add(input.trt, scale.trt, shift.trt, axes_mask(axes)))
    layer.epsilon = eps
    return net.output(layer)
