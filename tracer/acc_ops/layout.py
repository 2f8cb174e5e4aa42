"""Ops that rearrange, join or cut tensors without computing."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fx2trt.tracer.acc_utils import TensorMetadata, build_raw_tensor_meta
from fx2trt.tracer.registry import acc_op, aten, decomposes
from fx2trt.tracer.torch_internals import expression_of

_UNBOUNDED = 2**62


@acc_op()
def reshape(*, input: Tensor, acc_out_ty: TensorMetadata | None = None) -> Tensor:
    assert acc_out_ty is not None
    return input.reshape(acc_out_ty.shape)


@decomposes(aten.reshape, aten.view.default, aten._unsafe_view, aten.view_copy.default)
def _reshape(input: Tensor, shape: Sequence[int]) -> Tensor:
    # TensorRT can't tell that a -1 is static beside dynamic sizes, and some layers need to know.
    known = math.prod(size for size in shape if expression_of(size) != -1)
    if any(expression_of(size) == -1 for size in shape) and (rest := expression_of(input.numel() // known)).is_number:
        shape = [int(rest) if expression_of(size) == -1 else size for size in shape]
    return reshape(input=input, acc_out_ty=build_raw_tensor_meta(shape=tuple(shape)))


@acc_op(aten.flatten.using_ints)
def flatten(*, input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    return input.flatten(start_dim, end_dim)


@acc_op()
def squeeze(*, input: Tensor, dim: int | list[int] | None = None) -> Tensor:
    return input.squeeze() if dim is None else input.squeeze(dim)


@decomposes(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _squeeze(input: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    # The axes are named, so that the rank is the same at every size.
    asked = range(input.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = [axis for axis in asked if input.ndim and input.shape[axis] == 1]
    return squeeze(input=input, dim=axes[0] if len(axes) == 1 else axes) if axes else input


@acc_op(aten.unsqueeze)
def unsqueeze(*, input: Tensor, dim: int) -> Tensor:
    return input.unsqueeze(dim)


@acc_op(aten.permute, renamed={"dims": "permutation"})
def permute(*, input: Tensor, permutation: Sequence[int]) -> Tensor:
    return input.permute(tuple(permutation))


@decomposes(aten.transpose.int)
def _transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    order = list(range(input.ndim))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return permute(input=input, permutation=order)


@acc_op(aten.expand, renamed={"size": "sizes"})
def expand(*, input: Tensor, sizes: Sequence[int]) -> Tensor:
    return input.expand(sizes)


@acc_op(aten.contiguous)
def contiguous(*, input: Tensor) -> Tensor:
    return input.contiguous()


@acc_op()
def cat(*, tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(tensors), dim)


@decomposes(aten.cat.default)
def _cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    # Torch skips tensors of shape (0,), whatever the others' rank, but they still promote the result.
    rank = max(tensor.ndim for tensor in tensors)
    kept = [tensor for tensor in tensors if tensor.ndim == rank]
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return cat(tensors=[tensor.to(dtype) for tensor in kept], dim=dim if rank > 1 else 0)


@acc_op()
def getitem(*, input: Any, idx: Any) -> Any:
    """An item of a tuple or of a size, or a tensor indexed with ints, slices, None and Ellipsis."""
    return input[idx]


@acc_op()
def slice_tensor(*, input: Tensor, dim: int, start: int | None, stop: int | None, step: int) -> Tensor:
    return input[_along(input, dim, slice(start, stop, step))]


def _along(tensor: Tensor, dim: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % tensor.ndim), index)


@decomposes(aten.select.int)
def _select(input: Tensor, dim: int, index: int) -> Any:
    return getitem(input=input, idx=_along(input, dim, index))


@decomposes(aten.slice.Tensor)
def _slice(input: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Any:
    start = None if isinstance(start, int) and start == 0 else start
    end = None if isinstance(end, int) and end >= _UNBOUNDED else end
    if start is None and end is None and step == 1:
        return input
    return getitem(input=input, idx=_along(input, dim, slice(start, end, step)))
