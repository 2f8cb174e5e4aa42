"""Decompositions of view ops into reshape, permute, expand and cat."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fx2trt.tracer import acc_ops
from fx2trt.tracer.registry import NoRule, aten, decomposes, prims, repeats_release


@decomposes(prims.broadcast_in_dim)
def broadcast_in_dim(input: Tensor, shape: Sequence[int], axes: Sequence[int]) -> Tensor:
    for axis in range(len(shape)):
        input = input if axis in axes else input.unsqueeze(axis)
    return input.expand(shape)


@decomposes(prims.collapse, prims.collapse_view)
def collapse(input: Tensor, start: int, end: int) -> Tensor:
    return input.flatten(start, end)


@decomposes(prims.split_dim)
def split_dim(input: Tensor, dim: int, outer_length: int) -> Tensor:
    return unflatten(input, dim, [outer_length, input.shape[dim] // outer_length])


@decomposes(aten.unflatten.int)
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    # Reshape can't infer a -1 if another axis is empty.
    known = -math.prod(sizes)
    sizes = [input.shape[dim] // known if isinstance(size, int) and size == -1 else size for size in sizes]
    return input.reshape(*input.shape[:dim], *sizes, *input.shape[dim:][1:])


@decomposes(prims.transpose, aten.permute_copy)
def permute(input: Tensor, permutation: Sequence[int]) -> Tensor:
    return acc_ops.permute(input=input, permutation=permutation)


@decomposes(aten._reshape_alias, aten._reshape_alias_copy, aten._reshape_copy)
def reshape(input: Tensor, shape: Sequence[int], *strides: Sequence[int]) -> Tensor:
    return input.reshape(shape)


@decomposes(prims.copy_strided)
def copy_strided(input: Tensor, strides: Sequence[int]) -> Tensor:
    return input


@decomposes(aten.view.dtype, aten.view_copy.dtype)
def view_as_dtype(input: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != input.dtype:
        raise NoRule("TensorRT can't read the bits of one dtype as another")
    return input


@decomposes(aten.stack)
def stack(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@decomposes(aten.unbind.int, aten.unbind_copy.int)
def unbind(input: Tensor, dim: int) -> list[Tensor]:
    return [input.select(dim, index) for index in range(input.shape[dim])]


@decomposes(aten.select_scatter)
def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    size = input.shape[dim]
    if isinstance(size, int) and isinstance(index, int) and not repeats_release.get():
        start, row = index % size, src.to(input.dtype).unsqueeze(dim)
        return acc_ops.slice_scatter(input=input, src=row, dim=dim, start=start, stop=start + 1, step=1)
    positions = torch.arange(size, device=input.device).reshape(size, *[1] * (input.ndim - 1 - dim % input.ndim))
    is_replaced = (positions == index) | (positions == index + size)
    return torch.where(is_replaced, src.to(input.dtype).unsqueeze(dim), input)
