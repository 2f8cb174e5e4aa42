"""Convolutions."""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor

from fx2trt.tracer.registry import acc_op, aten

Sizes = int | Sequence[int]


def _convolution(name: str) -> Callable[..., Tensor]:
    function: Callable[..., Tensor] = getattr(F, name)

    def body(
        *,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        return function(input, weight, bias, stride, padding, dilation, groups)

    body.__name__ = body.__qualname__ = name
    return acc_op(getattr(aten, name))(body)


conv1d = _convolution("conv1d")
conv2d = _convolution("conv2d")
conv3d = _convolution("conv3d")
