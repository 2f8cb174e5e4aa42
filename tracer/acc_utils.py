"""The metadata of nodes."""

from typing import Any

import torch
from torch import fx
from torch.fx.passes.shape_prop import TensorMetadata

from fx2trt.tracer.origin import Origin

__all__ = ["TensorMetadata", "build_raw_tensor_meta", "describe"]


def build_raw_tensor_meta(
    shape: Any = None,
    dtype: Any = None,
    requires_grad: Any = None,
    stride: Any = None,
    memory_format: Any = None,
    is_quantized: Any = None,
    qparams: Any = None,
) -> TensorMetadata:
    """A partly filled TensorMetadata, as the keyword `acc_out_ty` takes it."""
    return TensorMetadata(shape, dtype, requires_grad, stride, memory_format, is_quantized, qparams)


def describe(node: fx.Node, value: Any, origin: Origin) -> None:
    """Notes on `node` its fake value, and from where in the model it comes."""
    node.meta["val"] = value
    node.meta["origin"] = origin
    if isinstance(value, torch.Tensor):
        node.meta["tensor_meta"] = build_raw_tensor_meta(value.shape, value.dtype, False, None, None, False, {})
    if origin.file:
        # The key that torch's own tools, `print_readable` for one, look for.
        node.meta["stack_trace"] = f'File "{origin.file}", line {origin.line}, in forward\n    {origin.text}\n'
