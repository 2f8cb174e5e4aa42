"""Converters for ops that reshape, permute, repeat or concatenate tensors."""

from collections.abc import Sequence
from typing import Any

from fx2trt.backend import trt
from fx2trt.converters.builder import Builder
from fx2trt.converters.helpers.zeroed_rows import follow_permute, follow_reshape
from fx2trt.converters.registry import tensorrt_converter
from fx2trt.converters.value import Size, Value
from fx2trt.tracer import acc_ops
from fx2trt.tracer.acc_utils import TensorMetadata


@tensorrt_converter(acc_ops.reshape)
def reshape(net: Builder, *, input: Value, acc_out_ty: TensorMetadata) -> Value:
    return follow_reshape(net, input, net.reshape(input, acc_out_ty.shape))


@tensorrt_converter(acc_ops.flatten)
def flatten(net: Builder, *, input: Value, start_dim: int, end_dim: int) -> Value:
    shape = input.shape or (1,)
    first, stop = start_dim % len(shape), end_dim % len(shape) + 1
    result = net.reshape(input, [*shape[:first], net.numel(shape[first:stop]), *shape[stop:]])
    return follow_reshape(net, input, result)


def _unnamed_axes(*, input: Any, dim: Any) -> str | None:
    is_dynamic = not all(isinstance(size, int) for size in input.shape)
    return "squeeze() without dim has no fixed rank on a dynamic shape" if dim is None and is_dynamic else None


@tensorrt_converter(acc_ops.squeeze, unless=_unnamed_axes)
def squeeze(net: Builder, *, input: Value, dim: int | Sequence[int] | None) -> Value:
    requested = range(input.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    # The tracer passes only size-1 axes, but TensorRT may consider them dynamic.
    return net.squeeze(input, *(axis for axis in requested if input.ndim and input.dims[axis] in (1, -1)))


@tensorrt_converter(acc_ops.unsqueeze)
def unsqueeze(net: Builder, *, input: Value, dim: int) -> Value:
    return net.unsqueeze(input, dim)


@tensorrt_converter(acc_ops.permute)
def permute(net: Builder, *, input: Value, permutation: Sequence[int]) -> Value:
    return follow_permute(net, input, net.permute(input, permutation), permutation)


@tensorrt_converter(acc_ops.expand)
def expand(net: Builder, *, input: Value, sizes: Sequence[Size]) -> Value:
    input = net.tensor(input, rank=len(sizes))
    pairs = zip(input.shape, sizes, strict=True)
    return net.expand(input, [own if isinstance(size, int) and size == -1 else size for own, size in pairs])


@tensorrt_converter(acc_ops.tile)
def tile(net: Builder, *, input: Value, dims: Sequence[Size]) -> Value:
    input = net.tensor(input, rank=len(dims))
    counts = [*[1] * (input.ndim - len(dims)), *dims]
    if all(isinstance(count, int) and count == 1 for count in counts):
        return input
    sizes = [size * count for size, count in zip(input.shape, counts, strict=True)]
    return net.slice(input, [0] * input.ndim, sizes, mode=trt.SampleMode.WRAP)


@tensorrt_converter(acc_ops.flip)
def flip(net: Builder, *, input: Value, dims: Sequence[int]) -> Value:
    if not input.ndim or not dims:
        return input
    flipped = {dim % input.ndim for dim in dims}
    starts = [net.maximum(size - 1, 0) if axis in flipped else 0 for axis, size in enumerate(input.shape)]
    return net.slice(input, starts, input.shape, [-1 if axis in flipped else 1 for axis in range(input.ndim)])


@tensorrt_converter(acc_ops.roll)
def roll(net: Builder, *, input: Value, shifts: Sequence[Size], dims: Sequence[int]) -> Value:
    result = input if dims and input.ndim else net.reshape(input, [net.numel(input.shape)])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        size = result.shape[dim]
        period = net.maximum(size, 1)
        if isinstance(shift, Value):  # The shift may be data-dependent, which a slice's start can't be.
            result = net.take(result, dim, (net.iota(size) - shift) % period)
        else:
            cut = -shift % period
            result = net.concat([net.narrow(result, dim, cut, size - cut), net.narrow(result, dim, 0, cut)], dim)
    return result if result.ndim == input.ndim else net.reshape(result, input.shape)


@tensorrt_converter(acc_ops.contiguous)
def contiguous(net: Builder, *, input: Value) -> Value:
    return input


@tensorrt_converter(acc_ops.cat)
def cat(net: Builder, *, tensors: Sequence[Value], dim: int) -> Value:
    return net.concat(tensors, dim)


@tensorrt_converter(acc_ops.tuple_construct)
def tuple_construct(net: Builder, *, tensors: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(tensors)
