"""Tensors filled with one value."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fx2trt.tracer.registry import aten, decomposes

Device = torch.device | None


@decomposes(aten.zeros.default)
def zeros(size: Sequence[int], *, dtype: torch.dtype | None, device: Device) -> Tensor:
    return torch.full(size, 0.0, dtype=dtype, device=device)


@decomposes(aten.ones.default)
def ones(size: Sequence[int], *, dtype: torch.dtype | None, device: Device) -> Tensor:
    return torch.full(size, 1.0, dtype=dtype, device=device)


@decomposes(aten.scalar_tensor)
def scalar_tensor(value: Any, *, dtype: torch.dtype | None, device: Device) -> Tensor:
    return torch.full((), value, dtype=dtype or torch.get_default_dtype(), device=device)
