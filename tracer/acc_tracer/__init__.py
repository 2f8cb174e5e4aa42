"""`acc_tracer.trace`. The submodules keep the import paths of the classic package."""

from fx2trt.tracer.acc_tracer.acc_tracer import trace

__all__ = ["trace"]
