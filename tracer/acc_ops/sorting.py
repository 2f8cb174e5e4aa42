"""Ops that put items in order, or look them up in it. NaN counts as the largest value."""

from typing import Any

import torch
from torch import Tensor

from fx2trt.tracer.acc_ops.reductions import picked_by_reduction
from fx2trt.tracer.registry import acc_op, aten


def _picked_once(indices: Tensor, *, input: Tensor, dim: int, **_: Any) -> Tensor:
    """Tied items may come in any order, but none twice."""
    if indices.ndim and (indices.sort(dim).values.diff(dim=dim) == 0).any():
        raise IndexError("An index is repeated.")
    return input.gather(dim, indices)


@acc_op(aten.topk.default, picks=_picked_once)
def topk(*, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    return torch.topk(input, k, dim, largest, sorted)


@acc_op(aten.sort.default, aten.sort.stable, picks=_picked_once)
def sort(
    *, input: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = False
) -> tuple[Tensor, Tensor]:
    return torch.sort(input, dim=dim, descending=descending, stable=bool(stable))


@acc_op(aten.kthvalue.default, picks=picked_by_reduction)
def kthvalue(*, input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return torch.kthvalue(input, k, dim, keepdim)


@acc_op(aten.median.dim, picks=picked_by_reduction)
def median(*, input: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return torch.median(input, dim, keepdim)


@acc_op(aten.nanmedian.dim, picks=picked_by_reduction)
def nanmedian(*, input: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return torch.nanmedian(input, dim, keepdim)


@acc_op(aten.mode.default, picks=picked_by_reduction)
def mode(*, input: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return torch.mode(input, dim, keepdim)


@acc_op()
def searchsorted(*, sorted_sequence: Tensor, input: Tensor, right: bool = False) -> Tensor:
    return torch.searchsorted(sorted_sequence.contiguous(), input.contiguous(), right=right)
