"""Convolutions."""

from collections.abc import Sequence
from typing import Any

import torch

from fx2trt.backend import TRT_DTYPES, trt
from fx2trt.converters.builder import Builder
from fx2trt.converters.registry import FLOATS, tensorrt_converter
from fx2trt.converters.value import Value
from fx2trt.converters.windows import as_images, at_least_2d, per_axis
from fx2trt.tracer import acc_ops

Sizes = int | Sequence[int]


def _dynamic_kernel(*, weight: torch.Tensor, groups: int, **_: Any) -> str | None:
    is_static = all(isinstance(size, int) for size in (*weight.shape, groups))
    return None if is_static else "TensorRT needs a kernel of static shape"


@tensorrt_converter(acc_ops.conv1d, acc_ops.conv2d, acc_ops.conv3d, dtypes=FLOATS, unless=_dynamic_kernel)
def convolution(
    net: Builder,
    *,
    input: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Value:
    kernel = weight.dims[2:]
    dilation = per_axis(dilation, len(kernel))
    if isinstance(padding, str):
        totals = [d * (k - 1) if padding == "same" else 0 for k, d in zip(kernel, dilation, strict=True)]
        before, after = [total // 2 for total in totals], [total - total // 2 for total in totals]
    else:
        before = after = per_axis(padding, len(kernel))

    images, restore = as_images(net, input, len(kernel))
    kernel_2d = at_least_2d(kernel, 1)
    parameters = (net.reshape(weight, [*weight.dims[:2], *kernel_2d]), bias)
    stored = [
        trt.Weights(TRT_DTYPES[input.dtype]) if part is None or part.constant is None else net.weights(part.constant)
        for part in parameters
    ]
    layer = net.layer(net.network.add_convolution_nd(images.trt, weight.dims[0], kernel_2d, *stored))
    for index, part in enumerate(parameters, 1):
        if part is not None and part.constant is None:
            layer.set_input(index, part.trt)
    layer.stride_nd = at_least_2d(per_axis(stride, len(kernel)), 1)
    layer.dilation_nd = at_least_2d(dilation, 1)
    layer.pre_padding, layer.post_padding = at_least_2d(before, 0), at_least_2d(after, 0)
    layer.num_groups = groups
    return restore(net.output(layer))
