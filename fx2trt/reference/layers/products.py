"""Matmul and einsum layers."""

import numpy as np
import torch
from torch import Tensor

from fx2trt.reference.dtypes import widen
from fx2trt.reference.errors import Refusal
from fx2trt.reference.graph import Layer, Shape
from fx2trt.reference.layers.registry import broadcast, kernel, matmul_operand

_WIDENED_ELEMENTS = 1 << 22
"""How much of a 16-bit matrix is in float32 at once. The last layer of a language model can be a fifth of it."""


def _as_matrix(x: Tensor, operation: str, vector_axis: int) -> Tensor:
    if operation == "VECTOR":
        return x.unsqueeze(vector_axis)
    return x.mT if operation == "TRANSPOSE" else x


def _matrices(layer: Layer, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return _as_matrix(a, layer["op0"], -2), _as_matrix(b, layer["op1"], -1)


def _matmul_shape(layer: Layer, a: Tensor, b: Tensor) -> Shape:
    a, b = _matrices(layer, a, b)
    if a.shape[-1] != b.shape[-2]:
        raise Refusal(f"matrices of shapes {tuple(a.shape)} and {tuple(b.shape)} can't be multiplied")
    sides = ((a.shape[-2], layer["op0"]), (b.shape[-1], layer["op1"]))
    return (
        *broadcast(a.shape[:-2], b.shape[:-2]),
        *(size for size, operation in sides if operation != "VECTOR"),
    )


@kernel("MATRIX_MULTIPLY", shape=_matmul_shape, no_arithmetic=True)  # It widens the operands itself.
def matrix_multiply(layer: Layer, a: Tensor, b: Tensor) -> Tensor:
    shape = _matmul_shape(layer, a, b)
    a, b = _matrices(layer, matmul_operand(layer, a), matmul_operand(layer, b))
    if b.shape[:-2].numel() == 1:
        # PyTorch would otherwise copy the weights once per batch element.
        b = b.reshape(b.shape[-2:])
    a = widen(a)
    if b.itemsize < a.itemsize and b.ndim == 2 and b.numel() > _WIDENED_ELEMENTS:
        blocks = b.split(max(_WIDENED_ELEMENTS // len(b), 1), 1)
        return torch.cat([a @ widen(block) for block in blocks], -1).reshape(shape)
    return (a @ widen(b)).reshape(shape)


def _einsum_shape(layer: Layer, *operands: Tensor) -> Shape:
    """Infers the einsum shape directly, since PyTorch's meta kernel would import its compiler."""
    terms, arrow, result = layer["equation"].replace(" ", "").replace("...", ".").partition("->")
    spans: dict[str, Shape] = {".": ()}
    for term, x in zip(terms.split(","), operands, strict=True):
        start = 0
        for label in term:
            stop = start + (x.ndim - len(term) + 1 if label == "." else 1)
            spans[label], start = np.broadcast_shapes(spans.get(label, ()), x.shape[start:stop]), stop
    labels = result if arrow else sorted(label for label in spans if label == "." or terms.count(label) == 1)
    return tuple(size for label in labels for size in spans[label])


@kernel("EINSUM", shape=_einsum_shape)
def einsum(layer: Layer, *operands: Tensor) -> Tensor:
    return torch.einsum(layer["equation"], *(matmul_operand(layer, x) for x in operands))
