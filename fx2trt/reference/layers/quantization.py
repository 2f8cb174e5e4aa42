"""Quantization, which in TensorRT is always symmetric."""

import torch
from torch import Tensor

from fx2trt.reference.dtypes import QUANTIZED_RANGES, STORAGE, convert
from fx2trt.reference.errors import Refusal
from fx2trt.reference.graph import Layer
from fx2trt.reference.layers.registry import along, kernel, same_shape


def _scale_of_each(layer: Layer, x: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    """The scale of each element of `x`, from one for the tensor, for each channel or for each block."""
    if zero_point is not None and zero_point.any():
        raise Refusal("TensorRT takes no zero point but 0")
    if not (scale > 0).all():
        raise Refusal("TensorRT takes only positive scales")
    if scale.numel() == 1:
        return scale.reshape(())
    if scale.ndim == 1 and x.ndim > 1:
        return along(scale, layer["axis"], x.ndim)
    blocks = layer.attributes.get("block_shape") or [-1] * x.ndim
    for axis, (size, block) in enumerate(zip(x.shape, blocks, strict=True)):
        block = block if block > 0 else -(-size // scale.shape[axis])
        scale = scale.index_select(axis, torch.arange(size) // block)
    return scale


def _saturate(x: Tensor, dtype: str) -> Tensor:
    x = x.clamp(*QUANTIZED_RANGES[dtype])
    return convert(x if STORAGE[dtype].is_floating_point else x.round(), dtype)


@kernel("QUANTIZE", shape=same_shape)
def quantize(layer: Layer, x: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    return _saturate(x / _scale_of_each(layer, x, scale, zero_point), layer.output.dtype)


@kernel("DEQUANTIZE", shape=same_shape)
def dequantize(layer: Layer, x: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    return x.float() * _scale_of_each(layer, x, scale, zero_point)
