"""Activation functions. The graph has no in-place ops, so `inplace` is there for the classic signature only."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fx2trt.tracer.registry import acc_op, aten, decomposes


@acc_op(aten.relu)
def relu(*, input: Tensor, inplace: bool = False) -> Tensor:
    return F.relu(input)


@acc_op(aten.gelu)
def gelu(*, input: Tensor, approximate: str = "none") -> Tensor:
    return F.gelu(input, approximate=approximate)


@acc_op(aten.softmax.int)
def softmax(*, input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.softmax(input, dim, dtype=dtype)


@decomposes(aten._softmax)
def _softmax(input: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return softmax(input=input, dim=dim, dtype=torch.float32 if half_to_float else None)
