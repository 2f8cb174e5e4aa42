"""Matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fx2trt.tracer.registry import acc_op, aten


@acc_op(
    *(aten.matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot),
    renamed={"mat2": "other", "vec": "other", "tensor": "other"},
)
def matmul(*, input: Tensor, other: Tensor) -> Tensor:
    return torch.matmul(input, other)


@acc_op(aten.linear)
def linear(*, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(input, weight, bias)
