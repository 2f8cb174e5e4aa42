"""Captures a model as a graph of acc_ops. Nothing here imports TensorRT."""

from fx2trt.tracer import acc_ops, acc_tracer
from fx2trt.tracer.mappings import register_acc_op_mapping
from fx2trt.tracer.registry import register_acc_op

__all__ = ["acc_ops", "acc_tracer", "register_acc_op", "register_acc_op_mapping"]
