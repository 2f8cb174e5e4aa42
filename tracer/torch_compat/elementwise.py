"""Fast shape inference for elementwise ops, for which torch runs a decomposition on fake tensors at each new shape."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch

from fx2trt.tracer.torch_compat.api import FakeTensor, OpOverload, is_dynamic

_ARITHMETIC = ("add", "sub", "mul", "div")
_FUNCTIONS = ("relu", "leaky_relu", "hardtanh", "hardswish", "hardsigmoid", "silu", "mish", "elu", "sigmoid", "tanh")
_OPS = {
    *(getattr(torch.ops.aten, name).Tensor for name in _ARITHMETIC),
    *(getattr(torch.ops.aten, name).default for name in _FUNCTIONS),
}
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def elementwise_result(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """The fake result of `op` on static, row-major tensors of one floating-point type, or None for any other call."""
    if op not in _OPS or kwargs:
        return None
    tensors = [arg for arg in args if type(arg) not in (int, float)]
    if not (tensors and all(type(x) is FakeTensor and x.dtype in _DTYPES and _is_row_major(x) for x in tensors)):
        return None
    largest = max(tensors, key=lambda x: (x.ndim, x.numel()))
    # A fake tensor of one element may know its value, which only torch passes on.
    if largest.numel() < 2 or not all(x is largest or _broadcasts(x, largest) for x in tensors):
        return None
    with no_dispatch():
        blank = torch.empty(largest.shape, dtype=largest.dtype, device="meta")
    return FakeTensor(largest.fake_mode, blank, largest.device)


def _is_row_major(tensor: Tensor) -> bool:
    """Stricter than `is_contiguous`, since even the stride of an axis of size 1 can decide a result's layout."""
    if tensor.layout != torch.strided or tensor.is_nested or is_dynamic(tensor):
        return False
    shape = tuple(tensor.shape)
    return tensor.stride() == tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _broadcasts(tensor: Tensor, target: Tensor) -> bool:
    fits = all(size in (1, wanted) for size, wanted in zip(tensor.shape[::-1], target.shape[::-1], strict=False))
    return fits and (tensor.dtype, tensor.device) == (target.dtype, target.device)
