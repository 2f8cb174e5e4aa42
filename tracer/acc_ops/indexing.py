"""Ops that read at positions given by tensors, or by strides."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fx2trt.tracer.registry import acc_op, aten


@acc_op(aten.gather.default)
def gather(*, input: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    return torch.gather(input, dim, index)


@acc_op(aten.index_select.default)
def index_select(*, input: Tensor, dim: int, index: Tensor) -> Tensor:
    return torch.index_select(input, dim, index)


@acc_op(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(*, input: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """Advanced indexing, with None for an axis that is taken whole."""
    return input[tuple(slice(None) if part is None else part for part in indices)]


@acc_op()
def as_strided(*, input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int = 0) -> Tensor:
    """The strides and the offset count the items of `input` in row-major order, however it is stored."""
    return input.clone(memory_format=torch.contiguous_format).as_strided(size, stride, storage_offset)
