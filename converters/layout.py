"""Ops that rearrange, join or cut tensors."""

from collections.abc import Sequence
from typing import Any

from fx2trt.converters.builder import Builder
from fx2trt.converters.registry import tensorrt_converter
from fx2trt.converters.value import Size, Value
from fx2trt.tracer import acc_ops
from fx2trt.tracer.acc_utils import TensorMetadata


@tensorrt_converter(acc_ops.reshape)
def reshape(net: Builder, *, input: Value, acc_out_ty: TensorMetadata) -> Value:
    return net.reshape(input, acc_out_ty.shape)


@tensorrt_converter(acc_ops.flatten)
def flatten(net: Builder, *, input: Value, start_dim: int, end_dim: int) -> Value:
    shape = input.shape or (1,)
    first, stop = start_dim % len(shape), end_dim % len(shape) + 1
    return net.reshape(input, [*shape[:first], net.numel(shape[first:stop]), *shape[stop:]])


def _unnamed_axes(*, input: Any, dim: Any) -> str | None:
    is_dynamic = not all(isinstance(size, int) for size in input.shape)
    return "squeeze() without dim has no fixed rank on a dynamic shape" if dim is None and is_dynamic else None


@tensorrt_converter(acc_ops.squeeze, unless=_unnamed_axes)
def squeeze(net: Builder, *, input: Value, dim: int | Sequence[int] | None) -> Value:
    asked = range(input.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    # The tracer names only axes of size 1, which TensorRT may not know to be static.
    return net.squeeze(input, *(axis for axis in asked if input.ndim and input.dims[axis] in (1, -1)))


@tensorrt_converter(acc_ops.unsqueeze)
def unsqueeze(net: Builder, *, input: Value, dim: int) -> Value:
    return net.unsqueeze(input, dim)


@tensorrt_converter(acc_ops.permute)
def permute(net: Builder, *, input: Value, permutation: Sequence[int]) -> Value:
    return net.permute(input, permutation)


@tensorrt_converter(acc_ops.expand)
def expand(net: Builder, *, input: Value, sizes: Sequence[Size]) -> Value:
    input = net.tensor(input, rank=len(sizes))
    pairs = zip(input.shape, sizes, strict=True)
    return net.expand(input, [own if isinstance(size, int) and size == -1 else size for own, size in pairs])


@tensorrt_converter(acc_ops.contiguous)
def contiguous(net: Builder, *, input: Value) -> Value:
    return input


@tensorrt_converter(acc_ops.cat)
def cat(net: Builder, *, tensors: Sequence[Value], dim: int) -> Value:
    return net.concat(tensors, dim)


def slice_bounds(net: Builder, size: Size, part: slice) -> tuple[Size, Size, Size]:
    """The start, count and step of `part` on an axis of `size`, clamped as Python does."""

    def position(index: Size) -> Size:
        return net.minimum(net.maximum(net.where(index < 0, index + size, index), 0), size)

    start = 0 if part.start is None else position(part.start)
    stop = size if part.stop is None else position(part.stop)
    step = 1 if part.step is None else part.step
    return start, (net.maximum(stop - start, 0) + (step - 1)) // step, step


@tensorrt_converter(acc_ops.slice_tensor)
def slice_tensor(net: Builder, *, input: Value, dim: int, start: Size | None, stop: Size | None, step: Size) -> Value:
    return net.narrow(input, dim, *slice_bounds(net, input.shape[dim], slice(start, stop, step)))


def _advanced_index(*, input: Any, idx: Any) -> str | None:
    parts = idx if isinstance(idx, tuple) else (idx,)
    is_advanced = any(isinstance(part, list | bool) or hasattr(part, "shape") for part in parts)
    return "getitem takes ints, slices, None and Ellipsis only" if is_advanced else None


@tensorrt_converter(acc_ops.getitem, unless=_advanced_index)
def getitem(net: Builder, *, input: Any, idx: Any) -> Any:
    if not isinstance(input, Value):
        return input[idx]
    parts = idx if isinstance(idx, tuple) else (idx,)
    result, axis = input, 0
    for part in parts:
        if part is ...:
            axis += input.ndim - sum(other is not None and other is not ... for other in parts)
        elif part is None:
            result, axis = net.unsqueeze(result, axis), axis + 1
        elif isinstance(part, slice):
            if (part.start, part.stop, part.step) != (None, None, None):
                result = net.narrow(result, axis, *slice_bounds(net, result.shape[axis], part))
            axis += 1
        else:
            position = net.where(part < 0, part + result.shape[axis], part)
            result = net.squeeze(net.narrow(result, axis, position, 1), axis)
    return result
