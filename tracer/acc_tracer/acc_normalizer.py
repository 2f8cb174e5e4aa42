"""The classic import path of the decorators that register acc_ops."""

from fx2trt.tracer.mappings import register_acc_op_mapping
from fx2trt.tracer.registry import register_acc_op

__all__ = ["register_acc_op", "register_acc_op_mapping"]
