"""Ops that reduce over axes."""

import torch
from torch import Tensor

from fx2trt.tracer.registry import acc_op, aten

Axes = int | list[int] | tuple[int, ...] | None


@acc_op(aten.sum.default, aten.sum.dim_IntList)
def sum(*, input: Tensor, dim: Axes = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    return torch.sum(input, dim, keepdim, dtype=dtype)


@acc_op(aten.mean.default, aten.mean.dim)
def mean(*, input: Tensor, dim: Axes = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    return torch.mean(input, dim, keepdim, dtype=dtype)
