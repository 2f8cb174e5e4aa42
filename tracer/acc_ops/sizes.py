"""Ops that read or check sizes. Arithmetic on sizes uses the same ops as that on tensors."""

import torch
from torch import Tensor

from fx2trt.errors import InputError
from fx2trt.tracer.registry import acc_op


@acc_op()
def size(*, input: Tensor) -> torch.Size:
    return input.size()


@acc_op()
def numel(*, input: Tensor) -> int:
    return input.numel()


@acc_op()
def dtype(*, input: Tensor) -> torch.dtype:
    return input.dtype


@acc_op()
def device(*, input: Tensor) -> torch.device:
    return input.device


@acc_op()
def check(*, condition: bool, message: str) -> None:
    """Refuses the call unless a condition on sizes holds."""
    if not condition:
        raise InputError(message)
