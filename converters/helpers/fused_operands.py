"""Counts the operands of concatenations that the builder would compute in one kernel.

TensorRT-RTX's builder fuses a concatenation, those nested in it, and the pointwise layers behind each operand. Its time
grows with the cube of their number, and for a few hundred it may give each operand a kernel with 135 KB of code.
"""

from typing import Any

from fx2trt.backend import trt

MOST_FUSED_OPERANDS = 40
_OWN_KERNELS = {"MATRIX_MULTIPLY", "CONVOLUTION", "DECONVOLUTION", "CUMULATIVE", "TOPK", "SCATTER"}


class FusedOperands:
    """For each ITensor, how many computed operands it adds to a concatenation. One that is in memory adds none."""

    def __init__(self) -> None:
        self._counts: dict[Any, int] = {}

    def count(self, tensor: Any) -> int:
        return self._counts.get(tensor, 0)  # Inputs and constants have no entry.

    def follow(self, layer: Any, output: Any) -> None:
        # An IAttention is no ILayer, and it is a kernel of its own.
        if not isinstance(layer, trt.ILayer) or (kind := trt.ILayer.type.fget(layer).name) in _OWN_KERNELS:
            return
        if kind == "CONCATENATION":
            self._counts[output] = sum(self.count(layer.get_input(index)) for index in range(layer.num_inputs))
        else:
            self._counts[output] = self.count(layer.get_input(0)) if kind in ("SHUFFLE", "CAST") else 1
