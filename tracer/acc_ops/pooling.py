"""Pooling."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fx2trt.tracer.registry import acc_op, aten


@acc_op(aten.max_pool2d)
def max_pool2d(
    *,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: Any = False,
) -> Any:
    return F.max_pool2d(input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


@acc_op(aten.adaptive_avg_pool2d, aten._adaptive_avg_pool2d)
def adaptive_avg_pool2d(*, input: Tensor, output_size: Any) -> Tensor:
    return F.adaptive_avg_pool2d(input, output_size)
