"""Activation functions."""

import torch

from fx2trt.backend import trt
from fx2trt.converters.builder import Builder
from fx2trt.converters.promotion import float_type
from fx2trt.converters.registry import FLOATS, NUMBERS, tensorrt_converter
from fx2trt.converters.value import Value
from fx2trt.tracer import acc_ops

Activation = trt.ActivationType


@tensorrt_converter(acc_ops.relu, dtypes=NUMBERS)
def relu(net: Builder, *, input: Value, inplace: bool) -> Value:
    return net.activation(Activation.RELU, input) if input.dtype.is_floating_point else net.maximum(input, 0)


@tensorrt_converter(acc_ops.sigmoid)
def sigmoid(net: Builder, *, input: Value) -> Value:
    return net.activation(Activation.SIGMOID, input.to(float_type(input)))


@tensorrt_converter(acc_ops.tanh)
def tanh(net: Builder, *, input: Value) -> Value:
    return net.activation(Activation.TANH, input.to(float_type(input)))


@tensorrt_converter(acc_ops.gelu, dtypes=FLOATS)
def gelu(net: Builder, *, input: Value, approximate: str) -> Value:
    return net.activation(Activation.GELU_TANH if approximate == "tanh" else Activation.GELU_ERF, input)


def _integer_softmax(*, input: torch.Tensor, dim: int, dtype: torch.dtype | None) -> str | None:
    return None if (dtype or input.dtype).is_floating_point else "softmax needs a floating-point type"


@tensorrt_converter(acc_ops.softmax, unless=_integer_softmax)
def softmax(net: Builder, *, input: Value, dim: int, dtype: torch.dtype | None) -> Value:
    return net.softmax(input.to(dtype), dim)
