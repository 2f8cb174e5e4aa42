"""Computes a TensorRT network on the CPU, from the network's own layers.

It never sees the model or its graph, so agreement with PyTorch is evidence about the converters.
"""

from fx2trt.reference.context import ReferenceContext
from fx2trt.reference.engine import ReferenceEngine
from fx2trt.reference.errors import EvaluationError
from fx2trt.reference.program import evaluate

__all__ = ["EvaluationError", "ReferenceContext", "ReferenceEngine", "evaluate"]
