"""Ops that take a number or a size from the values in a tensor."""

from typing import Any

import torch
from torch import Tensor

from fx2trt.tracer.registry import acc_op, aten, prims


@acc_op(aten.item, aten._local_scalar_dense, prims.item, renamed={"a": "input"})
def item(*, input: Tensor) -> Any:
    return input.item()


@acc_op(aten.repeat_interleave.Tensor)
def repeated_positions(*, repeats: Tensor, output_size: int | None = None) -> Tensor:
    """Each position of `repeats`, as often as it says there."""
    return torch.repeat_interleave(repeats, output_size=output_size)
