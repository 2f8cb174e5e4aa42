"""Converters for scatter ops and indexed assignment."""

from collections.abc import Sequence
from typing import Any

import torch

from fx2trt.converters.builder import Builder
from fx2trt.converters.helpers.all_pairs import can_compare, last_occurrences
from fx2trt.converters.helpers.segments import COMBINE, gather_along, group, pad_or_crop, scatter_elements
from fx2trt.converters.indexing import masks_among, select, with_size, wrap_negative
from fx2trt.converters.reductions import positions, widened
from fx2trt.converters.registry import tensorrt_converter
from fx2trt.converters.scans import cumsum
from fx2trt.converters.support import is_constant
from fx2trt.converters.value import Operand, Value
from fx2trt.converters.volumes import limit_volume
from fx2trt.tracer import acc_ops


def _write_in_order(
    net: Builder, x: Value, axis: int, index: Value, src: Value, reduce: str | None, include_self: bool
) -> Value:
    """Scatters `src` deterministically. Except along `axis`, `src` has the shape of `x`, and `index` broadcasts to it.

    Each slot of `x` looks up the end of its run in the sorted indices. An index one past the end of `x` is dropped.
    """
    size, count = x.shape[axis], index.shape[axis]
    # Append a sentinel that targets a spare slot and sorts last. Slots that nothing is written to read it.
    keys = pad_or_crop(net, index.to(torch.int64), with_size(index.shape, axis, count + 1), size)
    src = pad_or_crop(net, src, with_size(src.shape, axis, count + 1), 0)
    runs, sources = group(net, keys, axis, size)
    own, following = (net.narrow(runs.keys, axis, start, count) for start in (0, 1))
    ends_run = own < following
    ends = net.full(with_size(index.shape, axis, size + 1), count, torch.int64)
    offsets = net.where(ends_run, positions(net, index, axis).to(torch.int64), count)
    ends = net.narrow(scatter_elements(net, ends, axis, net.where(ends_run, own, size), offsets), axis, 0, size)
    if reduce is None:
        return net.where(ends < count, gather_along(net, src, axis, gather_along(net, sources, axis, ends)), x)

    combine = COMBINE[reduce]
    result = gather_along(net, runs.scan(combine, gather_along(net, widened(src), axis, sources)), axis, ends)
    if include_self:
        result = combine(widened(x), result)
    if reduce == "mean":
        counts = runs.scan(combine, net.full(keys.shape, 1, torch.int32))
        terms = gather_along(net, counts, axis, ends) + int(include_self)
        result = result / terms if x.dtype.is_floating_point else result // terms
    return net.where(ends < count, result.to(x.dtype), x)


def _is_unique(index: Value, axis: int) -> bool:
    if index.constant is None:
        return index.dims[axis] == 1
    return bool(index.constant.sort(dim=axis).values.diff(dim=axis).all())


def _write_elements(
    net: Builder, x: Value, dim: int, index: Value, src: Value, reduce: str | None = None, include_self: bool = True
) -> Value:
    """Scatters like torch.scatter, where `index` may be smaller than `x` and `src`."""
    if 0 in index.dims:
        return x
    data, index, src = (net.tensor(part, rank=1) for part in (x, index, src))
    axis = dim % data.ndim
    if reduce is None and _is_unique(index, axis):
        result = scatter_elements(net, data, axis, index, pad_or_crop(net, src, index.shape, 0))
    else:
        shape = with_size(data.shape, axis, index.shape[axis])
        index, src = pad_or_crop(net, index, shape, data.shape[axis]), pad_or_crop(net, src, shape, 0)
        result = _write_in_order(net, data, axis, index, src, reduce, include_self)
    return result if x.ndim else net.reshape(result, ())


def _write_slices(
    net: Builder, x: Value, dim: int, index: Value, source: Value, reduce: str | None = None, include_self: bool = True
) -> Value:
    """Writes whole slices of `x` at the positions in `index`."""
    if 0 in index.dims or 0 in x.dims:
        return x
    data, source = net.tensor(x, rank=1), net.tensor(source, rank=1)
    axis = dim % data.ndim
    index = net.reshape(index, with_size([1] * data.ndim, axis, net.numel(index.shape)))
    if reduce is None and _is_unique(index, axis):
        result = scatter_elements(net, data, axis, net.expand(index, source.shape), source)
    elif reduce is None and index.constant is None and can_compare(index.shape[axis], data.shape[axis]):
        writers = last_occurrences(net, net.reshape(index, [index.shape[axis]]), data.shape[axis])
        is_written = net.reshape(writers > -1, with_size(index.shape, axis, data.shape[axis]))
        result = net.where(is_written, net.take(source, axis, net.maximum(writers, 0)), data)
    else:
        result = _write_in_order(net, data, axis, index, source, reduce, include_self)
    return result if x.ndim else net.reshape(result, ())


