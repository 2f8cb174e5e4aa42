"""Pooling."""

from typing import Any

from fx2trt.backend import trt
from fx2trt.converters.builder import Builder
from fx2trt.converters.registry import FLOATS, tensorrt_converter
from fx2trt.converters.value import Value
from fx2trt.converters.windows import as_images, per_axis
from fx2trt.tracer import acc_ops


def _rare_max_pool(*, dilation: Any, ceil_mode: bool, return_indices: bool, **_: Any) -> str | None:
    is_plain = set(per_axis(dilation, 2)) == {1} and not ceil_mode and not return_indices
    return None if is_plain else "dilation, ceil_mode and return_indices are not converted"


@tensorrt_converter(acc_ops.max_pool2d, dtypes=FLOATS, unless=_rare_max_pool)
def max_pool(
    net: Builder,
    *,
    input: Value,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    return_indices: bool,
) -> Value:
    images, restore = as_images(net, input, 2)
    layer = net.layer(net.network.add_pooling_nd(images.trt, trt.PoolingType.MAX, per_axis(kernel_size, 2)))
    layer.stride_nd = per_axis(stride or kernel_size, 2)
    layer.padding_nd = per_axis(padding, 2)
    return restore(net.output(layer))


def _not_global(*, input: Any, output_size: Any) -> str | None:
    return None if per_axis(output_size, 2) == [1, 1] else "only an output size of 1 is converted"


@tensorrt_converter(acc_ops.adaptive_avg_pool2d, dtypes=FLOATS, unless=_not_global)
def adaptive_avg_pool(net: Builder, *, input: Value, output_size: Any) -> Value:
    return net.reduce(trt.ReduceOperation.AVG, input, (-2, -1), keepdim=True)
