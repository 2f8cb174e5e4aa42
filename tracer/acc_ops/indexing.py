"""Ops that read or write at positions given by tensors."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fx2trt.tracer.registry import acc_op, aten, decomposes


@acc_op(aten.gather.default)
def gather(*, input: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    return torch.gather(input, dim, index)


@acc_op(aten.index_select.default)
def index_select(*, input: Tensor, dim: int, index: Tensor) -> Tensor:
    return torch.index_select(input, dim, index)


@acc_op()
def embedding(
    *,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    return F.embedding(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)


@decomposes(aten.embedding)
def _embedding(weight: Tensor, indices: Tensor, padding_idx: int, scale_grad_by_freq: bool, sparse: bool) -> Tensor:
    padding = None if padding_idx < 0 else padding_idx
    return embedding(
        input=indices,
        weight=weight,
        padding_idx=padding,
        scale_grad_by_freq=scale_grad_by_freq,
        sparse=sparse,
    )


@acc_op(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(*, input: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """Advanced indexing, with None for an axis that is taken whole."""
    return input[tuple(slice(None) if part is None else part for part in indices)]