@tensorrt_converter(acc_ops.scatter)
def scatter(net: Builder, *, input: Value, dim: int, index: Value, src: Operand) -> Value:
    if isinstance(src, Value) and not src.is_number:
        return _write_elements(net, input, dim, index, src)
    if 0 in index.dims:
        return input
    data, index = net.tensor(input, rank=1), net.tensor(index, rank=1)
    result = scatter_elements(net, data, dim % data.ndim, index, net.full(index.shape, src, input.dtype))
    return result if input.ndim else net.reshape(result, ())


@tensorrt_converter(acc_ops.scatter_reduce)
def scatter_reduce(
    net: Builder, *, input: Value, dim: int, index: Value, src: Value, reduce: str, include_self: bool
) -> Value:
    return _write_elements(net, input, dim, index, src, reduce, include_self)


@tensorrt_converter(acc_ops.index_copy)
def index_copy(net: Builder, *, input: Value, dim: int, index: Value, source: Value) -> Value:
    return _write_slices(net, input, dim, index, source)


@tensorrt_converter(acc_ops.index_add)
def index_add(net: Builder, *, input: Value, dim: int, index: Value, source: Value, alpha: Operand) -> Value:
    if isinstance(alpha, Value) or alpha != 1:
        source = widened(source) * net.tensor(alpha, widened(source).dtype)
    return _write_slices(net, input, dim, index, source, "sum")


@tensorrt_converter(acc_ops.index_reduce)
def index_reduce(
    net: Builder, *, input: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool
) -> Value:
    return _write_slices(net, input, dim, index, source, reduce, include_self)


@tensorrt_converter(acc_ops.index_fill)
def index_fill(net: Builder, *, input: Value, dim: int, index: Value, value: Operand) -> Value:
    if 0 in index.dims:
        return input
    axis, size = (dim % input.ndim, input.shape[dim]) if input.ndim else (0, 1)
    index = wrap_negative(net, net.reshape(index, [net.numel(index.shape)]), size)
    marks = scatter_elements(net, net.full([size], 0, torch.int32), 0, index, net.full(index.shape, 1, torch.int32))
    is_filled = net.reshape(marks > 0, with_size([1] * input.ndim, axis, size))
    return net.where(is_filled, net.tensor(value, input.dtype), input)


def _distribute(net: Builder, mask: Value, values: Value, axis: int) -> Value:
    """Distributes `values` along `axis` to the true elements of `mask`, in order. The mask's axes replace `axis`."""
    count = values.shape[axis]
    limit_volume(net, mask.shape, "a mask")
    seen = cumsum(net, input=net.reshape(mask, [net.numel(mask.shape)]), dim=0, dtype=torch.int32)
    # A single value broadcasts to every position. The padding element is read only if `values` is empty.
    sources = net.maximum(net.minimum(seen, count) - 1, 0)
    return net.take(
        pad_or_crop(net, values, with_size(values.shape, axis, count + 1), 0), axis, net.reshape(sources, mask.shape)
    )


@tensorrt_converter(acc_ops.masked_scatter)
def masked_scatter(net: Builder, *, input: Value, mask: Value, source: Value) -> Value:
    mask = net.expand(mask, net.broadcast_shape(input.shape, mask.shape))
    return net.where(mask, _distribute(net, mask, net.reshape(source, [net.numel(source.shape)]), 0), input)


def _mixes_masks(*, indices: Sequence[torch.Tensor | None], **_: Any) -> str | None:
    is_alone = sum(part is not None for part in indices) == 1
    if is_alone or all(is_constant(mask) and mask.ndim for mask in masks_among(indices)):
        return None
    return "combined with other indices, a mask produces a size that depends on the values in a tensor; use one mask"


@tensorrt_converter(acc_ops.index_put, unless=_mixes_masks)
def index_put(net: Builder, *, input: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    values = values.to(input.dtype)
    (first, mask), *others = [(axis, part) for axis, part in enumerate(indices) if part is not None]
    if mask.dtype == torch.bool and not others:
        return _put_by_mask(net, input, first, mask, values, accumulate)

    data, axis, index, order = select(net, input, indices)
    if not accumulate and all(size == 1 for size in values.dims):
        result = index_fill(net, input=data, dim=axis, index=index, value=net.reshape(values, ()))
    else:
        values = net.expand(values, [*data.shape[:axis], *index.shape, *data.shape[axis + 1 :]])
        source = net.reshape(values, with_size(data.shape, axis, net.numel(index.shape)))
        result = _write_slices(net, data, axis, index, source, "sum" if accumulate else None)
    unmerged = net.reshape(result, [input.shape[own] for own in order])
    return net.permute(unmerged, [order.index(own) for own in range(input.ndim)])


def _put_by_mask(net: Builder, x: Value, axis: int, mask: Value, values: Value, accumulate: bool) -> Value:
    """Implements assignments such as `x[:, mask] = values` without a data-dependent shape."""
    values = net.tensor(values, rank=x.ndim - mask.ndim + 1)
    if values.dims[axis] == 1:
        spread = net.reshape(values, [*values.shape[:axis], *[1] * mask.ndim, *values.shape[axis + 1 :]])
    else:
        spread = _distribute(net, mask, values, axis)
    return net.where(net.unsqueeze(mask, *range(axis + mask.ndim - x.ndim, 0)), x + spread if accumulate else spread, x)
